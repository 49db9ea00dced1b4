//! The text view of the results.

use super::plan::Column;
use super::summary::{Figures, Summary};

/// One column for each that some workload has, and a block of rows for each workload.
pub fn render(summaries: &[Summary]) -> String {
    let columns: Vec<Column> = Column::ALL
        .into_iter()
        .filter(|column| {
            summaries
                .iter()
                .any(|summary| summary.columns.contains_key(column))
        })
        .collect();
    let mut text = line("", columns.iter().map(|column| column.title().to_owned()));
    for summary in summaries {
        text += &block(summary, &columns);
    }
    text
}

fn block(summary: &Summary, columns: &[Column]) -> String {
    let row = |label: &str, cell: &dyn Fn(&Figures) -> Option<String>| {
        let cells: Vec<_> = columns
            .iter()
            .map(|column| cell(summary.columns.get(column)?))
            .collect();
        if cells.iter().all(Option::is_none) {
            return String::new();
        }
        line(
            label,
            cells
                .into_iter()
                .map(|cell| cell.unwrap_or_else(|| "-".to_owned())),
        )
    };
    let unit = summary.unit.symbol();
    let ours = &summary.columns[&Column::Sockaccel];
    let note = if summary.accelerated || ours.segments_per_message.is_none() {
        ""
    } else {
        " (stayed on the kernel)"
    };
    let extras = ours.extras.keys().map(|extra| {
        row(extra.title(), &|figures| {
            Some(format!("{:.1}", figures.extras.get(extra)?))
        })
    });
    [
        format!("{}{note}\n", summary.case.title()),
        row(&format!("median, {unit}"), &|figures| {
            Some(number(figures.median))
        }),
        row("p99, µs", &|figures| figures.p99.map(number)),
        row("sockaccel's speed-up", &|figures| {
            Some(number(figures.speedup) + "x")
        }),
        row("packets per message", &|figures| {
            (figures.segments_per_message).map(|segments| format!("{segments:.4}"))
        }),
        extras.collect(),
    ]
    .concat()
}

fn line(label: &str, cells: impl Iterator<Item = String>) -> String {
    let cells: String = cells.map(|cell| format!("{cell:>12}")).collect();
    format!("  {label:<23}{cells}\n")
}

/// About three significant digits.
pub fn number(value: f64) -> String {
    let decimals = match value {
        100.0.. => 0,
        10.0.. => 1,
        1.0.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}
