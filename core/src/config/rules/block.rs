//! `application-id` blocks: which program a run of rules is for.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::Rule;
use crate::sys::program::name_matches;

/// Whom rules are being chosen for.
#[derive(Clone, Copy)]
pub struct Application<'a> {
    pub program: &'a OsStr,
    pub id: Option<&'a str>,
}

pub struct Heading<'a> {
    /// A shell pattern.
    pub program: &'a str,
    pub id: &'a str,
}

impl Heading<'_> {
    pub const EVERYONE: Self = Self {
        program: "*",
        id: "*",
    };

    pub fn matches(&self, application: Application<'_>) -> bool {
        let id_matches = |id| id == "*" || id == self.id;
        (self.id == "*" || application.id.is_some_and(id_matches))
            && name_matches(self.program, application.program.as_bytes())
    }

    /// Whether this certainly matches every application that `later` does.
    fn hides(&self, later: &Self) -> bool {
        let later_is_one_name = || !later.program.contains(['*', '?', '[', '\\']);
        (self.id == "*" || self.id == later.id)
            && (self.program == "*"
                || self.program == later.program
                || later_is_one_name() && name_matches(self.program, later.program.as_bytes()))
    }
}

pub struct Block<'a> {
    pub line: usize,
    pub heading: Heading<'a>,
    pub(super) rules: Vec<Rule>,
}

impl<'a> Block<'a> {
    pub fn new(line: usize, heading: Heading<'a>) -> Self {
        Self {
            line,
            heading,
            rules: Vec::new(),
        }
    }
}

/// Each block that can never apply, with the earlier one that hides it.
pub fn unreachable<'a>(
    blocks: &'a [Block<'a>],
) -> impl Iterator<Item = (&'a Block<'a>, &'a Block<'a>)> {
    /// The search is quadratic, and runs at the start of every process.
    const BLOCKS_CHECKED: usize = 200;
    let checked = blocks.iter().enumerate().take(BLOCKS_CHECKED);
    checked.filter_map(|(index, block)| {
        let hides = |earlier: &&Block<'_>| earlier.heading.hides(&block.heading);
        Some((block, blocks[..index].iter().find(hides)?))
    })
}
