//! Bandwidth against size.

use std::f64::consts::TAU;

use plotters::element::DashedPathElement;
use plotters::prelude::*;

use super::label;
use crate::arguments::show_size;
use crate::failure::Failure;

const SIZE: (u32, u32) = (900, 500);
const LEGEND_WIDTH: u32 = 210;
const FONT: &str = "Helvetica, Arial, sans-serif";
/// `auto` always lies on another line, so it is a broad band behind them all.
const BAND: RGBColor = RGBColor(255, 221, 87);
/// Okabe and Ito's colours, which stay apart for colour-blind readers, and a grey.
const COLOURS: [RGBColor; 8] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(0, 0, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(120, 120, 120),
    RGBColor(230, 159, 0),
];

/// A way of copying, with its GB/s at each size.
pub struct Line {
    pub name: String,
    /// It is the planner's choice.
    pub stands_out: bool,
    pub points: Vec<(usize, f64)>,
}

pub fn plot(title: &str, provenance: &str, lines: &[Line]) -> Result<String, Failure> {
    let mut text = String::new();
    draw(
        SVGBackend::with_string(&mut text, SIZE),
        title,
        provenance,
        lines,
    )
    .map_err(|error| Failure::job(format!("cannot draw the plot: {error}")))?;
    Ok(text)
}

/// A hollow shape of its own for each line, so that markers in one place all show.
fn marker(index: usize) -> Vec<(i32, i32)> {
    let (corners, turn) = [(16, 0.0), (4, 0.125), (3, 0.75), (4, 0.0), (3, 0.25)][index % 5];
    let radius = [4.0, 7.0, 8.0, 8.0, 8.0][index % 5] + 3.0 * (index / 5) as f64;
    let corner = |corner: i32| {
        let (y, x) = (TAU * (turn + f64::from(corner) / f64::from(corners))).sin_cos();
        ((radius * x).round() as i32, (radius * y).round() as i32)
    };
    (0..=corners + 1).map(corner).collect()
}

fn draw(
    backend: SVGBackend,
    title: &str,
    provenance: &str,
    lines: &[Line],
) -> Result<(), Box<dyn std::error::Error>> {
    let page = backend.into_drawing_area();
    page.fill(&WHITE)?;
    let provenance = label::shorten(provenance, 13, SIZE.0 as i32 - 28);
    page.draw(&Text::new(
        title,
        (14, 14),
        (FONT, 22, FontStyle::Bold).into_font(),
    ))?;
    page.draw(&Text::new(provenance, (14, 39), (FONT, 16)))?;
    let (graph, legend) = page
        .margin(66, 8, 8, 0)
        .split_horizontally(SIZE.0 - LEGEND_WIDTH);

    let points = || lines.iter().flat_map(|line| &line.points);
    let sizes = || points().map(|point| point.0);
    let first = sizes().min().unwrap_or(1).ilog2();
    let last = sizes().max().unwrap_or(1).next_power_of_two().ilog2();
    // Whole numbers at both ends keep the ticks on powers of two.
    let powers = f64::from(first.saturating_sub(1))..f64::from(last.max(first + 3) + 1);
    let fastest = points().map(|point| point.1).fold(0.01, f64::max);
    let mut chart = ChartBuilder::on(&graph)
        .x_label_area_size(46)
        .y_label_area_size(60)
        .build_cartesian_2d(powers, 0.0..fastest * 1.06)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 16))
        .x_label_formatter(&|power| show_size(power.exp2() as usize).replace(".0", ""))
        .x_desc("Size of one copy")
        .y_desc("GB/s")
        .draw()?;

    let (bands, others): (Vec<&Line>, Vec<&Line>) = lines.iter().partition(|line| line.stands_out);
    for (row, line) in bands.iter().chain(&others).enumerate() {
        let points = || {
            line.points
                .iter()
                .map(|&(size, gbs)| ((size as f64).log2(), gbs))
        };
        let (x, y) = (34, 16 + 28 * row as i32);
        let sample = [(x - 18, y), (x + 18, y)];
        legend.draw(&Text::new(&*line.name, (x + 26, y - 6), (FONT, 16)))?;
        let Some(index) = row.checked_sub(bands.len()) else {
            chart.draw_series(LineSeries::new(points(), BAND.stroke_width(12)))?;
            chart.draw_series(points().map(|point| Circle::new(point, 11, BAND.filled())))?;
            legend.draw(&PathElement::new(sample, BAND.stroke_width(12)))?;
            continue;
        };
        let style = COLOURS[index % COLOURS.len()].stroke_width(2);
        // Later lines have wider gaps, through which an earlier one in the same place shows.
        let (dash, gap) = (if index == 0 { 1000 } else { 6 }, (2 * index as u32).max(1));
        let mark = || PathElement::new(marker(index), style);
        chart.draw_series(DashedLineSeries::new(points(), dash, gap, style))?;
        chart.draw_series(points().map(|point| EmptyElement::at(point) + mark()))?;
        legend.draw(&DashedPathElement::new(sample, dash, gap, style))?;
        legend.draw(&(EmptyElement::at((x, y)) + mark()))?;
    }
    Ok(page.present()?)
}
