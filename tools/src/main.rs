//! The `accel` command.

mod bench;
mod capture;
mod config;
mod demo;
mod detached;
mod doctor;
mod guardian;
mod json;
mod manuals;
mod page;
mod reading;
mod report;
mod run;
mod stats;
mod top;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use sockaccel_core::config::ConfigError;

/// The exit status after a bad setting, rule or argument, as clap has it.
const BAD_INPUT: u8 = 2;

/// Kernel-bypass socket accelerator for unmodified programs
#[derive(Parser)]
#[command(name = "accel", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program with its sockets accelerated
    Run(run::Args),
    /// Show the sockets of accelerated processes, and why any is on the kernel
    Stats(stats::Args),
    /// Show each setting's value and where it came from, or check a rule file
    Config(config::Args),
    /// Watch accelerated processes live
    Top(top::Args),
    /// Try which rings this machine can have, and say what would fix the others
    Doctor(doctor::Args),
    /// Write a running process's accelerated traffic as pcapng
    Capture(capture::Args),
    /// Run the guardian as a service: it finishes dead programs' streams and watches the host's rules
    Guardian(guardian::Args),
    /// Measure plain socket workloads with and without acceleration
    Bench(bench::Args),
    /// Run an ordinary socket program both ways, and show the gain
    Demo,
    /// Print a shell's completion script
    Completions(manuals::CompletionArgs),
    /// Write the manual pages
    Manuals(manuals::PageArgs),
    /// Serve the programs of the guardian that has started this
    #[command(hide = true)]
    Steward,
    /// Print the report of `accel run --report` when the program ends
    #[command(hide = true)]
    Reporter(report::reporter::Args),
}

fn main() -> ExitCode {
    let command = match stats::vma::parse_if_called() {
        Some(args) => Command::Stats(args),
        None => Cli::parse().command,
    };
    let outcome = match command {
        Command::Run(args) => run::main(args),
        Command::Stats(args) => stats::main(args),
        Command::Config(args) => config::main(args),
        Command::Completions(args) => manuals::print_completions(args, Cli::command()),
        Command::Manuals(args) => manuals::write_pages(args, Cli::command()),
        Command::Top(args) => top::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Capture(args) => capture::main(args),
        Command::Reporter(args) => report::reporter::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Demo => demo::main(),
        Command::Guardian(args) => guardian::main(args),
        Command::Steward => guardian::steward(),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("accel: {error:#}");
        match error.is::<ConfigError>() {
            true => BAD_INPUT.into(),
            false => ExitCode::FAILURE,
        }
    })
}
