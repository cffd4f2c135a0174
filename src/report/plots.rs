//! Draws the report's plots as SVG. Their size does not grow with the job: past a limit, tasks and nodes are grouped.

use std::collections::BTreeSet;

use anyhow::Result;
use ifs_proto::figures::{Figures, MAX_SPANS, PERIODS, Span};
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::output::text;

/// The page's style sheet finds these by their values, and replaces them in the dark.
const INK: RGBColor = RGBColor(0x33, 0x3a, 0x42);
const GRID: RGBColor = RGBColor(0xdd, 0xe1, 0xe6);
const MAIN: RGBColor = RGBColor(0x1f, 0x6f, 0xb2);
const WARM: RGBColor = RGBColor(0xd9, 0x82, 0x1e);
const PLAIN: RGBColor = RGBColor(0x8a, 0x94, 0x9e);
const FAILED: RGBColor = RGBColor(0xc4, 0x2f, 0x3b);

const WIDTH: u32 = 920;
const LEFT: u32 = 130;
const MAX_ROWS: usize = 48;
const MAX_LABEL_CHARS: usize = 17;

type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

/// An axis, with the size of its unit.
struct Axis {
    end: f64,
    unit: f64,
    name: String,
}

impl Axis {
    fn of(end: f64, what: &str, units: &[(f64, &str)]) -> Self {
        let (unit, name) = units.iter().rfind(|unit| end >= 3.0 * unit.0).unwrap_or(&units[0]);
        Self { end: (end / unit).max(1e-3), unit: *unit, name: format!("{what} ({name})") }
    }

    fn time(seconds: f64) -> Self {
        Self::of(seconds, "Time", &[(1.0, "seconds"), (60.0, "minutes"), (3600.0, "hours")])
    }

    fn bytes(end: u64, what: &str) -> Self {
        let units = ["KiB", "MiB", "GiB", "TiB"].into_iter().zip(1..).map(|(name, power)| (1024f64.powi(power), name));
        Self::of((1.05 * end as f64).max(1024.0), what, &Vec::from_iter(units))
    }
}

fn font() -> TextStyle<'static> {
    ("sans-serif", 16).into_font().color(&INK)
}

/// With `rows`, each unit of the upright axis is one of them, from the top down.
fn plot(x: &Axis, y: Result<&Axis, &[String]>, draw: impl FnOnce(&mut Chart) -> Result<()>) -> Result<String> {
    let height = y.map_or_else(|rows| rows.len() as u32 * if rows.len() > 12 { 16 } else { 36 }, |_| 200) + 66;
    let mut svg = String::new();
    {
        let area: DrawingArea<_, Shift> = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        let upright = y.map_or_else(|rows| rows.len().max(1) as f64..0.0, |y| 0.0..y.end);
        let mut builder = ChartBuilder::on(&area);
        builder.margin(10).margin_right(20).x_label_area_size(46).y_label_area_size(LEFT - 10);
        let mut chart = builder.build_cartesian_2d(0.0..x.end, upright)?;
        let number = |value: &f64| format!("{}", (value * 1e6).round() / 1e6);
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).bold_line_style(GRID).axis_style(INK).label_style(font()).x_desc(&x.name);
        mesh.x_label_formatter(&number).y_label_formatter(&number);
        match y {
            Ok(y) => mesh.y_labels(6).y_desc(&y.name).draw()?,
            Err(_) => mesh.disable_y_mesh().y_labels(0).draw()?,
        }
        for (row, name) in y.err().into_iter().flatten().enumerate() {
            let (left, middle) = chart.backend_coord(&(0.0, row as f64 + 0.5));
            area.draw_text(name, &font().pos(Pos::new(HPos::Right, VPos::Center)), (left - 8, middle))?;
        }
        draw(&mut chart)?;
        area.present()?;
    }
    Ok(svg)
}

/// The nodes in the pool's order, in so many groups that each can have a row, and the rows' labels.
fn rows(figures: &Figures) -> (Vec<Vec<&String>>, Vec<String>) {
    let mut seen = BTreeSet::new();
    let names = figures.nodes.iter().map(|node| &node.name).chain(figures.tasks.running.keys());
    let mut names = Vec::from_iter(names.filter(|name| seen.insert(*name)));
    names.sort_by_key(|name| (name.len(), *name));
    let groups = Vec::from_iter(names.chunks(names.len().div_ceil(MAX_ROWS).max(1)).map(<[_]>::to_vec));
    let label = |group: &Vec<&String>| {
        let more = if group.len() > 1 { format!(" +{}", group.len() - 1) } else { String::new() };
        String::from_iter(text(group[0]).chars().take(MAX_LABEL_CHARS - more.len())) + &more
    };
    let labels = groups.iter().map(label).collect();
    (groups, labels)
}

/// Whether the timeline has a bar for each task.
pub fn shows_each_task(figures: &Figures) -> bool {
    figures.tasks.count <= MAX_SPANS as u64
}

pub fn timeline(figures: &Figures) -> Result<String> {
    let (x, (groups, labels)) = (Axis::time(figures.seconds), rows(figures));
    let bars = if shows_each_task(figures) { task_bars(figures, &groups, &x) } else { load_bars(figures, &groups, &x) };
    plot(&x, Err(&labels), |chart| Ok(chart.draw_series(bars).map(drop)?))
}

