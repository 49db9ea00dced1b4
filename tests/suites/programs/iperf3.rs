use serde_json::Value;
use sockaccel_tests::Host;

use crate::PORT;
use crate::trial::{self, Setup, Workload};

/// Loopback's MTU.
const LARGEST_SEGMENT: u64 = 65536;

struct Stream {
    options: &'static str,
}

impl Workload for Stream {
    /// Each stall of the reader sends hundreds of megabytes through the kernel.
    const KERNEL_PERCENT: u64 = 25;

    fn server(&self, _: &Host) -> String {
        format!("iperf3 -s -p {PORT}")
    }

    fn client(&self) -> String {
        format!("iperf3 -c 127.0.0.1 -p {PORT} -t 1 --json {}", self.options)
    }

    fn check(&self, _: &Host, output: &str) -> u64 {
        let report: Value = serde_json::from_str(output).unwrap();
        assert!(report["error"].is_null(), "{output}");
        let bytes = |sum: &str| report["end"][sum]["bytes"].as_u64().unwrap();
        // The receiver stops counting with bytes still in flight.
        assert!(bytes("sum_received") <= bytes("sum_sent"), "{output}");
        bytes("sum_received") / LARGEST_SEGMENT
    }
}

const FORWARD: Stream = Stream { options: "" };

crate::in_every_setup!(FORWARD);

#[test]
fn both_ends_in_reverse_with_sendfile() {
    let options = "--reverse --zerocopy";
    trial::run(&Stream { options }, Setup::Both);
}
