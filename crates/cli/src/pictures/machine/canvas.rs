//! The few shapes that the picture of a machine is made of.

use std::ops::Range;

use svg::node::element::{Group, Polyline, Rectangle, Text};
use svg::{Document, Node};

use crate::pictures::label;

/// A fill, and the darker colour of its outline and its lines.
#[derive(Clone, Copy)]
pub struct Colours(pub &'static str, pub &'static str);

/// Layers from back to front, so that no line is drawn over a label.
#[derive(Default)]
pub struct Canvas {
    lines: Group,
    boxes: Group,
    words: Group,
}

fn rectangle(x: Range<i32>, y: Range<i32>, fill: &str) -> Rectangle {
    let corner = Rectangle::new()
        .set("x", x.start)
        .set("y", y.start)
        .set("fill", fill);
    corner.set("width", x.len()).set("height", y.len())
}

impl Canvas {
    pub fn line(&mut self, points: &[(i32, i32)], colour: &str, thickness: f32) {
        let line = Polyline::new()
            .set("points", points.to_vec())
            .set("stroke", colour);
        self.lines.append(line.set("stroke-width", thickness));
    }

    pub fn block(&mut self, x: Range<i32>, y: Range<i32>, Colours(fill, outline): Colours) {
        self.boxes
            .append(rectangle(x, y, fill).set("rx", 5).set("stroke", outline));
    }

    /// `y` is the middle of the letters' height. `style` is further attributes.
    pub fn text(&mut self, (x, y): (i32, i32), text: &str, size: i32, style: &[(&str, &str)]) {
        let mut text = Text::new(text)
            .set("x", x)
            .set("y", y + size * 3 / 8)
            .set("font-size", size);
        for &(name, value) in style {
            text.assign(name, value);
        }
        self.words.append(text);
    }

    /// Lines of text centred on a point.
    pub fn caption(&mut self, (x, y): (i32, i32), lines: &[String], size: i32, colour: &str) {
        let first = y - (lines.len() as i32 - 1) * (size + 1) / 2;
        for (row, line) in (0..).zip(lines) {
            let style = [("text-anchor", "middle"), ("fill", colour)];
            self.text((x, first + row * (size + 1)), line, size, &style);
        }
    }

    /// A caption that hides the line behind it.
    pub fn tag(&mut self, (x, y): (i32, i32), lines: &[String], size: i32, colour: &str) {
        let across = lines
            .iter()
            .map(|line| label::width(line, size))
            .max()
            .unwrap_or(0)
            / 2
            + 2;
        let down = lines.len() as i32 * (size + 1) / 2 + 1;
        self.boxes.append(rectangle(
            x - across..x + across,
            y - down..y + down,
            "white",
        ));
        self.caption((x, y), lines, size, colour);
    }

    pub fn finish(self, width: i32, height: i32) -> String {
        Document::new()
            .set("viewBox", (0, 0, width, height))
            .set("width", width)
            .set("height", height)
            .set("font-family", "Helvetica, Arial, sans-serif")
            .add(rectangle(0..width, 0..height, "white"))
            .add(
                self.lines
                    .set("fill", "none")
                    .set("stroke-linejoin", "round"),
            )
            .add(self.boxes)
            .add(self.words)
            .to_string()
    }
}
