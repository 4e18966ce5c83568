//! A picture of a machine: the PCIe tree above the GPUs, and the NVLinks below them.

mod canvas;
mod layout;

use std::ops::Range;

use gpuferry::{Link, Topology};

use super::label;
use crate::wording;
use canvas::{Canvas, Colours};
use layout::{Kind, Layout, Part};

/// A README's width. Only a machine with over 16 GPUs makes a wider picture.
const PAGE_WIDTH: i32 = 900;
const MARGIN: i32 = 14;
const COLUMN_WIDTHS: (i32, i32) = (52, 190);
const TREE_TOP: i32 = 92;
const BAR_HEIGHT: i32 = 30;
const ROW_HEIGHT: i32 = 76;
const GPU_HEIGHT: i32 = 58;
const LANE_HEIGHT: i32 = 18;
const SMALL: i32 = 12;

const INK: &str = "#1f2328";
const PCIE: &str = "#57606a";
const CPU: Colours = Colours("#dbe9fb", "#2f62a8");
const BRIDGE: Colours = Colours("#f0f2f4", PCIE);
const SWITCH: Colours = Colours("#fdf0d0", "#a2700b");
const GPU: Colours = Colours("#dff3dc", "#2e7d32");
const NVLINK: Colours = Colours("#eee3fa", "#7139b0");

pub fn topology(topology: &Topology, provenance: &str) -> String {
    let layout = Layout::new(topology);
    let mut picture = Picture::new(&layout);
    picture.heading(&wording::models(topology), provenance);
    for part in &layout.parts {
        picture.part(part);
    }
    picture.cpu_links();
    let bottom = picture.brackets();
    let bottom = picture.nvswitch(bottom);
    picture.legend(bottom + 32, &peer_access(topology));
    picture.canvas.finish(picture.width, bottom + 52)
}

fn peer_access(topology: &Topology) -> String {
    let count = topology.gpus().len();
    let pairs = || {
        (0..count)
            .flat_map(|a| (0..count).map(move |b| (a, b)))
            .filter(|(a, b)| a != b)
    };
    let offered = pairs().filter(|&(a, b)| topology.peer_access(a, b)).count();
    let follows_nvlink =
        |(a, b)| topology.peer_access(a, b) == matches!(topology.link(a, b), Some(Link::NvLink(_)));
    match pairs().count() {
        0 => String::new(),
        _ if offered == 0 => "Peer access: none".into(),
        all if offered == all => "Peer access: every pair".into(),
        _ if pairs().all(follows_nvlink) => "Peer access: only over NVLink".into(),
        all => format!("Peer access: {offered} of {all} ordered pairs"),
    }
}

fn middle(span: &Range<i32>) -> i32 {
    (span.start + span.end) / 2
}

fn row_top(depth: usize) -> i32 {
    TREE_TOP + depth as i32 * ROW_HEIGHT
}

fn nvlink_thickness(links: u32) -> f32 {
    0.5 + 1.25 * links.min(3) as f32
}

struct Picture<'a> {
    layout: &'a Layout<'a>,
    canvas: Canvas,
    width: i32,
    column_width: i32,
    /// Where each column begins.
    lefts: Vec<i32>,
    /// The GPUs stand in one row, however deep each is in the tree.
    gpu_top: i32,
}

impl<'a> Picture<'a> {
    fn new(layout: &'a Layout) -> Self {
        let cpus: Vec<&Part> = layout.cpus().collect();
        let count = layout.gpus.len().max(1) as i32;
        let gap = if count > 8 { 10 } else { 24 };
        let gaps = gap * (cpus.len() as i32 - 1);
        let column_width =
            ((PAGE_WIDTH - 2 * MARGIN - gaps) / count).clamp(COLUMN_WIDTHS.0, COLUMN_WIDTHS.1);
        let used = column_width * count + gaps;
        let width = PAGE_WIDTH.max(used + 2 * MARGIN);
        let lefts = (0..).zip(cpus).flat_map(|(index, cpu)| {
            let first = (width - used) / 2 + index * gap;
            cpu.columns
                .clone()
                .map(move |column| first + column as i32 * column_width)
        });
        Self {
            layout,
            canvas: Canvas::default(),
            width,
            column_width,
            lefts: lefts.collect(),
            gpu_top: row_top(
                layout
                    .parts
                    .iter()
                    .map(|part| part.depth)
                    .max()
                    .unwrap_or(0),
            ),
        }
    }