/// Tasks that ran at once share their row's height.
fn task_bars(figures: &Figures, groups: &[Vec<&String>], x: &Axis) -> Vec<Rectangle<(f64, f64)>> {
    let mut bars = Vec::new();
    for (row, group) in groups.iter().enumerate() {
        let mut spans = Vec::from_iter(figures.tasks.spans.iter().filter(|span| group.contains(&&span.node)));
        spans.sort_by(|a, b| a.start.total_cmp(&b.start));
        let mut ends = Vec::<f64>::new();
        let mut lane_of = |span: &Span| {
            let lane = ends.iter().position(|&end| end <= span.start).unwrap_or(ends.len());
            ends.resize(ends.len().max(lane + 1), 0.0);
            ends[lane] = span.start + span.seconds;
            lane
        };
        let mut placed = Vec::from_iter(spans.into_iter().map(|span| (span, lane_of(span))));
        placed.sort_by_key(|(span, _)| span.status != 0);
        let (height, least) = (0.8 / ends.len() as f64, 2.0 * x.end / f64::from(WIDTH - LEFT));
        for (span, lane) in placed {
            let (left, top) =
                ((span.start / x.unit).clamp(0.0, x.end - least), row as f64 + 0.1 + height * lane as f64);
            let right = (left + (span.seconds / x.unit - least / 2.0).max(least)).min(x.end);
            let bottom = top + height * if ends.len() <= 8 { 0.85 } else { 1.0 };
            bars.push(Rectangle::new(
                [(left, top), (right, bottom)],
                if span.status == 0 { MAIN } else { FAILED }.filled(),
            ));
        }
    }
    bars
}

/// Each period is the darker the more tasks ran in it.
fn load_bars(figures: &Figures, groups: &[Vec<&String>], x: &Axis) -> Vec<Rectangle<(f64, f64)>> {
    let mean = |group: &Vec<&String>, period: usize| {
        let running = group.iter().filter_map(|node| figures.tasks.running.get(*node));
        running.map(|running| f64::from(running[period])).sum::<f64>() / group.len() as f64
    };
    let cells = groups
        .iter()
        .enumerate()
        .flat_map(|(row, group)| (0..PERIODS).map(move |at| (row as f64, at as f64, mean(group, at))));
    let cells = Vec::from_iter(cells.filter(|cell| cell.2 > 0.0));
    let (most, width) = (cells.iter().map(|cell| cell.2).fold(0.0, f64::max), x.end / PERIODS as f64);
    let bar = |(row, at, mean): (f64, f64, f64)| {
        let shade = (15.0 + 85.0 * mean / most).round() / 100.0;
        Rectangle::new([(at * width, row + 0.1), ((at + 1.0) * width, row + 0.9)], MAIN.mix(shade).filled())
    };
    cells.into_iter().map(bar).collect()
}

/// The pool's size is drawn where it is near enough to matter.
pub fn space(figures: &Figures, peak_bytes: u64) -> Result<String> {
    let limits = figures.space.iter().map(|it| it.capacity_bytes).filter(|&bytes| bytes / 4 <= peak_bytes);
    let (x, y) = (Axis::time(figures.seconds), Axis::bytes(limits.fold(peak_bytes, u64::max), "Held"));
    let point = |at: f64, bytes: u64| ((at / x.unit).min(x.end), bytes as f64 / y.unit);
    let used = [(0.0, 0.0)].into_iter().chain(figures.space.iter().map(|it| point(it.at, it.used_bytes)));
    let sizes = Vec::from_iter(figures.space.iter().map(|it| point(it.at, it.capacity_bytes)));
    plot(&x, Ok(&y), |chart| {
        chart.draw_series(AreaSeries::new(used, 0.0, MAIN.mix(0.3)).border_style(MAIN.stroke_width(2)))?;
        let visible = sizes.split(|size| size.1 > y.end || size.1 == 0.0).filter(|line| !line.is_empty());
        Ok(chart.draw_series(visible.map(|line| PathElement::new(line, WARM.stroke_width(2)))).map(drop)?)
    })
}

pub fn reads(figures: &Figures) -> Result<String> {
    let (groups, labels) = rows(figures);
    let read = |group: &Vec<&String>| {
        let reports = figures.nodes.iter().filter(|node| group.contains(&&node.name)).flat_map(|node| &node.report);
        reports.fold([0; 3], |[local, remote, global], it| {
            [local + it.local_read_bytes, remote + it.remote_read_bytes, global + it.global_read_bytes]
        })
    };
    let sums = Vec::from_iter(groups.iter().map(read));
    let (x, mut bars) = (Axis::bytes(sums.iter().map(|sum| sum.iter().sum()).max().unwrap_or(0), "Read"), Vec::new());
    for (row, sum) in sums.into_iter().enumerate() {
        let mut left = 0.0;
        for (bytes, colour) in sum.into_iter().zip([MAIN, WARM, PLAIN]).filter(|part| part.0 > 0) {
            let right = left + bytes as f64 / x.unit;
            bars.push(Rectangle::new([(left, row as f64 + 0.15), (right, row as f64 + 0.85)], colour.filled()));
            left = right;
        }
    }
    plot(&x, Err(&labels), |chart| Ok(chart.draw_series(bars).map(drop)?))
}
