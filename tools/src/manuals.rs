//! Manual pages and shell completions, made from the command line's own definition.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct CompletionArgs {
    shell: Shell,
}

#[derive(clap::Args)]
pub struct PageArgs {
    /// An existing directory
    directory: PathBuf,
}

pub fn print_completions(args: CompletionArgs, mut command: Command) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "accel", &mut script);
    io::Write::write_all(&mut io::stdout(), &script)?;
    Ok(ExitCode::SUCCESS)
}

pub fn write_pages(PageArgs { directory }: PageArgs, command: Command) -> Result<ExitCode> {
    clap_mangen::generate_to(command.disable_help_subcommand(true), &directory)
        .with_context(|| format!("cannot write manual pages in {directory:?}"))?;
    Ok(ExitCode::SUCCESS)
}
