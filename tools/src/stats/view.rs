//! The output for people.

use sockaccel_core::stats::{ProcessCounter, RingCounter, SocketCounter};

use crate::page::{Page, bytes, counted};
use crate::reading::snapshot::{Counters, Process, Ring};
use crate::reading::words::{drops, flow, name_of, ring_name, ring_troubles, why};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum View {
    /// Each socket's path, bytes and reason, then rings and waits
    #[default]
    Summary,
    /// Each socket's calls, bytes, EAGAINs, errors and queues, ring and kernel apart
    Calls,
    /// Every counter, with steering rules and groups
    Full,
    /// Each ring's steering rules and their sinks
    Rules,
    /// Multicast groups and their members
    Groups,
    /// Spin hits against sleeps, for each wait set
    Waits,
    /// One line for each socket, as netstat has
    Netstat,
}

const NO_PROCESSES: &str = "No accelerated process found. Start one with `accel run PROGRAM`: \
    it is listed once it has a socket. If it runs with ACCEL_STATS_DIR, set that here too; \
    if it runs as another user, ask as root.";

/// Spans the four columns of [`TRAFFIC`].
const GROUPS: &str = "------ RING ------   ----- KERNEL -----";
const TRAFFIC: [SocketCounter; 4] = [
    SocketCounter::RingBytesSent,
    SocketCounter::RingBytesReceived,
    SocketCounter::KernelBytesSent,
    SocketCounter::KernelBytesReceived,
];

/// Puts the lines under a row in line with its second column.
const UNDER_ROW: &str = "        ";

pub fn render(processes: &[Process], view: View, width: usize) -> String {
    let mut page = Page::new(width);
    if processes.is_empty() {
        page.paragraph("", NO_PROCESSES);
    } else if view == View::Netstat {
        page.netstat(processes);
        return page.text;
    }
    for process in processes {
        page.gap();
        page.paragraph("", &title(process));
        match view {
            View::Summary | View::Netstat => page.summary(process),
            View::Calls => page.calls(process),
            View::Full => page.full(process),
            View::Rules => page.rules(process),
            View::Groups => page.groups(process),
            View::Waits => page.waits(process),
        }
        if let count @ 1.. = process.unlisted {
            let note =
                format!("{count} more sockets or other records did not fit in the stats file");
            page.paragraph("  ", &note);
        }
    }
    page.text
}

impl Page {
    fn summary(&mut self, process: &Process) {
        if !process.sockets.is_empty() || process.closed.sockets > 0 {
            self.sockets(process);
        }
        for ring in &process.rings {
            self.paragraph("  ", &describe_ring(ring));
        }
        if let Some(troubles) = ring_troubles(&process.closed_rings.counters) {
            self.paragraph("  ", &format!("closed rings: {troubles}"));
        }
        let [spin_hits, sleeps] = [ProcessCounter::SpinHits, ProcessCounter::Sleeps]
            .map(|counter| process.counters.get(counter));
        if spin_hits > 0 || sleeps > 0 {
            let waits = format!("waits: {spin_hits} ended while spinning, {sleeps} slept");
            self.paragraph("  ", &waits);
        }
    }

    /// Flows get a column if the terminal has room for it, and otherwise a line each.
    fn sockets(&mut self, process: &Process) {
        let heading = row("FD", "PATH", ["SENT", "RECEIVED", "SENT", "RECEIVED"]);
        let flows: Vec<_> = process.sockets.iter().map(flow).collect();
        let fits = |flow: &String| format!("{heading}  {flow}").len() <= self.width;
        let beside = flows.iter().all(fits);

        self.line(&format!("{:16}{GROUPS}", ""));
        self.line(&format!("{heading}  {}", if beside { "FLOW" } else { "" }));
        for (socket, flow) in process.sockets.iter().zip(flows) {
            let row = traffic_row(&socket.fd.to_string(), socket.path, &socket.counters);
            if beside {
                self.line(&format!("{row}  {flow}"));
            } else {
                self.line(&row);
                self.paragraph(UNDER_ROW, &flow);
            }
            if let Some(drops) = drops(&socket.counters) {
                self.paragraph(UNDER_ROW, &drops);
            }
            if let Some(why) = why(socket) {
                self.paragraph(UNDER_ROW, &why);
            }
        }
        if process.closed.sockets > 0 {
            let row = traffic_row("closed", "", &process.closed.counters);
            let sockets = counted(process.closed.sockets, "socket");
            self.line(&format!("{row}  {sockets}"));
            if let Some(drops) = drops(&process.closed.counters) {
                self.paragraph(UNDER_ROW, &drops);
            }
        }
    }
}

fn title(process: &Process) -> String {
    let on_ring = process.sockets.iter().filter(|socket| socket.is_on_ring());
    format!(
        "{}: {}, {} on a ring{}",
        name_of(process),
        counted(process.sockets.len() as u64, "open socket"),
        on_ring.count(),
        if process.zeroed { " (zeroed)" } else { "" },
    )
}

fn row(fd: &str, path: &str, traffic: [&str; 4]) -> String {
    let [ring_sent, ring_received, sent, received] = traffic;
    format!("{fd:>6}  {path:<7} {ring_sent:>8} {ring_received:>9}   {sent:>8} {received:>9}")
}

fn traffic_row(fd: &str, path: &str, counters: &Counters<SocketCounter>) -> String {
    let traffic = TRAFFIC.map(|counter| bytes(counters.get(counter)));
    row(fd, path, traffic.each_ref().map(String::as_str))
}

fn describe_ring(ring: &Ring) -> String {
    let mut text = ring_name(ring);
    let completions = counted(ring.counters.get(RingCounter::Completions), "completion");
    let doorbells = counted(ring.counters.get(RingCounter::DoorbellsRung), "doorbell");
    text += &format!(": {completions}, {doorbells} rung");
    for (counter, noun) in [
        (RingCounter::FramesSent, "sent frame"),
        (RingCounter::SendFailures, "send failure"),
        (RingCounter::WorkRequests, "work request"),
        (RingCounter::OpEager, "eager receive"),
        (RingCounter::OpPlaced, "expected receive"),
        (RingCounter::CopiedBytes, "copied byte"),
    ] {
        if let count @ 1.. = ring.counters.get(counter) {
            text += &format!(", {}", counted(count, noun));
        }
    }
    match ring_troubles(&ring.counters) {
        Some(troubles) => format!("{text}, {troubles}"),
        None => text,
    }
}
