//! Turns the rounds of a workload into medians and ratios.

use std::collections::BTreeMap;

use serde::Serialize;

use super::end::Measurement;
use super::plan::{Case, Column, Extra, Unit};

/// A flow has left the kernel when it sends less than this share of the kernel run's segments.
const SEGMENT_SHARE_WHEN_BORROWED: f64 = 0.1;

pub type Rounds = BTreeMap<Column, Vec<Measurement>>;

#[derive(Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub case: Case,
    pub unit: Unit,
    /// Whether the kernel's segment counter shows that the sockaccel column ran on a ring.
    pub accelerated: bool,
    pub columns: BTreeMap<Column, Figures>,
}

/// Medians over the rounds.
#[derive(Serialize)]
pub struct Figures {
    pub median: f64,
    /// In microseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p99: Option<f64>,
    /// How many times as fast sockaccel is as this column.
    pub speedup: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub segments_per_message: Option<f64>,
    #[serde(flatten)]
    pub extras: BTreeMap<Extra, f64>,
    /// The values that `median` is the median of, in the order measured.
    pub rounds: Vec<f64>,
}

impl Summary {
    /// `rounds` holds at least the blocking kernel and sockaccel, and no empty column.
    pub fn new(case: Case, rounds: &Rounds) -> Self {
        let unit = case.workload.unit();
        let values = |column| rounds[&column].iter().map(|run| run.value);
        let typical = |column, of: fn(&Measurement) -> Option<f64>| {
            let all: Option<Vec<f64>> = rounds[&column].iter().map(of).collect();
            all.map(median)
        };
        let segments = |column| typical(column, |run| run.segments_per_message);
        let extra = |column, name| median(rounds[&column].iter().map(|run| run.extras[&name]));
        let figures = |column| Figures {
            median: median(values(column)),
            p99: typical(column, |run| run.p99),
            speedup: unit.speedup(median(values(Column::Sockaccel)), median(values(column))),
            segments_per_message: segments(column)
                .filter(|_| ![Column::Floor, Column::Unix].contains(&column)),
            extras: (rounds[&column][0].extras.keys())
                .map(|&name| (name, extra(column, name)))
                .collect(),
            rounds: values(column).collect(),
        };
        Self {
            case,
            unit,
            accelerated: segments(Column::Sockaccel)
                < segments(Column::KernelBlocking).map(|all| SEGMENT_SHARE_WHEN_BORROWED * all),
            columns: rounds.keys().map(|&key| (key, figures(key))).collect(),
        }
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut sorted = Vec::from_iter(values);
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::plan::Workload;

    fn summary(workload: Workload, accelerated_segments: f64) -> Summary {
        let runs = |values: &[f64], segments_per_message| {
            let run = |&value| Measurement {
                value,
                p99: Some(value + 1.0),
                segments_per_message: Some(segments_per_message),
                ..Measurement::default()
            };
            values.iter().map(run).collect()
        };
        let rounds = Rounds::from([
            (Column::KernelBlocking, runs(&[90.0, 8.0, 7.0], 1.0)),
            (Column::Sockaccel, runs(&[3.0, 1.0], accelerated_segments)),
        ]);
        Summary::new(workload.into(), &rounds)
    }

    #[test]
    fn lower_is_faster_for_a_latency_and_slower_for_a_rate() {
        let latency = &summary(Workload::RoundTrip, 0.0).columns[&Column::KernelBlocking];
        assert_eq!(
            (latency.median, latency.p99, latency.speedup),
            (8.0, Some(9.0), 4.0)
        );
        let rate = &summary(Workload::Bulk, 0.0).columns[&Column::KernelBlocking];
        assert_eq!((rate.median, rate.speedup), (8.0, 0.25));
    }

    #[test]
    fn a_flow_with_one_direction_on_the_kernel_is_not_accelerated() {
        assert!(summary(Workload::RoundTrip, 0.001).accelerated);
        assert!(!summary(Workload::RoundTrip, 0.5).accelerated);
    }
}
