//! The output for Prometheus.

use std::collections::BTreeMap;
use std::fmt::Display;

use sockaccel_core::stats::format::header;
use sockaccel_core::stats::{Counter, ProcessCounter, Reason, RingCounter, SocketCounter};

use crate::reading::programs::Program;
use crate::reading::snapshot::{Counters, Process};

const NO_REASON: &str = "none";

/// The samples of a metric have to stand together, so they are gathered by its name and type.
#[derive(Default)]
struct Metrics(BTreeMap<(String, &'static str), String>);

pub fn render(programs: &[Program], is_detailed: bool) -> String {
    let mut metrics = Metrics::default();
    for program in programs {
        let labels = |pid| {
            let id = label("program", format!("{:x}", program.id.nonce));
            [
                label("pid", pid),
                label("command", &program.command),
                label("hostname", &program.hostname),
                id,
            ]
            .join(",")
        };
        metrics.program(program, &labels(program.id.pid));
        for process in program.processes.iter().filter(|_| is_detailed) {
            let id = label("process", format!("{:x}", process.nonce));
            metrics.details(process, &format!("{},{id}", labels(process.pid)));
        }
    }
    let family = |((name, kind), samples)| format!("# TYPE {name} {kind}\n{samples}");
    metrics.0.into_iter().map(family).collect()
}

/// The format can escape only backslashes, quotes and newlines, so other control characters are
/// spelled out first.
fn label(name: &str, value: impl Display) -> String {
    let mut text = format!("{name}=\"");
    for character in value.to_string().chars() {
        match character {
            '\\' | '"' | '\n' => text.extend(character.escape_debug()),
            _ if character != '\'' && character.escape_debug().len() > 1 => {
                text += &format!("\\{}", character.escape_debug());
            }
            _ => text.push(character),
        }
    }
    text + "\""
}

/// To Prometheus an empty label is no label.
fn optional(name: &str, value: Option<impl Display>) -> String {
    label(name, value.map_or(String::new(), |it| it.to_string()))
}

fn total(values: impl Iterator<Item = u64>) -> u64 {
    values.fold(0, u64::saturating_add)
}

impl Metrics {
    fn sample(&mut self, name: &str, kind: &'static str, labels: &str, value: u64) {
        let name = format!("sockaccel_{name}");
        let sample = format!("{name}{{{labels}}} {value}\n");
        *self.0.entry((name, kind)).or_default() += &sample;
    }

    fn gauge(&mut self, name: &str, labels: &str, value: u64) {
        self.sample(name, "gauge", labels, value);
    }

    fn counters<C: Counter>(&mut self, prefix: &str, labels: &str, counters: &Counters<C>) {
        self.named(prefix, labels, counters.named());
    }

    fn named(
        &mut self,
        prefix: &str,
        labels: &str,
        counters: impl Iterator<Item = (&'static str, u64)>,
    ) {
        for (name, value) in counters {
            let name = format!("{prefix}_{}_total", name.replace('.', "_"));
            self.sample(&name, "counter", labels, value);
        }
    }

    fn program(&mut self, program: &Program, own: &str) {
        let (sums, processes) = (&program.sums, &program.processes);
        self.counters(
            "process",
            own,
            &Counters::<ProcessCounter>::new(sums.get(header::PROCESS_COUNTERS)),
        );
        self.counters(
            "process_sockets",
            own,
            &Counters::<SocketCounter>::new(sums.get(header::CLOSED_SOCKET_COUNTERS)),
        );
        let rings = Counters::<RingCounter>::new(sums.get(header::CLOSED_RING_COUNTERS));
        let has_rdma = rings.get(RingCounter::WorkRequests) > 0;
        let is_rdmas =
            |name: &str| name.starts_with("opcodes.") || name.starts_with("completion_errors.");
        let shown = |&(name, value): &(&str, u64)| has_rdma || value > 0 || !is_rdmas(name);
        self.named("process_rings", own, rings.named().filter(shown));

        let closed = sums.get(header::CLOSED_BY_REASON);
        self.sample(
            "process_closed_sockets_total",
            "counter",
            own,
            total(closed.iter().copied()),
        );
        self.by_reason("reason_closed_sockets_total", own, closed);
        self.by_reason(
            "reason_kernel_bytes_total",
            own,
            sums.get(header::KERNEL_BYTES_BY_REASON),
        );

        let mut open = BTreeMap::<_, u64>::new();
        for socket in processes.iter().flat_map(|process| &process.sockets) {
            *open
                .entry((socket.path, socket.reason_code.unwrap_or(NO_REASON)))
                .or_default() += 1;
        }
        self.gauge("process_open_sockets", own, open.values().sum());
        for ((path, reason), count) in open {
            let labels = format!("{own},{},{}", label("path", path), label("reason", reason));
            self.gauge("reason_open_sockets", &labels, count);
        }
        self.gauge(
            "process_unlisted",
            own,
            total(processes.iter().map(|it| it.unlisted)),
        );
        self.gauge("process_count", own, processes.len() as u64);
    }

    fn by_reason(&mut self, name: &str, own: &str, sums: &[u64]) {
        for (code, &sum) in (0..).zip(sums).filter(|&(_, &sum)| sum > 0) {
            let reason = match Reason::from_code(code) {
                Some(reason) => label("reason", reason.name()),
                None if code == 0 => label("reason", NO_REASON),
                // A newer library's. Each needs a series of its own.
                None => label("reason", code),
            };
            self.sample(name, "counter", &format!("{own},{reason}"), sum);
        }
    }

    fn details(&mut self, process: &Process, own: &str) {
        let with = |more: &[String]| format!("{own},{}", more.join(","));
        for socket in &process.sockets {
            let labels = with(&[label("id", socket.id), label("fd", socket.fd)]);
            let facts = [
                label("protocol", socket.protocol),
                optional("local", socket.local),
                optional("peer", socket.peer),
                label("path", socket.path),
                optional("reason", socket.reason_code),
                optional("cause", socket.cause.as_ref()),
            ];
            self.gauge("socket_info", &format!("{labels},{}", facts.join(",")), 1);
            self.gauge("socket_receive_queue_bytes", &labels, socket.receive_queue);
            self.gauge("socket_send_queue_bytes", &labels, socket.send_queue);
            self.counters("socket", &labels, &socket.counters);
        }
        for ring in &process.rings {
            let labels = with(&[
                label("id", ring.id),
                label("path", ring.path),
                optional("partner_pid", ring.partner_pid),
                optional("interface", ring.interface.as_ref()),
            ]);
            let rules = &ring.steering_rules;
            let sinks = rules.iter().map(|rule| rule.sinks.len() as u64);
            self.gauge("ring_steering_rules", &labels, rules.len() as u64);
            self.gauge("ring_sinks", &labels, sinks.sum());
            self.counters("ring", &labels, &ring.counters);
        }
        for set in &process.wait_sets {
            let labels = with(&[label("id", set.id), label("fd", set.fd)]);
            self.gauge("wait_set_members", &labels, set.members);
            self.counters("wait_set", &labels, &set.counters);
        }
        for group in &process.groups {
            let labels = with(&[label("group", group.group)]);
            self.gauge("group_members", &labels, group.members.len() as u64);
        }
    }
}
