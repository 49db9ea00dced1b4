//! Text for people: a page of a given width, and the words for things.

use std::net::SocketAddr;

use sockaccel_core::stats::{Counter, RingCounter};
use textwrap::{Options, WordSplitter};

use super::snapshot::{Counters, Process, Ring, Socket};

pub struct Page {
    pub text: String,
    pub width: usize,
}

impl Page {
    pub fn new(width: usize) -> Self {
        Self {
            text: String::new(),
            width,
        }
    }

    pub fn line(&mut self, line: &str) {
        self.text += line.trim_end();
        self.text.push('\n');
    }

    /// An empty line, except at the top.
    pub fn gap(&mut self) {
        if !self.text.is_empty() {
            self.line("");
        }
    }

    pub fn paragraph(&mut self, indent: &str, text: &str) {
        self.hanging(indent, indent, text);
    }

    /// A paragraph whose first line starts with `label`, and the others with `indent`.
    pub fn hanging(&mut self, label: &str, indent: &str, text: &str) {
        let options = Options::new(self.width).break_words(false);
        let options = options.word_splitter(WordSplitter::NoHyphenation);
        let options = options.initial_indent(label).subsequent_indent(indent);
        self.line(&textwrap::fill(text, options));
    }

    /// `alignments` has a `<` or a `>` for each column.
    pub fn table(&mut self, indent: &str, alignments: &str, rows: &[Vec<String>]) {
        let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let widths: Vec<_> = (0..alignments.len()).filter_map(widest).collect();
        for row in rows {
            let cells = row.iter().zip(&widths).zip(alignments.chars());
            let cells = cells.map(|((cell, &width), alignment)| match alignment {
                '<' => format!("{cell:<width$}"),
                _ => format!("{cell:>width$}"),
            });
            self.line(&format!("{indent}{}", cells.collect::<Vec<_>>().join("  ")));
        }
    }
}

pub fn name_of(process: &Process) -> String {
    format!("{} (pid {})", process.command.escape_debug(), process.pid)
}

pub fn ring_name(ring: &Ring) -> String {
    let partner = ring.partner_pid.map(|pid| format!(" with pid {pid}"));
    let interface = (ring.interface.as_ref()).map(|name| format!(" on {}", name.escape_debug()));
    format!(
        "{} ring{}",
        ring.path,
        partner.or(interface).unwrap_or_default()
    )
}

pub fn flow(socket: &Socket) -> String {
    flow_of(socket.protocol, socket.local, socket.peer)
}

pub fn flow_of(protocol: &str, local: Option<SocketAddr>, peer: Option<SocketAddr>) -> String {
    let local = local.map(|local| format!(" {local}")).unwrap_or_default();
    match peer {
        Some(peer) => format!("{protocol}{local} to {peer}"),
        None => format!("{protocol}{local}"),
    }
}

pub fn drops<C: Counter>(counters: &Counters<C>) -> Option<String> {
    let causes: Vec<_> = (counters.drops().filter(|&(_, count)| count > 0))
        .map(|(cause, count)| format!("{count} dropped ({})", cause.replace('_', " ")))
        .collect();
    (!causes.is_empty()).then(|| causes.join(", "))
}

/// The drops, and each completion error in words.
pub fn ring_troubles(counters: &Counters<RingCounter>) -> Option<String> {
    let errors = RingCounter::ALL.iter().filter_map(|&counter| {
        let count = Some(counters.get(counter)).filter(|&count| count > 0)?;
        let words = counter.error()?;
        Some(format!("{} ({words})", counted(count, "completion error")))
    });
    let troubles: Vec<_> = drops(counters).into_iter().chain(errors).collect();
    (!troubles.is_empty()).then(|| troubles.join(", "))
}

pub fn counted(count: u64, noun: &str) -> String {
    let ending = match count {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{count} {noun}{ending}")
}

pub fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).display().si().to_string()
}

/// The share of `part` in `part + rest`. It is 0% or 100% only if that is exact.
pub fn share(part: u64, rest: u64) -> String {
    match (part, rest) {
        (0, 0) => "-".into(),
        (0, _) => "0%".into(),
        (_, 0) => "100%".into(),
        _ => {
            let percent = 100.0 * part as f64 / (part as f64 + rest as f64);
            format!("{:.1}%", percent.clamp(0.1, 99.9))
        }
    }
}
