//! docs/settings.md, made from the table.

use super::{SETTINGS, Setting};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
const REGENERATE: &str = "UPDATE_DOCS=1 cargo test -p sockaccel-core config::manual";

fn row(setting: &Setting) -> String {
    let (name, option, range, help) = (setting.name, setting.option(), setting.range, setting.help);
    let default = setting.default.unwrap_or("unset");
    let fallback = setting.fallback.map_or_else(String::new, |fallback| {
        format!(" If this is unset, `{fallback}` is read.")
    });
    format!("| `{name}` | `--{option}` | {default} | {range} | {help}{fallback} |\n")
}

fn page() -> String {
    let rows: String = SETTINGS.iter().map(row).collect();
    format!(
        "\
<!-- Made from core/src/config/table.rs and manual.rs by `{REGENERATE}`. -->
# Settings

Settings are environment variables, which each process reads once as it starts. `accel run` and
`run_with_accel.sh` also take them as options, which win over the environment. These do the same:

```sh
./run_with_accel.sh --profile latency redis-server
ACCEL_PROFILE=latency ./run_with_accel.sh redis-server
ACCEL_PROFILE=latency LD_PRELOAD=$PWD/target/release/libsockaccel.so redis-server
```

| Variable | Option | Default | Values | Meaning |
|---|---|---|---|---|
{rows}
An empty value means unset. A relative path is taken from the directory in which the process
starts; `accel run` passes it on as an absolute one, so that it also holds for child processes.
Setuid programs ignore all settings. [rules.md](rules.md) describes the rule language.

## Mistakes

A bad value or rule gets one message, at any log level, that names the variable or the line and the
cause. `accel run` then refuses to start. With a bare `LD_PRELOAD` the program runs unaccelerated.

The library ignores `ACCEL_` variables that are not in the table, and `accel run` warns about them.

## accel run

`accel run [OPTIONS] [--] PROGRAM [ARGUMENT]...` becomes the program: the pid, exit status, signal
dispositions and descriptors are those of a direct start. It adds the `libsockaccel.so` beside it to
the end of `LD_PRELOAD`. That variable cannot carry a path with a space, colon or dollar sign, so
such a path is reached through a link under `~/.cache/sockaccel`.

| Exit status | The program did not start, because |
|---|---|
| 1 | the library is missing |
| 2 | an option, a setting or a rule is bad |
| 126 | it cannot be executed |
| 127 | it was not found |

`run_with_accel.sh` takes the same arguments. It first runs `cargo build --release --locked` if the
build is missing or older than the sources, and honours `CARGO_TARGET_DIR`.
"
    )
}

#[test]
fn the_page_is_up_to_date() {
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PAGE, page()).unwrap();
    }
    assert!(
        std::fs::read_to_string(PAGE).unwrap() == page(),
        "docs/settings.md is out of date: run `{REGENERATE}`"
    );
}
