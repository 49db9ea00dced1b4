//! The output for programs.

use serde::Serialize;

use super::snapshot::Process;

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
    for_terminal(&Document {
        version: VERSION,
        seconds,
        processes,
    })
}

pub fn for_terminal(document: &impl Serialize) -> serde_json::Result<String> {
    let json = serde_json::to_string_pretty(document)?;
    let mut text = String::with_capacity(json.len() + 1);
    for character in json.chars() {
        match character {
            // JSON lets these control characters stand in a string, but terminals obey them.
            '\u{7f}'..='\u{9f}' => text += &format!("\\u{:04x}", character as u32),
            _ => text.push(character),
        }
    }
    Ok(text + "\n")
}
