//! The workload of `accel bench` that needs root and a guardian.

use serde_json::Value;
use sockaccel_tests::{Host, Process, is_root};

#[test]
fn an_order_after_a_silence_leaves_the_kernel() {
    if !is_root("the XDP ring needs it") {
        return;
    }
    let host = Host::create();
    let mut command = super::accel_on(&host, "bench order --json --rounds=1 --seconds=0.1");
    let report: Value = serde_json::from_str(&Process::run(&mut command).stdout).unwrap();
    let segments =
        |column| report["workloads"][0]["columns"][column]["segments_per_message"].as_f64();
    assert!(segments("kernel-spinning") >= Some(1.0), "{report}");
    assert_eq!(
        [segments("sockaccel"), segments("warmed")],
        [Some(0.0); 2],
        "{report}"
    );
}
