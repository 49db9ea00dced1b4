//! `accel top`: a live view of accelerated processes.

mod model;
mod screen;
#[cfg(test)]
mod tests;

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ratatui::Terminal;
use ratatui::backend::TermionBackend;
use ratatui::termion::event::Key;
use ratatui::termion::input::TermRead;
use ratatui::termion::raw::IntoRawMode;
use ratatui::termion::screen::IntoAlternateScreen;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use signal_hook::flag;

use crate::reading::scan::{Search, scan};
use crate::reading::selection::Selection;
use crate::reading::{chosen_directory, parse_seconds};
use model::Model;

const PAGE_ROWS: isize = 10;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Seconds between readings
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = parse_seconds)]
    interval: Duration,
}

pub fn main(args: Args) -> Result<ExitCode> {
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal(),
        "top needs a terminal; `accel stats --rates --interval 1` prints rates as text"
    );
    let directory = chosen_directory();
    let search = Search::new(directory.as_deref(), &args.selection);
    // Each of them ends a wait for keys, so the screen is drawn anew or the terminal is put back.
    let is_told_to_end = Arc::<AtomicBool>::default();
    flag::register(libc::SIGWINCH, Arc::default())?;
    flag::register(libc::SIGINT, is_told_to_end.clone())?;
    flag::register(libc::SIGTERM, is_told_to_end.clone())?;
    let output = io::stdout().into_raw_mode()?.into_alternate_screen()?;
    let mut terminal = Terminal::new(TermionBackend::new(output))?;
    let (mut model, mut due) = (Model::default(), Instant::now());
    while !is_told_to_end.load(Relaxed) {
        if Instant::now() >= due {
            if !model.is_paused {
                let found = scan(&search)?;
                model.problem = found.problems.first().map(|problem| format!("{problem:#}"));
                model.update(found.processes, &args.selection, Instant::now());
            }
            due = Instant::now() + args.interval;
        }
        terminal.draw(|frame| screen::draw(frame, &mut model))?;
        for key in await_keys(due)? {
            match key {
                Key::Char('q') | Key::Ctrl('c' | 'd') => is_told_to_end.store(true, Relaxed),
                Key::Down | Key::Char('j') => model.move_cursor(1),
                Key::Up | Key::Char('k') => model.move_cursor(-1),
                Key::PageDown => model.move_cursor(PAGE_ROWS),
                Key::PageUp => model.move_cursor(-PAGE_ROWS),
                Key::Char('s') => model.next_order(),
                Key::Char('p' | ' ') => model.is_paused = !model.is_paused,
                _ => {}
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn await_keys(until: Instant) -> Result<Vec<Key>> {
    let (input, mut bytes) = (io::stdin(), [0; 256]);
    let limit = (until - Instant::now()).try_into()?;
    match poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&limit)) {
        Ok(0) | Err(Errno::INTR) => return Ok(Vec::new()),
        ready => ready?,
    };
    Ok(match rustix::io::read(&input, &mut bytes)? {
        0 => vec![Key::Ctrl('d')],
        length => bytes[..length].keys().flatten().collect(),
    })
}
