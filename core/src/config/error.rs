//! What is wrong with a setting or a rule, and where.

use std::fmt;

/// One line that names a variable, or a file and line, and the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError(String);

impl ConfigError {
    pub(super) fn new(place: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self(format!("{place}: {cause}"))
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for ConfigError {}

/// The cause for finding the user's text `found` where `wanted` belongs.
pub(super) fn expected(wanted: &str, found: &str) -> String {
    match found {
        "" => format!("expected {wanted}, found nothing"),
        _ => format!("expected {wanted}, found {}", quoted(found)),
    }
}

/// The start of a user's text, with control characters escaped.
pub(super) fn quoted(text: &str) -> String {
    const SHOWN_CHARACTERS: usize = 60;
    match text.char_indices().nth(SHOWN_CHARACTERS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
