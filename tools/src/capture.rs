//! `accel capture`: running processes' accelerated traffic, as pcapng.

mod descriptors;
mod frames;
mod output;
mod pcapng;
mod source;
mod streams;

use std::cell::RefCell;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, value_parser};
use sockaccel_core::capture::format::{BUFFER_BYTES, MOST_DESCRIPTOR_RANGES, Request};

use crate::reading::scan::{Search, scan};
use crate::reading::selection::Selection;
use crate::reading::{chosen_directory, complain, control, words};
use pcapng::Pcapng;
use source::Source;
use streams::Streams;

/// tcpdump's, and more than any frame has.
const WHOLE_FRAMES: u32 = 262_144;
/// A frame is selected by its headers, so those are copied whatever the snap length.
const LONGEST_HEADERS: u32 = 128;
const MEBIBYTES: std::ops::RangeInclusive<i64> =
    *BUFFER_BYTES.start() as i64 >> 20..=*BUFFER_BYTES.end() as i64 >> 20;
/// The pause after a look that found nothing doubles from the first to the second.
const SHORTEST_PAUSE: Duration = Duration::from_micros(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(8);

/// Unlike `eprintln!`, it does not panic if standard error has closed with the pipe.
fn say(message: &str) {
    let _ = std::io::stderr().write_all(format!("{message}\n").as_bytes());
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("process").args(["pids", "names"]).required(true).multiple(true))]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Write to this file, which only you can read [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    write: Option<PathBuf>,
    /// End after this many packets
    #[arg(short, long, value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Keep this many bytes of each packet, headers included
    #[arg(long, value_name = "BYTES", default_value_t = WHOLE_FRAMES)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(WHOLE_FRAMES)))]
    snap_length: u32,
    /// The size of each process's buffer; packets that do not fit are dropped
    #[arg(short = 'B', long, value_name = "MIB", default_value_t = 16)]
    #[arg(value_parser = value_parser!(u32).range(MEBIBYTES))]
    buffer: u32,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let path = args.write.as_deref().filter(|&path| path != "-");
    let standard_output = path.is_none().then(output::standard).transpose()?;
    let sources = args.attach()?;
    let output = path.map(output::create).transpose()?.or(standard_output);
    let mut capture = Capture {
        pcapng: Pcapng::new(sources.iter().map(|source| &*source.name), args.snap_length)?,
        sources,
        output: output.expect("one of the two"),
        streams: Streams::default(),
        wanted: args.count.unwrap_or(u64::MAX),
    };
    let is_told_to_end = Arc::<AtomicBool>::default();
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // A second signal kills, which is the way out if whoever reads the output has stalled.
        signal_hook::flag::register_conditional_default(signal, is_told_to_end.clone())?;
        signal_hook::flag::register(signal, is_told_to_end.clone())?;
    }
    let outcome = capture.run(&is_told_to_end);
    capture.report();
    // This removes the files of processes that were killed, and the payloads in them.
    let _ = scan(&Search::new(chosen_directory().as_deref(), &args.selection));
    outcome?;
    Ok(u8::from(capture.sources.iter().any(Source::has_failed)).into())
}

impl Args {
    fn attach(&self) -> Result<Vec<Source>> {
        let descriptors = &self.selection.descriptors;
        ensure!(
            descriptors.len() <= MOST_DESCRIPTOR_RANGES,
            "--fd takes at most {MOST_DESCRIPTOR_RANGES} descriptors or ranges"
        );
        let request = Request {
            buffer_bytes: (self.buffer as usize) << 20,
            snap_length: self.snap_length.max(LONGEST_HEADERS) as usize,
            descriptors: descriptors.iter().cloned().collect(),
        };
        let (directory, files) = (chosen_directory(), RefCell::new(Vec::new()));
        let found = scan(&Search {
            visitor: Some(&|process, file| {
                let (name, file) = (words::name_of(process), control::for_writing(file)?);
                files.borrow_mut().push((process.pid, name, file));
                Ok(())
            }),
            ..Search::new(directory.as_deref(), &self.selection)
        })?;
        complain(&found, &self.selection);
        ensure!(
            self.selection.misses(&found.processes).is_empty(),
            "only its own user and root can capture a process, once it is accelerated and has \
             opened a socket"
        );
        let mut sockets = found.processes.iter().flat_map(|process| &process.sockets);
        if !descriptors.is_empty() && !sockets.any(|socket| request.wants(socket.fd)) {
            say("no socket has such a descriptor yet; `accel stats` lists them");
        }
        let mut files = files.into_inner();
        files.sort_by_key(|&(pid, ..)| pid);
        (files.into_iter())
            .map(|(_, name, file)| Source::attach(name, file, &request))
            .collect()
    }
}

struct Capture {
    /// Each is the interface of that number.
    sources: Vec<Source>,
    streams: Streams,
    pcapng: Pcapng,
    output: File,
    /// How many more packets.
    wanted: u64,
}

impl Capture {
    fn run(&mut self, is_told_to_end: &AtomicBool) -> Result<()> {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let is_told_to_end = is_told_to_end.load(Relaxed);
            let had_any = self.take_packets()?;
            let is_last =
                is_told_to_end || self.wanted == 0 || self.sources.iter().all(Source::has_ended);
            if is_last {
                self.settle_drops()?;
            }
            match self.output.write_all(&self.pcapng.take()) {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
                written => written.context("cannot write the capture")?,
            }
            pause = match had_any {
                true => SHORTEST_PAUSE,
                false => LONGEST_PAUSE.min(2 * pause),
            };
            if is_last || output::closes_within(&self.output, pause) {
                return Ok(());
            }
        }
    }

    /// Returns whether there were any.
    fn take_packets(&mut self) -> Result<bool> {
        let mut records = Vec::new();
        for (number, source) in self.sources.iter_mut().enumerate() {
            records.extend((source.drain().into_iter()).map(|record| (number, record)));
        }
        records.sort_by_key(|(_, (record, _))| record.time);
        let had_any = !records.is_empty();
        for (number, (record, bytes)) in records {
            let source = &mut self.sources[number];
            let Some(frames) = frames::frames_of(&mut self.streams, number, &record, bytes) else {
                source.fail("its buffer is damaged");
                continue;
            };
            for frame in frames.into_iter().take(self.wanted as usize) {
                (self.pcapng).add_packet(number, record.time, record.dropped, frame)?;
                self.wanted -= 1;
            }
        }
        Ok(had_any)
    }

    fn settle_drops(&mut self) -> Result<()> {
        for (number, source) in self.sources.iter().enumerate() {
            // Drops after the last packet that was wanted are no loss.
            let dropped = if self.wanted == 0 { 0 } else { source.dropped };
            self.pcapng.add_statistics(number, dropped)?;
        }
        Ok(())
    }

    fn report(&self) {
        let totals = || self.sources.iter().zip(&self.pcapng.totals);
        for (source, totals) in totals() {
            let (name, packets, dropped) = (&source.name, totals.packets, totals.dropped);
            say(&format!("{name}: {packets} captured, {dropped} dropped"));
        }
        if totals().any(|(_, totals)| totals.dropped > 0) {
            say("a larger --buffer, a shorter --snap-length or --fd would drop fewer packets");
        }
    }
}