    fn span(&self, columns: &Range<usize>) -> Range<i32> {
        let padding = self.column_width / 22;
        self.lefts[columns.start] + padding
            ..self.lefts[columns.end - 1] + self.column_width - padding
    }

    fn centre(&self, column: usize) -> i32 {
        self.lefts[column] + self.column_width / 2
    }

    fn heading(&mut self, title: &str, provenance: &str) {
        let room = self.width - 2 * MARGIN;
        let title = label::shorten(title, 18, room * 9 / 10);
        self.canvas.text(
            (MARGIN, 22),
            &title,
            18,
            &[("fill", INK), ("font-weight", "bold")],
        );
        self.canvas.text(
            (MARGIN, 44),
            &label::shorten(provenance, 13, room),
            13,
            &[("fill", PCIE)],
        );
    }

    /// A box with the first of `names` that fits.
    fn bar(&mut self, x: Range<i32>, top: i32, names: [&str; 2], colours: Colours) {
        let room = x.len() as i32 - 2;
        let lines = match names {
            [long, _] if label::width(long, 14) <= room => (vec![long.into()], 14),
            [_, short] => (label::two_lines(short, SMALL, room), SMALL),
        };
        self.canvas
            .caption((middle(&x), top + BAR_HEIGHT / 2), &lines.0, lines.1, INK);
        self.canvas.block(x, top..top + BAR_HEIGHT, colours);
    }

    fn part(&mut self, part: &Part) {
        let (x, mut top) = (self.span(&part.columns), row_top(part.depth));
        let (centre, room) = (middle(&x), x.len() as i32 - 2);
        match part.kind {
            Kind::Cpu(Some(node)) => {
                let names = [&*format!("CPU, NUMA node {node}"), &format!("NUMA {node}")];
                return self.bar(x, top, names, CPU);
            }
            Kind::Cpu(None) => return self.bar(x, top, ["CPU, NUMA node unknown", "CPU"], CPU),
            Kind::HostBridge => self.bar(x, top, ["Host bridge"; 2], BRIDGE),
            Kind::Switch => self.bar(x, top, ["PCIe switch", "Switch"], SWITCH),
            Kind::Gpu(gpu) => {
                top = self.gpu_top;
                let (size, model_size) = if room > 70 { (14, SMALL) } else { (11, 11) };
                let style = [
                    ("fill", INK),
                    ("font-weight", "bold"),
                    ("text-anchor", "middle"),
                ];
                self.canvas.text(
                    (centre, top + 15),
                    &format!("GPU {}", gpu.ordinal()),
                    size,
                    &style,
                );
                let model = label::two_lines(wording::model(gpu), model_size, room);
                self.canvas
                    .caption((centre, top + 39), &model, model_size, INK);
                self.canvas.block(x, top..top + GPU_HEIGHT, GPU);
            }
        }
        let parent_bottom = row_top(part.depth - 1) + BAR_HEIGHT;
        self.canvas
            .line(&[(centre, parent_bottom), (centre, top)], PCIE, 2.0);
        if let Some(link) = &part.uplink {
            let speed = match part.kind {
                Kind::Gpu(gpu) if gpu.c2c_gbs().is_some() => "C2C".into(),
                _ => wording::pcie(link),
            };
            let speed = label::two_lines(&speed, SMALL, room);
            self.canvas.tag(
                (centre, top - (ROW_HEIGHT - BAR_HEIGHT) / 2),
                &speed,
                SMALL,
                PCIE,
            );
        }
    }

    fn cpu_links(&mut self) {
        let centres: Vec<i32> = self
            .layout
            .cpus()
            .map(|cpu| middle(&self.span(&cpu.columns)))
            .collect();
        let y = TREE_TOP - 18;
        for pair in centres.windows(2) {
            let (left, right) = (pair[0], pair[1]);
            self.canvas.line(
                &[(left, TREE_TOP), (left, y), (right, y), (right, TREE_TOP)],
                CPU.1,
                3.0,
            );
            self.canvas
                .tag(((left + right) / 2, y), &["SYS".into()], SMALL, CPU.1);
        }
    }

