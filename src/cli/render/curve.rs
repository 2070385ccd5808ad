//! Memory over time, up to the moment of the report.

use std::fmt::Write;

use crate::report::{Bytes, MemoryFacts};

const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 240.0;
/// The edges of the plot; the labels lie outside them.
const LEFT: f64 = 80.0;
const RIGHT: f64 = WIDTH - 10.0;
const TOP: f64 = 20.0;
const BOTTOM: f64 = HEIGHT - 24.0;
/// A limit further off than this many times the peak would flatten the curve.
const FARTHEST_LIMIT: u64 = 8;

pub(super) fn svg(memory: &MemoryFacts) -> Option<String> {
    let samples = Some(&memory.growth).filter(|samples| samples.len() > 1)?;
    let span = samples.iter().map(|sample| sample.milliseconds_before).max()?.max(1);
    let peak = samples.iter().map(|sample| sample.bytes).max()?.max(1);
    let limit = memory.limit.as_ref().map(|limit| limit.bytes);
    let limit = limit.filter(|&limit| limit <= peak.saturating_mul(FARTHEST_LIMIT));
    let top = peak.max(limit.unwrap_or(0));
    let x = |before: u64| RIGHT - (RIGHT - LEFT) * before as f64 / span as f64;
    let y = |bytes: u64| BOTTOM - (BOTTOM - TOP) * bytes as f64 / top as f64;

    let mut svg = format!(
        "<svg id=\"curve\" viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"Memory over time\">"
    );
    let label = |x: f64, y: f64, anchor: &str, text: &str| {
        format!("<text x=\"{x}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{text}</text>")
    };
    let rule = |class: &str, y: f64| {
        format!(
            "<line class=\"{class}\" x1=\"{LEFT}\" x2=\"{RIGHT}\" y1=\"{y:.1}\" y2=\"{y:.1}\"/>"
        )
    };
    for bytes in [0, top / 2, top] {
        svg += &rule("grid", y(bytes));
        svg += &label(LEFT - 8.0, y(bytes) + 4.0, "end", &Bytes(bytes).to_string());
    }
    if let Some(limit) = limit {
        svg += &rule("limit", y(limit));
        svg += &label(LEFT, y(limit) - 6.0, "start", "limit");
    }
    svg += &label(LEFT, HEIGHT - 6.0, "start", &format!("{} s before", span as f64 / 1000.0));
    svg += &label(RIGHT, HEIGHT - 6.0, "end", "the report");
    svg += "<polyline points=\"";
    for sample in samples {
        write!(svg, "{:.1},{:.1} ", x(sample.milliseconds_before), y(sample.bytes)).ok();
    }
    Some(svg + "\"/></svg>")
}
