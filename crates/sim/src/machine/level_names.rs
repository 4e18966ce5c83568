//! `nvidia-smi`'s names for how far apart two devices are.

use super::wiring::Level;

pub(super) fn name(level: Level) -> &'static str {
    match level {
        Level::Pix => "PIX",
        Level::Pxb => "PXB",
        Level::Phb => "PHB",
        Level::Node => "NODE",
        Level::Sys => "SYS",
    }
}

pub(super) fn parse(word: &str) -> Option<Level> {
    // Drivers before 2018 print SOC for SYS.
    let word = if word == "SOC" { "SYS" } else { word };
    let levels = [Level::Pix, Level::Pxb, Level::Phb, Level::Node, Level::Sys];
    levels.into_iter().find(|&level| name(level) == word)
}
