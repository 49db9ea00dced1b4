//! The output for programs.

use serde::Serialize;

use crate::json;
use crate::reading::snapshot::Process;

/// Changes only when a field goes or changes its meaning.
const VERSION: u32 = 1;

#[derive(Serialize)]
struct Document<'a> {
    version: u32,
    /// Present if the counters are changes over this long.
    #[serde(skip_serializing_if = "Option::is_none")]
    seconds: Option<f64>,
    processes: &'a [Process],
}

pub fn render(processes: &[Process], seconds: Option<f64>) -> serde_json::Result<String> {
    json::pretty(&Document {
        version: VERSION,
        seconds,
        processes,
    })
}
