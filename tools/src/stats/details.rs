//! The views other than the summary.

use std::net::SocketAddr;

use sockaccel_core::stats::SocketCounter::{self, *};
use sockaccel_core::stats::{Counter, ProcessCounter, WaitCounter};

use crate::page::{Page, bytes, counted, share};
use crate::reading::snapshot::{Counters, Process, Socket};
use crate::reading::words::{drops, flow, flow_of, ring_name, why};

const INDENT: &str = "    ";

macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}

impl Page {
    fn socket_heading(&mut self, socket: &Socket) {
        let heading = format!("fd {}: {}, {}", socket.fd, flow(socket), socket.path);
        self.hanging("  ", INDENT, &heading);
        if let Some(why) = why(socket) {
            self.paragraph(INDENT, &why);
        } else {
            let (receive, send) = (bytes(socket.receive_queue), bytes(socket.send_queue));
            let queued = format!("queued: {receive} to receive, {send} to send");
            self.paragraph(INDENT, &queued);
        }
    }

    pub(super) fn calls(&mut self, process: &Process) {
        for socket in &process.sockets {
            self.socket_heading(socket);
            self.call_table(&socket.counters);
        }
        if process.closed.sockets > 0 {
            self.paragraph("  ", &counted(process.closed.sockets, "closed socket"));
            self.call_table(&process.closed.counters);
        }
    }

    fn call_table(&mut self, counters: &Counters<SocketCounter>) {
        let get = |counter| counters.get(counter);
        let mut rows = vec![row!["", "CALLS", "BYTES", "EAGAIN", "ERRORS"]];
        let mut add = |name: &str, moved: [SocketCounter; 2], [blocked, errors]: [u64; 2]| {
            rows.push(row![name, get(moved[0]), get(moved[1]), blocked, errors]);
        };
        // Failures are counted on the ring and in all, so the kernel's are the rest.
        let rest =
            |all: [_; 2], ring: [u64; 2]| [0, 1].map(|i| get(all[i]).saturating_sub(ring[i]));
        let sends = [RingSendWouldBlock, RingSendErrors].map(get);
        let receives = [RingReceiveWouldBlock, RingReceiveErrors].map(get);
        add("ring send", [RingSends, RingBytesSent], sends);
        add("ring receive", [RingReceives, RingBytesReceived], receives);
        let sends = rest([SendWouldBlock, SendErrors], sends);
        let receives = rest([ReceiveWouldBlock, ReceiveErrors], receives);
        add("kernel send", [KernelSends, KernelBytesSent], sends);
        add(
            "kernel receive",
            [KernelReceives, KernelBytesReceived],
            receives,
        );
        self.table(INDENT, "<>>>>", &rows);
        let dropped = drops(counters).unwrap_or("0 dropped".into());
        let resent = counted(get(Retransmissions), "retransmission");
        self.paragraph(INDENT, &format!("{dropped}, {resent}"));
    }

    pub(super) fn full(&mut self, process: &Process) {
        for socket in &process.sockets {
            self.socket_heading(socket);
            self.counters(&socket.counters);
        }
        self.paragraph("  ", &counted(process.closed.sockets, "closed socket"));
        self.counters(&process.closed.counters);
        for ring in &process.rings {
            self.paragraph("  ", &ring_name(ring));
            self.counters(&ring.counters);
        }
        self.paragraph("  ", &counted(process.closed_rings.rings, "closed ring"));
        self.counters(&process.closed_rings.counters);
        self.paragraph("  ", "process");
        self.counters(&process.counters);
        self.rules(process);
        self.groups(process);
        self.waits(process);
    }

    fn counters<C: Counter>(&mut self, counters: &Counters<C>) {
        let pairs = (counters.named()).map(|(name, value)| format!("{name}={value}"));
        self.paragraph(INDENT, &pairs.collect::<Vec<_>>().join(" "));
    }

    pub(super) fn rules(&mut self, process: &Process) {
        if process.rings.is_empty() {
            self.paragraph("  ", "no ring");
        }
        for ring in &process.rings {
            let rules = counted(ring.steering_rules.len() as u64, "steering rule");
            self.paragraph("  ", &format!("{}: {rules}", ring_name(ring)));
            for rule in &ring.steering_rules {
                let matched = flow_of(rule.protocol, rule.local, rule.peer);
                self.paragraph(INDENT, &format!("tag {}: {matched}", rule.tag));
                for sink in &rule.sinks {
                    let text = (sink.fd).map_or("a closed socket".into(), |fd| format!("fd {fd}"));
                    self.paragraph("      ", &format!("sink: {text}"));
                }
            }
        }
    }

    pub(super) fn groups(&mut self, process: &Process) {
        if process.groups.is_empty() {
            self.paragraph("  ", "no multicast group");
        }
        for group in &process.groups {
            let members = group.members.iter().map(|member| match member.source {
                Some(source) => format!("fd {} (from {source})", member.fd),
                None => format!("fd {}", member.fd),
            });
            let members = members.collect::<Vec<_>>().join(", ");
            self.hanging("  ", INDENT, &format!("group {}: {members}", group.group));
        }
    }

    pub(super) fn waits(&mut self, process: &Process) {
        use ProcessCounter::{PollSleeps, PollSpinHits, Sleeps, SpinHits};
        let mut rows = vec![row!["WAIT SET", "SPIN HITS", "SLEEPS", "HIT RATE"]];
        let mut add = |name: &str, [hits, sleeps]: [u64; 2]| {
            rows.push(row![name, hits, sleeps, share(hits, sleeps)]);
        };
        for set in &process.wait_sets {
            let members = counted(set.members, "borrowed socket");
            let counts =
                [WaitCounter::SpinHits, WaitCounter::Sleeps].map(|it| set.counters.get(it));
            add(&format!("epoll fd {} ({members})", set.fd), counts);
        }
        let get = |counter| process.counters.get(counter);
        add("poll and select", [PollSpinHits, PollSleeps].map(get));
        add("all, with blocking calls", [SpinHits, Sleeps].map(get));
        self.table("  ", "<>>>", &rows);
    }

    pub(super) fn netstat(&mut self, processes: &[Process]) {
        let end = |end: Option<SocketAddr>| end.map_or("*:*".into(), |end| end.to_string());
        let headings = "Proto,Path,Recv-Q,Send-Q,Local Address,Foreign Address,FD,PID/Program";
        let mut rows = vec![headings.split(',').map(String::from).collect()];
        for process in processes {
            let program = format!("{}/{}", process.pid, process.command.escape_debug());
            for socket in &process.sockets {
                // Only the kernel knows its own queues.
                let queue = |bytes: u64| match socket.is_on_ring() {
                    true => bytes.to_string(),
                    false => "-".into(),
                };
                let (receive, send) = (queue(socket.receive_queue), queue(socket.send_queue));
                let (local, peer) = (end(socket.local), end(socket.peer));
                let (protocol, path, fd) = (socket.protocol, socket.path, socket.fd);
                let row = row![protocol, path, receive, send, local, peer, fd, program];
                rows.push(row);
            }
        }
        self.table("", "<<>><<><", &rows);
    }
}
