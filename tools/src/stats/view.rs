//! The output for people.

use std::net::SocketAddr;

use sockaccel_core::stats::{Counter, Path, ProcessCounter, RingCounter, SocketCounter};
use textwrap::Options;

use super::snapshot::{Counters, Process, Ring, Socket};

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

pub fn render(processes: &[Process], width: usize) -> String {
    let mut page = Page {
        text: String::new(),
        width,
    };
    if processes.is_empty() {
        page.paragraph("", NO_PROCESSES);
    }
    for process in processes {
        if !page.text.is_empty() {
            page.line("");
        }
        page.process(process);
    }
    page.text
}

struct Page {
    text: String,
    width: usize,
}

impl Page {
    fn line(&mut self, line: &str) {
        self.text += line.trim_end();
        self.text.push('\n');
    }

    fn paragraph(&mut self, indent: &str, text: &str) {
        let options = Options::new(self.width).break_words(false);
        let options = options.initial_indent(indent).subsequent_indent(indent);
        self.line(&textwrap::fill(text, options));
    }

    fn process(&mut self, process: &Process) {
        self.paragraph("", &title(process));
        if !process.sockets.is_empty() || process.closed.sockets > 0 {
            self.sockets(process);
        }
        for ring in &process.rings {
            self.paragraph("  ", &describe_ring(ring));
        }
        if let Some(drops) = drops(&process.closed_rings.counters) {
            self.paragraph("  ", &format!("closed rings: {drops}"));
        }
        let [spin_hits, sleeps] = [ProcessCounter::SpinHits, ProcessCounter::Sleeps]
            .map(|counter| process.counters.get(counter));
        if spin_hits > 0 || sleeps > 0 {
            let waits = format!("waits: {spin_hits} ended while spinning, {sleeps} slept");
            self.paragraph("  ", &waits);
        }
        if process.unlisted > 0 {
            let count = process.unlisted;
            let note = format!("{count} more sockets or rings did not fit in the stats file");
            self.paragraph("  ", &note);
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
            if let Some(reason) = socket.reason {
                self.paragraph(UNDER_ROW, &format!("why: {reason}"));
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
    let on_ring = |socket: &&Socket| socket.path != Path::Kernel.name();
    format!(
        "{} (pid {}): {}, {} on a ring",
        process.command.escape_debug(),
        process.pid,
        counted(process.sockets.len() as u64, "open socket"),
        process.sockets.iter().filter(on_ring).count(),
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

fn flow(socket: &Socket) -> String {
    let address = |address: SocketAddr| format!(" {address}");
    let local = socket.local.map(address).unwrap_or_default();
    match socket.peer {
        Some(peer) => format!("{}{local} to {peer}", socket.protocol),
        None => format!("{}{local}", socket.protocol),
    }
}

fn describe_ring(ring: &Ring) -> String {
    let mut text = format!("{} ring", ring.path);
    if let Some(pid) = ring.partner_pid {
        text += &format!(" with pid {pid}");
    }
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
    for &counter in RingCounter::ALL {
        if let Some(cause) = counter.name().strip_prefix("completion_errors.")
            && ring.counters.get(counter) > 0
        {
            text += &format!(", failed ({})", cause.replace('_', " "));
        }
    }
    match drops(&ring.counters) {
        Some(drops) => format!("{text}, {drops}"),
        None => text,
    }
}

fn drops<C: Counter>(counters: &Counters<C>) -> Option<String> {
    let describe = |&counter: &C| {
        let cause = counter.name().strip_prefix("drops.")?.replace('_', " ");
        let count = counters.get(counter);
        (count > 0).then(|| format!("{count} dropped ({cause})"))
    };
    let causes: Vec<_> = C::ALL.iter().filter_map(describe).collect();
    (!causes.is_empty()).then(|| causes.join(", "))
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).display().si().to_string()
}
