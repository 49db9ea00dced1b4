//! The views other than the summary.

use std::net::SocketAddr;

use sockaccel_core::stats::SocketCounter::{self, *};
use sockaccel_core::stats::{Counter, ProcessCounter, WaitCounter};

use crate::page::{Page, bytes, counted, share};
use crate::reading::snapshot::{Counters, Process, Socket};
use crate::reading::words::{drops, flow, flow_of, ring_name};

const INDENT: &str = "    ";

macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}

impl Page {
    fn socket_heading(&mut self, socket: &Socket) {
        let heading = format!("fd {}: {}, {}", socket.fd, flow(socket), socket.path);
        self.hanging("  ", INDENT, &heading);
        if let Some(reason) = socket.reason {
            self.paragraph(INDENT, &format!("why: {reason}"));
        } else {
            let (receive, send) = (bytes(socket.receive_queue), bytes(socket.send_queue));
            self.paragraph(
                INDENT,
                &format!("queued: {receive} to receive, {send} to send"),
            );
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
        let rest = |all, on_ring| get(all).saturating_sub(get(on_ring));
        let rows = [
            row!["", "CALLS", "BYTES", "EAGAIN", "ERRORS"],
            row![
                "ring send",
                get(RingSends),
                get(RingBytesSent),
                get(RingSendWouldBlock),
                get(RingSendErrors)
            ],
            row![
                "ring receive",
                get(RingReceives),
                get(RingBytesReceived),
                get(RingReceiveWouldBlock),
                get(RingReceiveErrors)
            ],
            row![
                "kernel send",
                get(KernelSends),
                get(KernelBytesSent),
                rest(SendWouldBlock, RingSendWouldBlock),
                rest(SendErrors, RingSendErrors)
            ],
            row![
                "kernel receive",
                get(KernelReceives),
                get(KernelBytesReceived),
                rest(ReceiveWouldBlock, RingReceiveWouldBlock),
                rest(ReceiveErrors, RingReceiveErrors)
            ],
        ];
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
        let pairs = counters
            .named()
            .map(|(name, value)| format!("{name}={value}"));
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
                    let text = sink
                        .fd
                        .map_or("a closed socket".into(), |fd| format!("fd {fd}"));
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
        let line =
            |name: String, [hits, sleeps]: [u64; 2]| row![name, hits, sleeps, share(hits, sleeps)];
        let of_process = |pair: [ProcessCounter; 2]| pair.map(|one| process.counters.get(one));
        let mut rows = vec![row!["WAIT SET", "SPIN HITS", "SLEEPS", "HIT RATE"]];
        for set in &process.wait_sets {
            let name = format!(
                "epoll fd {} ({})",
                set.fd,
                counted(set.members, "borrowed socket")
            );
            let counters = [WaitCounter::SpinHits, WaitCounter::Sleeps];
            rows.push(line(name, counters.map(|one| set.counters.get(one))));
        }
        rows.push(line(
            "poll and select".into(),
            of_process([PollSpinHits, PollSleeps]),
        ));
        rows.push(line(
            "all, with blocking calls".into(),
            of_process([SpinHits, Sleeps]),
        ));
        self.table("  ", "<>>>", &rows);
    }

    pub(super) fn netstat(&mut self, processes: &[Process]) {
        let end = |end: Option<SocketAddr>| end.map_or("*:*".into(), |end| end.to_string());
        let mut rows = vec![row![
            "Proto",
            "Path",
            "Recv-Q",
            "Send-Q",
            "Local Address",
            "Foreign Address",
            "FD",
            "PID/Program"
        ]];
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
                rows.push(row![
                    socket.protocol,
                    socket.path,
                    receive,
                    send,
                    local,
                    peer,
                    socket.fd,
                    program
                ]);
            }
        }
        self.table("", "<<>><<><", &rows);
    }
}
