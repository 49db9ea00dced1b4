//! `accel run`: becomes a program, with the library preloaded.

mod guardian;
mod inherited;
mod library;
mod library_copy;
mod options;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use sockaccel_core::config::Settings;

pub use library::{LIBRARY, library_origin, library_path};
pub use options::SettingOptions;

const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct Args {
    /// When the program ends, say what was accelerated, what was not, and what would change that
    #[arg(long)]
    report: bool,
    #[command(flatten)]
    settings: SettingOptions,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only if the program did not start.
pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let program = Path::new(&args.command[0]);
    let variables = args.settings.over_environment();
    let name = program.file_name().unwrap_or_default();
    let settings = Settings::load_from(name, |variable| variables.get(variable).cloned())?;
    for variable in options::unknown_variables() {
        eprintln!("accel: warning: {variable:?} is not a setting; see `accel run --help`");
    }

    let mut command = Command::new(program);
    command
        .args(&args.command[1..])
        .envs(variables)
        .env("LD_PRELOAD", library::preload_with(&library_path()?));
    // ASan refuses to start unless it is the first library, which it needs to be only for malloc.
    let mut asan = OsString::from("verify_asan_link_order=0:");
    asan.extend(std::env::var_os("ASAN_OPTIONS"));
    command.env("ASAN_OPTIONS", asan);
    let _reporter = args.report.then(|| {
        crate::report::reporter::start(&settings, &mut command)
            .inspect_err(|error| eprintln!("accel: warning: there will be no report: {error:#}"))
    });
    if let Err(error) = guardian::provide(&settings, &mut command) {
        eprintln!("accel: warning: cannot start the guardian: {error}");
    }
    inherited::pass_on(&mut command);
    let error = command.exec();
    eprintln!("accel: cannot run {program:?}: {error}");
    Ok(match error.kind() {
        ErrorKind::NotFound => NOT_FOUND.into(),
        _ => CANNOT_EXECUTE.into(),
    })
}
