//! `accel run`: becomes a program, with the library preloaded.

mod library;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

pub use library::library_path;

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let error = Command::new(&args.command[0])
        .args(&args.command[1..])
        .env("LD_PRELOAD", library::preload_with(&library_path()?))
        .exec();
    Err(error.into())
}
