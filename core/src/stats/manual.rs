//! Keeps docs/stats.md in step with the tables of reasons and counters.

use std::{env, fs};

use super::{Counter, ProcessCounter, Reason, RingCounter, SocketCounter};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/stats.md");
const REGENERATE: &str = "UPDATE_DOCS=1 cargo test -p sockaccel-core stats::manual";

fn reasons_table() -> String {
    let mut table = String::from("\n| `reason_code` | `reason` |\n|---|---|\n");
    for reason in (0..=u16::MAX).filter_map(Reason::from_code) {
        table += &format!("| `{}` | {} |\n", reason.name(), reason.text());
    }
    table
}

fn assert_described<C: Counter>(prose: &str) {
    for name in C::ALL.iter().map(|counter| counter.name()) {
        assert!(prose.contains(&format!("`{name}`")), "{PAGE} lacks {name}");
    }
}

#[test]
fn the_page_has_every_reason_and_counter() {
    let page = fs::read_to_string(PAGE).unwrap();
    let marker = format!("`{REGENERATE}`. -->\n");
    let (prose, table) = page.split_once(&marker).unwrap();
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PAGE, [prose, &marker, &reasons_table()].concat()).unwrap();
    } else {
        assert!(table == reasons_table(), "out of date; run: {REGENERATE}");
    }
    assert_described::<ProcessCounter>(prose);
    assert_described::<SocketCounter>(prose);
    assert_described::<RingCounter>(prose);
}
