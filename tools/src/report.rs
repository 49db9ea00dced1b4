//! What was accelerated, what was not and why, and what would change that.

pub mod reporter;

use std::cmp::Reverse;

use sockaccel_core::stats::{ProcessCounter, Reason, SocketCounter};

use crate::page::{Page, bytes, counted, share};
use crate::reading::records::UNKNOWN_REASON;
use crate::reading::snapshot::{Counters, Outcome, Process, Socket, Totals};
use crate::reading::words::{drops, flow, ring_troubles, with_cause};

const NO_SOCKETS: &str = "No TCP or UDP socket was seen. If the program made any, it may be \
    static, written in Go or setuid: `accel doctor PROGRAM` tells. A strict seccomp filter \
    also hides them.";
const MOST_NAMES: usize = 4;
const INDENT: &str = "    ";

/// The sockets that had one outcome.
struct Group {
    outcome: Outcome,
    sockets: u64,
    counters: Counters<SocketCounter>,
    example: String,
}

/// Sums processes up one by one, so that a program may have any number of them.
#[derive(Default)]
pub struct Report {
    processes: u64,
    /// One more than is shown, if there are more.
    names: Vec<String>,
    groups: Vec<Group>,
    sockets: u64,
    totals: Totals,
    pub notes: Vec<String>,
}

pub fn render(processes: &[Process], width: usize) -> String {
    let mut report = Report::default();
    processes.iter().for_each(|process| report.add(process));
    report.render(width)
}

impl Report {
    pub fn add(&mut self, process: &Process) {
        self.processes += 1;
        let name = process.command.escape_debug().to_string();
        if self.names.len() <= MOST_NAMES && !self.names.contains(&name) {
            self.names.push(name);
        }
        (process.sockets.iter()).for_each(|socket| self.add_sockets(1, socket));
        (process.tallies.iter()).for_each(|(count, sum)| self.add_sockets(*count, sum));
        let sockets = (process.closed.sockets).saturating_add(process.sockets.len() as u64);
        self.sockets = self.sockets.saturating_add(sockets);
        self.totals.add(process);
    }

    fn add_sockets(&mut self, count: u64, socket: &Socket) {
        let (outcome, counters) = (socket.outcome.clone(), &socket.counters);
        match (self.groups.iter_mut()).find(|group| group.outcome == outcome) {
            Some(group) => {
                group.sockets = group.sockets.saturating_add(count);
                group.counters.add(counters);
            }
            None => self.groups.push(Group {
                outcome,
                sockets: count,
                counters: counters.clone(),
                example: flow(socket),
            }),
        }
    }

    pub fn render(mut self, width: usize) -> String {
        let mut page = Page::new(width);
        page.paragraph("", &self.title());
        if self.sockets == 0 {
            page.paragraph("", NO_SOCKETS);
        } else {
            let totals = &self.totals.sockets;
            let (ring, kernel) = (totals.ring_bytes(), totals.kernel_bytes());
            if ring > 0 || kernel > 0 {
                let (share, ring, kernel) = (share(ring, kernel), bytes(ring), bytes(kernel));
                let text =
                    format!("{ring} went over rings ({share}), and {kernel} through the kernel.");
                page.paragraph("", &text);
            }
            self.note_the_rest();
        }
        // What costs most comes first.
        (self.groups).sort_by_key(|group| Reverse((group.counters.kernel_bytes(), group.sockets)));
        for heading in [ACCELERATED, PARTLY, GIVEN_BACK, NOT_ACCELERATED] {
            let is_under = |group: &&Group| group.heading() == heading;
            let mut groups = self.groups.iter().filter(is_under).peekable();
            if groups.peek().is_some() {
                page.gap();
                page.line(heading);
            }
            groups.for_each(|group| group.describe(&mut page));
        }
        if !self.notes.is_empty() {
            page.gap();
        }
        self.notes.iter().for_each(|note| page.paragraph("", note));
        page.text
    }

    fn title(&self) -> String {
        if self.processes == 0 {
            return "sockaccel report".into();
        }
        let mut names = self.names.clone();
        if let Some(extra) = names.get_mut(MOST_NAMES) {
            *extra = "others".into();
        }
        let sockets = counted(self.sockets, "socket");
        let (names, processes) = (names.join(", "), counted(self.processes, "process"));
        format!("sockaccel report for {names}: {sockets} in {processes}")
    }

    fn note_the_rest(&mut self) {
        let [hits, sleeps] = [ProcessCounter::SpinHits, ProcessCounter::Sleeps]
            .map(|counter| self.totals.waits.get(counter));
        if hits > 0 || sleeps > 0 {
            self.notes.push(format!(
                "Waits: {hits} ended while spinning, {sleeps} slept."
            ));
        }
        (self.notes).extend(drops(&self.totals.sockets).map(|drops| format!("Sockets: {drops}.")));
        let troubles = ring_troubles(&self.totals.rings);
        (self.notes).extend(troubles.map(|troubles| format!("Rings: {troubles}.")));
        let grouped = self.groups.iter().map(|group| group.sockets);
        if let unknown @ 1.. = grouped.fold(self.sockets, u64::saturating_sub) {
            let sockets = counted(unknown, "socket");
            (self.notes).push(format!(
                "The stats file had no room for the outcome of {sockets}."
            ));
        }
    }
}

const ACCELERATED: &str = "Accelerated";
const PARTLY: &str = "Mostly on the kernel";
const GIVEN_BACK: &str = "Accelerated, then given back";
const NOT_ACCELERATED: &str = "Not accelerated";

impl Group {
    fn heading(&self) -> &'static str {
        match (self.outcome.ring, self.outcome.reason) {
            (Some(_), None) => ACCELERATED,
            (Some(_), Some(Reason::PartlyBorrowed)) => PARTLY,
            (Some(_), Some(_)) => GIVEN_BACK,
            (None, _) => NOT_ACCELERATED,
        }
    }

    fn describe(&self, page: &mut Page) {
        let sockets = counted(self.sockets, "socket");
        let on_ring = bytes(self.counters.ring_bytes());
        let on_kernel = bytes(self.counters.kernel_bytes());
        let traffic = match self.outcome.ring {
            Some(ring) => format!("{on_ring} on the {ring} ring, "),
            None => String::new(),
        };
        let text = format!("{sockets}: {traffic}{on_kernel} through the kernel");
        page.hanging("  ", INDENT, &text);
        let such_as = if self.sockets > 1 { "such as " } else { "" };
        page.paragraph(INDENT, &format!("{such_as}{}", self.example));
        let mut item =
            |label, text: &str| page.hanging(&format!("{INDENT}{label}: "), "         ", text);
        match self.outcome.reason {
            Some(reason) => {
                let text = with_cause(reason.text(), self.outcome.cause.as_deref());
                item("why", &format!("{text} [{}]", reason.name()));
                reason.advice().inspect(|advice| item("fix", advice));
            }
            None if self.outcome.ring.is_none() => item("why", UNKNOWN_REASON),
            None => {}
        }
    }
}
