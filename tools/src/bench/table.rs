//! The text view of the results.

use strum::VariantArray;

use super::plan::Column;
use super::summary::{Figures, Summary};

/// One column for each that some workload has, and a block of rows for each workload.
pub fn render(summaries: &[Summary]) -> String {
    let is_used = |column: &Column| summaries.iter().any(|it| it.columns.contains_key(column));
    let columns: Vec<_> = Column::VARIANTS.iter().copied().filter(is_used).collect();
    let mut text = line("", columns.iter().map(Column::to_string));
    for summary in summaries {
        text += &block(summary, &columns);
    }
    text
}

fn block(summary: &Summary, columns: &[Column]) -> String {
    let row = |label: &str, cell: &dyn Fn(&Figures) -> Option<String>| {
        let cells = (columns.iter()).map(|column| cell(summary.columns.get(column)?));
        if cells.clone().all(|cell| cell.is_none()) {
            return String::new();
        }
        line(label, cells.map(|cell| cell.unwrap_or("-".into())))
    };
    let ours = &summary.columns[&Column::Sockaccel];
    let note = if summary.accelerated
        || summary.case.load.is_some()
        || ours.segments_per_message.is_none()
    {
        ""
    } else {
        " (stayed on the kernel)"
    };
    let mut text = format!("{}{note}\n", summary.case.title());
    let median = format!("median, {}", summary.unit);
    text += &row(&median, &|it| Some(number(it.median)));
    text += &row("p99, µs", &|it| it.p99.map(number));
    text += &row("sockaccel's speed-up", &|it| Some(number(it.speedup) + "x"));
    let segments = |it: &Figures| Some(format!("{:.4}", it.segments_per_message?));
    text += &row("packets per message", &segments);
    for extra in ours.extras.keys() {
        let value = |it: &Figures| Some(format!("{:.1}", it.extras.get(extra)?));
        text += &row(&extra.to_string(), &value);
    }
    text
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