    /// Returns how far down they reach.
    fn brackets(&mut self) -> i32 {
        let (brackets, top) = (&self.layout.brackets, self.gpu_top + GPU_HEIGHT);
        // Each bracket has a port of its own on a GPU. Those that go left are on the left, and
        // the deepest are innermost, so that the brackets of one GPU do not cross.
        let mut ports = vec![Vec::new(); self.lefts.len()];
        for (index, bracket) in brackets.iter().enumerate() {
            ports[bracket.columns[1]].push(index);
        }
        for (index, bracket) in brackets.iter().enumerate().rev() {
            ports[bracket.columns[0]].push(index);
        }
        let mut bottom = top;
        for (index, bracket) in brackets.iter().enumerate() {
            let [left, right] = bracket.columns.map(|column| {
                let count = ports[column].len() as i32;
                let place = ports[column]
                    .iter()
                    .take_while(|&&other| other != index)
                    .count() as i32;
                self.centre(column)
                    + (2 * place + 1 - count) * (self.column_width - 36) / (2 * count)
            });
            let y = top + (bracket.lane as i32 + 1) * LANE_HEIGHT;
            let points = [(left, top), (left, y), (right, y), (right, top)];
            self.canvas
                .line(&points, NVLINK.1, nvlink_thickness(bracket.links));
            // Between two columns, where no other bracket comes down.
            let gap = (bracket.columns[0] + bracket.columns[1] - 1) / 2;
            let x = (self.centre(gap) + self.centre(gap + 1)) / 2;
            self.canvas.tag(
                (x, y),
                &[Link::NvLink(bracket.links).to_string()],
                SMALL,
                NVLINK.1,
            );
            bottom = bottom.max(y);
        }
        bottom
    }

    /// Draws it below `above`, and returns how far down it reaches.
    fn nvswitch(&mut self, above: i32) -> i32 {
        let links = self.layout.gpus.iter().map(|gpu| gpu.nvswitch_links());
        let wired: Vec<(usize, u32)> = links.enumerate().filter(|&(_, links)| links > 0).collect();
        let Some((first, last)) = wired.first().zip(wired.last()) else {
            return above;
        };
        let top = above + ROW_HEIGHT - BAR_HEIGHT;
        self.bar(
            self.span(&(first.0..last.0 + 1)),
            top,
            ["NVSwitch", "NV Switch"],
            NVLINK,
        );
        for (column, links) in wired {
            let x = self.centre(column);
            let points = [(x, self.gpu_top + GPU_HEIGHT), (x, top)];
            self.canvas.line(&points, NVLINK.1, nvlink_thickness(links));
            let count = [Link::NvLink(links).to_string()];
            self.canvas
                .tag((x, (above + top) / 2), &count, SMALL, NVLINK.1);
        }
        top + BAR_HEIGHT
    }

    /// Explains only the lines that were drawn.
    fn legend(&mut self, y: i32, peer_access: &str) {
        let has_nvlinks = !self.layout.brackets.is_empty()
            || self.layout.gpus.iter().any(|gpu| gpu.nvswitch_links() > 0);
        let entries = [
            (true, "PCIe generation and lanes", PCIE),
            (
                self.layout.cpus().count() > 1,
                "Link between NUMA nodes",
                CPU.1,
            ),
            (has_nvlinks, "NVLinks and their count", NVLINK.1),
        ];
        let mut x = MARGIN;
        for (_, meaning, colour) in entries.into_iter().filter(|entry| entry.0) {
            self.canvas.line(&[(x, y), (x + 22, y)], colour, 3.0);
            self.canvas
                .text((x + 28, y), meaning, SMALL, &[("fill", INK)]);
            x += 40 + label::width(meaning, SMALL);
        }
        let style = [
            ("fill", INK),
            ("font-weight", "bold"),
            ("text-anchor", "end"),
        ];
        self.canvas
            .text((PAGE_WIDTH - MARGIN, y), peer_access, 13, &style);
    }
}
