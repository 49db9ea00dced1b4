//! What `accel top` knows: the latest rates, and their history.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use ratatui::widgets::TableState;
use sockaccel_core::stats::ProcessCounter::{Sleeps, SpinHits};

use crate::reading::changes;
use crate::reading::selection::Selection;
use crate::reading::snapshot::{Process, Socket, Totals};

const LONGEST_HISTORY: usize = 256;
pub const TREND_READINGS: usize = 8;

/// A process's file, and a socket's id in it.
type FlowId = ((u64, u64), u64);

/// Oldest first.
#[derive(Default)]
pub struct History(pub VecDeque<u64>);

impl History {
    fn push(&mut self, value: u64, most: usize) {
        if self.0.len() == most {
            self.0.pop_front();
        }
        self.0.push_back(value);
    }

    pub fn latest(&self) -> u64 {
        self.0.back().copied().unwrap_or(0)
    }
}

pub struct Flow {
    id: FlowId,
    /// Its place in [`Model::rates`].
    pub process: usize,
    /// Its counters are rates.
    pub socket: Socket,
    pub dropped: u64,
    /// Of its bytes per second.
    pub trend: History,
}

#[derive(Clone, Copy, Default, strum::Display, strum::FromRepr)]
#[strum(serialize_all = "lowercase")]
pub enum Order {
    #[default]
    Rate,
    #[strum(to_string = "kernel rate")]
    KernelRate,
    Drops,
    Pid,
}

#[derive(Default)]
pub struct Model {
    last_reading: Option<(Vec<Process>, Instant)>,
    /// Their sockets have moved to `flows`.
    pub rates: Vec<Process>,
    pub flows: Vec<Flow>,
    pub ring_bytes: History,
    pub kernel_bytes: History,
    pub spin_hits: History,
    pub sleeps: History,
    pub drops: History,
    pub order: Order,
    pub table: TableState,
    /// The flow that the user has moved to. Until then the cursor stays on the first row.
    chosen: Option<FlowId>,
    pub is_paused: bool,
    pub problem: Option<String>,
}

impl Model {
    pub fn update(&mut self, totals: Vec<Process>, selection: &Selection, now: Instant) {
        let (earlier, then) = (self.last_reading.take()).unwrap_or_else(|| (totals.clone(), now));
        self.rates = changes(&totals, &earlier);
        for process in &mut self.rates {
            process.per_second((now - then).as_secs_f64());
        }
        self.extend_histories();
        self.list_flows(&totals, selection);
        self.last_reading = Some((totals, now));
        self.sort();
    }

    fn extend_histories(&mut self) {
        let mut sums = Totals::default();
        self.rates.iter().for_each(|rates| sums.add(rates));
        let drops = sums.sockets.dropped().saturating_add(sums.rings.dropped());
        for (history, rate) in [
            (&mut self.ring_bytes, sums.sockets.ring_bytes()),
            (&mut self.kernel_bytes, sums.sockets.kernel_bytes()),
            (&mut self.spin_hits, sums.waits.get(SpinHits)),
            (&mut self.sleeps, sums.waits.get(Sleeps)),
            (&mut self.drops, drops),
        ] {
            history.push(rate, LONGEST_HISTORY);
        }
    }

    fn list_flows(&mut self, totals: &[Process], selection: &Selection) {
        let old = self.flows.drain(..);
        let mut trends: HashMap<_, _> = old.map(|flow| (flow.id, flow.trend)).collect();
        for (index, (rates, totals)) in self.rates.iter_mut().zip(totals).enumerate() {
            let dropped: HashMap<_, _> = (totals.sockets.iter())
                .map(|socket| (socket.id, socket.counters.dropped()))
                .collect();
            selection.narrow(rates);
            for socket in rates.sockets.drain(..) {
                let id = (rates.file, socket.id);
                let mut trend = trends.remove(&id).unwrap_or_default();
                let rate =
                    (socket.counters.ring_bytes()).saturating_add(socket.counters.kernel_bytes());
                trend.push(rate, TREND_READINGS);
                self.flows.push(Flow {
                    id,
                    process: index,
                    dropped: dropped[&socket.id],
                    socket,
                    trend,
                });
            }
        }
    }

    fn sort(&mut self) {
        self.flows.sort_by_key(|flow| {
            let weight = match self.order {
                Order::Rate => flow.trend.latest(),
                Order::KernelRate => flow.socket.counters.kernel_bytes(),
                Order::Drops => flow.dropped,
                Order::Pid => 0,
            };
            (Reverse(weight), flow.process, flow.socket.fd)
        });
        let row = (self.flows.iter()).position(|flow| Some(flow.id) == self.chosen);
        self.table.select(Some(row.unwrap_or(0)));
    }

    pub fn next_order(&mut self) {
        self.order = Order::from_repr(self.order as usize + 1).unwrap_or_default();
        self.sort();
    }

    pub fn cursor(&self) -> usize {
        self.table.selected().unwrap_or(0)
    }

    pub fn move_cursor(&mut self, rows: isize) {
        let last = self.flows.len().saturating_sub(1);
        let row = self.cursor().saturating_add_signed(rows).min(last);
        self.chosen = self.flows.get(row).map(|flow| flow.id);
        self.table.select(Some(row));
    }
}
