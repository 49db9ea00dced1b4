//! JSON that is safe to print on a terminal.

use serde::Serialize;

pub fn pretty(document: &impl Serialize) -> serde_json::Result<String> {
    serde_json::to_string_pretty(document).map(|json| for_terminal(&json))
}

pub fn for_terminal(json: &str) -> String {
    let mut text = String::with_capacity(json.len() + 1);
    for character in json.chars() {
        match character {
            // JSON lets these control characters stand in a string, but terminals obey them.
            '\u{7f}'..='\u{9f}' => text += &format!("\\u{:04x}", character as u32),
            _ => text.push(character),
        }
    }
    text + "\n"
}
