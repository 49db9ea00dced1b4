//! The settings that name interfaces.

/// IFNAMSIZ, less the terminator.
const LONGEST_NAME: usize = 15;

/// The interfaces on which to try a verbs ring.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Verbs {
    #[default]
    Auto,
    Off,
    Only(Vec<String>),
}

impl Verbs {
    pub(super) fn parse(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Some(Self::Auto),
            "off" => Some(Self::Off),
            _ => names(text).map(Self::Only),
        }
    }
}

/// A list with commas, or `None` if something in it cannot be an interface's name.
pub(super) fn names(list: &str) -> Option<Vec<String>> {
    let mut names = Vec::new();
    for name in list.split(',').map(str::trim) {
        if !is_name(name) {
            return None;
        }
        if !names.iter().any(|known| known == name) {
            names.push(name.to_owned());
        }
    }
    Some(names)
}

fn is_name(name: &str) -> bool {
    let is_forbidden = |c: char| matches!(c, '/' | ':') || c.is_whitespace() || c.is_control();
    name.len() <= LONGEST_NAME && !matches!(name, "" | "." | "..") && !name.contains(is_forbidden)
}
