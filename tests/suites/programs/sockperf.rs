use sockaccel_tests::Host;

use crate::trial::{self, Setup, Workload};
use crate::{PORT, number_before};

struct PingPong {
    options: &'static str,
}

impl Workload for PingPong {
    fn server(&self, _: &Host) -> String {
        format!("sockperf sr --tcp -i 127.0.0.1 -p {PORT} {}", self.options)
    }

    fn client(&self) -> String {
        format!(
            "sockperf pp --tcp -i 127.0.0.1 -p {PORT} -m 64 -t 1 --mps 100000 --data-integrity {}",
            self.options
        )
    }

    fn check(&self, _: &Host, output: &str) -> u64 {
        let flawless =
            "dropped messages = 0; # duplicated messages = 0; # out-of-order messages = 0";
        assert!(
            output.contains(flawless) && !output.contains("ERROR"),
            "{output}"
        );
        number_before("; ReceivedMessages", output)
    }
}

const BLOCKING: PingPong = PingPong { options: "" };

crate::in_every_setup!(BLOCKING);

#[test]
fn both_ends_nonblocking() {
    let options = "--nonblocked";
    trial::run(&PingPong { options }, Setup::Both);
}
