//! Keeps docs/stats.md and docs/troubleshooting.md in step with the tables of reasons, advice and
//! counters.

use std::{env, fs};

use super::{Counter, ProcessCounter, Reason, RingCounter, SocketCounter, WaitCounter};

const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs");
const REGENERATE: &str = "UPDATE_DOCS=1 cargo test -p sockaccel-core stats::manual";

fn reasons() -> impl Iterator<Item = Reason> {
    (0..=u16::MAX).filter_map(Reason::from_code)
}

/// Checks or rewrites the end of a page, and returns the prose before it.
fn assert_ends_with(name: &str, generated: &str) -> String {
    let path = format!("{DOCS}/{name}");
    let page = fs::read_to_string(&path).unwrap();
    let marker = format!("`{REGENERATE}`. -->\n");
    let (prose, rest) = page.split_once(&marker).unwrap();
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, [prose, &marker, generated].concat()).unwrap();
    } else {
        assert!(
            rest == generated,
            "{name} is out of date; run: {REGENERATE}"
        );
    }
    prose.into()
}

fn assert_described<C: Counter>(prose: &str) {
    for name in C::ALL.iter().map(|counter| counter.name()) {
        assert!(
            prose.contains(&format!("`{name}`")),
            "stats.md lacks {name}"
        );
    }
}

#[test]
fn the_page_has_every_reason_and_counter() {
    let mut table = String::from("\n| `reason_code` | `reason` |\n|---|---|\n");
    for reason in reasons() {
        table += &format!("| `{}` | {} |\n", reason.name(), reason.text());
    }
    let prose = assert_ends_with("stats.md", &table);
    assert_described::<ProcessCounter>(&prose);
    assert_described::<SocketCounter>(&prose);
    assert_described::<RingCounter>(&prose);
    assert_described::<WaitCounter>(&prose);
}

#[test]
fn every_reason_has_advice_on_the_troubleshooting_page() {
    let lacking: Vec<_> = reasons()
        .filter(|reason| reason.advice().is_none())
        .collect();
    assert!(
        lacking.is_empty(),
        "add {lacking:?} to core/src/stats/advice.rs"
    );
    let mut table = String::from("\n| Code | Reason | What to do |\n|---|---|---|\n");
    for reason in reasons() {
        let (name, text, advice) = (reason.name(), reason.text(), reason.advice().unwrap());
        table += &format!("| `{name}` | {text} | {advice} |\n");
    }
    assert_ends_with("troubleshooting.md", &table);
}
