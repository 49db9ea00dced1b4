//! Keeps the table in docs/settings.md in step with ours.

use super::{SETTINGS, Setting};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
const REGENERATE: &str = "UPDATE_DOCS=1 cargo test -p sockaccel-core config::manual";
const TABLE_HEAD: &str =
    "| Variable | Option | Default | Values | Meaning |\n|---|---|---|---|---|\n";

fn row(setting: &Setting) -> String {
    let (name, option) = (setting.name(), setting.option());
    let (range, help) = (setting.range, setting.help);
    let default = setting.default.unwrap_or("unset");
    let fallback = setting.names.get(1).map_or_else(String::new, |fallback| {
        format!(" If this is unset, `{fallback}` is read.")
    });
    format!("| `{name}` | `--{option}` | {default} | {range} | {help}{fallback} |\n")
}

#[test]
fn the_page_is_up_to_date() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let (before, rest) = page.split_once(TABLE_HEAD).unwrap();
    let (_, after) = rest.split_once("\n\n").unwrap();
    let rows: String = SETTINGS.iter().map(row).collect();
    let wanted = format!("{before}{TABLE_HEAD}{rows}\n{after}");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PAGE, wanted).unwrap();
    } else {
        assert!(page == wanted, "{PAGE} is out of date: run `{REGENERATE}`");
    }
}
