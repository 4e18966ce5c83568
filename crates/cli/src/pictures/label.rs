//! Fits text into a picture, with no font at hand to measure it by.

/// A generous guess at the width in pixels of sans-serif `text`.
pub fn width(text: &str, font_size: i32) -> i32 {
    let hundredths = |letter: char| match letter {
        ' ' | '.' | ',' | ':' | ';' | '\'' | 'i' | 'j' | 'l' => 32,
        '-' | '(' | ')' | 'f' | 'r' | 't' | 'I' => 40,
        'm' | 'w' | 'M' | 'W' | '@' | '%' => 100,
        'a'..='z' | '0'..='9' => 62,
        ..='~' => 74,
        _ => 105,
    };
    text.chars().map(hundredths).sum::<i32>() * font_size / 100
}

/// As much of `text` as fits in `room` pixels, without the characters that XML forbids.
pub fn shorten(text: &str, font_size: i32, room: i32) -> String {
    let mut text = text.replace(
        |c: char| c.is_control() || ('\u{fffe}'..='\u{ffff}').contains(&c),
        " ",
    );
    if width(&text, font_size) > room {
        while width(&text, font_size) + font_size > room && text.pop().is_some() {}
        text.push('…');
    }
    text
}

/// `text` on one line if it fits, and otherwise on two.
pub fn two_lines(text: &str, font_size: i32, room: i32) -> Vec<String> {
    let fits = |line: &str| width(line, font_size) <= room;
    let break_at = text
        .rmatch_indices([' ', '-'])
        .map(|(at, _)| at)
        .find(|&at| fits(&text[..at]));
    let lines = match break_at {
        Some(at) if !fits(text) => vec![&text[..at], &text[at + 1..]],
        _ => vec![text],
    };
    lines
        .into_iter()
        .map(|line| shorten(line, font_size, room))
        .collect()
}
