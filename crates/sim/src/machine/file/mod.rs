//! The machine file.

mod gpu;
mod host;
mod located;
mod name;
mod read;
mod schema;
mod size;
mod switches;
mod write;

pub(super) use name::name_after_content;
pub(super) use read::read;
pub(super) use write::write;
