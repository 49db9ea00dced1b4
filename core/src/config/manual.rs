//! docs/settings.md, made from the table.

use super::{SETTINGS, Setting};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
const REGENERATE: &str = "UPDATE_DOCS=1 cargo test -p sockaccel-core config::manual";

fn row(setting: &Setting) -> String {
    let (name, option) = (setting.name(), setting.option());
    let (range, help) = (setting.range, setting.help);
    let default = setting.default.unwrap_or("unset");
    let fallback = setting.names.get(1).map_or_else(String::new, |fallback| {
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
`accel config` takes the same options, and shows each setting's value and where it came from.

## Running a program

```sh
./run_with_accel.sh [OPTIONS] [--] PROGRAM [ARGUMENT]...
accel run [OPTIONS] [--] PROGRAM [ARGUMENT]...
```

Everything from `PROGRAM` on belongs to the program.

### accel run

`accel run` checks the settings and the rules, and then becomes the program. The pid, exit status,
signal dispositions, signal mask and descriptors are those of a direct start. It adds
`libsockaccel.so` to the end of `LD_PRELOAD`, in place of any other copy. Child processes
inherit that. Static and setuid programs do not load the library, and run on the kernel.
[install.md](install.md#where-the-library-is-loaded-from) says where the library comes from.

| Exit status | The program did not start, because |
|---|---|
| 1 | the library is missing, or the build failed |
| 2 | an option, a setting or a rule is bad |
| 126 | it cannot be executed |
| 127 | it was not found |

### run_with_accel.sh

The script runs `cargo build --release --locked` if the build is missing or older than the sources,
and then becomes `accel run`. With `--demo` it becomes `accel demo`. It works from any directory and
through a symbolic link, honours `CARGO_TARGET_DIR`, and sends the build's output to standard error.
If the build is old and there is no `cargo`, as under `sudo`, it warns and uses that build.

### Programs that switch user

Workers that only fork and switch user, as nginx's do, keep the library and the settings of their
master. A program that is executed as another user reads the rule file again: make the file readable
to that user, or give the rules with `--rules`.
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
