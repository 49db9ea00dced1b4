//! What the doctor has found. The fields are those of the JSON output: only add to them.

use std::collections::HashSet;

use serde::Serialize;
use sockaccel_core::stats::Reason;

use super::trial_log;
use crate::page::Page;

/// Puts the lines under a check in line with its finding.
const INDENT: &str = "                   ";

#[derive(Serialize)]
pub struct Section {
    /// `machine`, `interface`, `interfaces`, `nic_tcp`, `servers` or `program`.
    pub kind: &'static str,
    pub name: Option<String>,
    #[serde(skip)]
    pub title: String,
    pub checks: Vec<Check>,
}

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Yes,
    /// It would work, but the settings do not ask for it.
    Off,
    Partly,
    No,
}

/// What a verdict means for the whole.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// One of these is enough.
    Ring,
    /// Nothing is accelerated without it.
    Essential,
    Detail,
}

#[derive(Serialize)]
pub struct Check {
    name: &'static str,
    #[serde(skip)]
    role: Role,
    verdict: Verdict,
    finding: String,
    /// What `accel stats` would show.
    reason_code: Option<&'static str>,
    /// The steps that failed, with their errors.
    errors: Vec<String>,
    fix: Option<String>,
}

/// A check that has no verdict yet.
#[derive(Clone, Copy)]
pub struct Topic(pub &'static str, pub Role);

impl Topic {
    /// Takes what the trials have logged since the last verdict.
    pub fn is(self, verdict: Verdict, finding: impl Into<String>) -> Check {
        let logged = trial_log::take();
        let has_failed = matches!(verdict, Verdict::No | Verdict::Partly);
        Check {
            name: self.0,
            role: self.1,
            verdict,
            finding: finding.into(),
            reason_code: None,
            errors: if has_failed { logged } else { Vec::new() },
            fix: None,
        }
    }

    /// In the words of `accel stats`, with the usual advice.
    pub fn refused(self, reason: Reason) -> Check {
        self.is(Verdict::No, reason.text()).because(reason)
    }
}

impl Check {
    /// Also gives it the reason's usual advice.
    pub fn because(mut self, reason: Reason) -> Self {
        self.reason_code = Some(reason.name());
        self.fix = reason.advice().map(String::from);
        self
    }

    pub fn fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = Some(fix.into());
        self
    }

    pub fn can_be_had(&self) -> bool {
        self.verdict != Verdict::No
    }

    /// For when the finding says it all.
    pub fn without_errors(mut self) -> Self {
        self.errors.clear();
        self
    }

    /// `given` has the fixes that are on the page already.
    fn describe<'a>(&'a self, page: &mut Page, given: &mut HashSet<&'a str>) {
        let label = format!("  {:9} {:6} ", self.name, self.verdict);
        page.hanging(&label, INDENT, &printable(&self.finding));
        for error in &self.errors {
            page.paragraph(INDENT, &format!("error: {}", printable(error)));
        }
        if let Some(fix) = &self.fix {
            let fix = if given.insert(fix) { fix } else { "As above." };
            page.paragraph(INDENT, &format!("fix: {}", printable(fix)));
        }
    }
}

impl Section {
    pub fn has_ring(&self) -> bool {
        (self.checks.iter()).any(|check| check.role == Role::Ring && check.can_be_had())
    }

    pub fn is_fatal(&self) -> bool {
        (self.checks.iter()).any(|check| check.role == Role::Essential && !check.can_be_had())
    }
}

pub fn describe(sections: &[Section], page: &mut Page) {
    let mut given = HashSet::new();
    for section in sections {
        page.gap();
        page.paragraph("", &printable(&section.title));
        (section.checks.iter()).for_each(|check| check.describe(page, &mut given));
    }
}

/// Names of interfaces and files can hold escape codes.
fn printable(text: &str) -> String {
    let spell = |character: char| match character {
        '\'' | '"' | '\\' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    text.chars().map(spell).collect()
}

/// As one word of a shell command, since a fix is there to be pasted.
pub fn quoted(name: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_./@+=,".contains(&byte);
    match name.bytes().all(is_plain) {
        true => name.into(),
        false => format!("'{}'", name.replace('\'', r"'\''")),
    }
}
