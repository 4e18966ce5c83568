//! Bandwidth against size.

use plotters::prelude::*;

use crate::arguments::show_size;
use crate::failure::Failure;

/// Each point is a line's name, a size and GB/s.
pub fn plot(
    title: &str,
    provenance: &str,
    points: &[(String, usize, f64)],
) -> Result<String, Failure> {
    let mut text = String::new();
    draw(SVGBackend::with_string(&mut text, (900, 540)), title, provenance, points)
        .map_err(|error| Failure::job(format!("cannot draw the plot: {error}")))?;
    Ok(text)
}

fn draw(
    backend: SVGBackend,
    title: &str,
    provenance: &str,
    points: &[(String, usize, f64)],
) -> Result<(), Box<dyn std::error::Error>> {
    let page = backend.into_drawing_area();
    page.fill(&WHITE)?;
    let powers = || points.iter().map(|point| (point.1 as f64).log2());
    let fastest = points.iter().map(|point| point.2).fold(1.0, f64::max);
    let mut chart = ChartBuilder::on(&page.titled(title, ("sans-serif", 24))?)
        .caption(provenance, ("sans-serif", 15))
        .margin(20)
        .x_label_area_size(40)
        .y_label_area_size(55)
        .build_cartesian_2d(
            powers().fold(12.0, f64::min).floor()..powers().fold(22.0, f64::max).ceil(),
            0.0..fastest * 1.08,
        )?;
    let size = |power: &f64| show_size(power.exp2() as usize);
    chart
        .configure_mesh()
        .light_line_style(WHITE)
        .label_style(("sans-serif", 14))
        .x_label_formatter(&size)
        .x_desc("Size")
        .y_desc("GB/s")
        .draw()?;
    let mut names: Vec<&String> = Vec::new();
    points.iter().for_each(|(name, ..)| names.extend((!names.contains(&name)).then_some(name)));
    for (index, name) in names.into_iter().enumerate() {
        let style = Palette99::pick(index).stroke_width(2);
        let line = points
            .iter()
            .filter(|point| point.0 == *name)
            .map(|point| ((point.1 as f64).log2(), point.2));
        chart
            .draw_series(LineSeries::new(line, style).point_size(3))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 14))
        .background_style(WHITE)
        .border_style(BLACK)
        .draw()?;
    Ok(page.present()?)
}
