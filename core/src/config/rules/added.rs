//! Rules that the program adds while it runs. The newest is tried first, and a fork inherits them all.

use std::iter;
use std::sync::OnceLock;

use super::Rule;
use super::statement::Statement;

const MOST_ADDED: usize = 1000;

/// A list that only grows needs no lock, which a fork could copy while it is held.
static FIRST: OnceLock<Box<Added>> = OnceLock::new();

struct Added {
    rule: Rule,
    next: OnceLock<Box<Self>>,
}

pub(super) fn oldest_first() -> impl Iterator<Item = &'static Rule> {
    iter::successors(FIRST.get(), |added| added.next.get()).map(|added| &added.rule)
}

/// Takes one `use` line.
pub fn add_rule(line: &str) -> Result<(), String> {
    let Statement::Rule(rule, _) = Statement::parse(line)? else {
        return Err("expected a rule".to_owned());
    };
    let next = OnceLock::new();
    let mut new = Box::new(Added { rule, next });
    let mut place = &FIRST;
    for _ in 0..MOST_ADDED {
        match (place.set(new), place.get()) {
            (Err(refused), Some(taken)) => (new, place) = (refused, &taken.next),
            _ => return Ok(()),
        }
    }
    Err(format!("more than {MOST_ADDED} rules"))
}
