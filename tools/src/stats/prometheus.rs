//! The output for Prometheus.

use std::collections::BTreeMap;
use std::fmt::Display;

use sockaccel_core::stats::Counter;

use crate::reading::snapshot::{Counters, Process};

/// The samples of a metric have to stand together, so they are gathered by its name and type.
#[derive(Default)]
struct Metrics(BTreeMap<(String, &'static str), String>);

pub fn render(processes: &[Process]) -> String {
    let mut metrics = Metrics::default();
    for process in processes {
        metrics.process(process);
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
        for (name, value) in counters.named() {
            let name = format!("{prefix}_{}_total", name.replace('.', "_"));
            self.sample(&name, "counter", labels, value);
        }
    }

    fn process(&mut self, process: &Process) {
        let own = label("pid", process.pid) + "," + &label("command", &process.command);
        let with = |more: &[String]| format!("{own},{}", more.join(","));
        self.counters("process", &own, &process.counters);
        self.counters("process_sockets", &own, &process.socket_totals());
        self.counters("process_rings", &own, &process.ring_totals());
        let closed = process.closed.sockets;
        self.sample("process_closed_sockets_total", "counter", &own, closed);
        self.gauge("process_open_sockets", &own, process.sockets.len() as u64);
        self.gauge("process_unlisted", &own, process.unlisted);
        for socket in &process.sockets {
            let labels = with(&[label("id", socket.id), label("fd", socket.fd)]);
            let facts = [
                label("protocol", socket.protocol),
                optional("local", socket.local),
                optional("peer", socket.peer),
                label("path", socket.path),
                optional("reason", socket.reason_code),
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
