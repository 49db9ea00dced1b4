use sockaccel_tests::Host;

use crate::{PORT, trial};

const REQUESTS: u64 = 30_000;

#[test]
fn four_threads() {
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    // Only root is affected by --user.
    let line = format!("memcached --threads 4 --user nobody --listen 127.0.0.1 --port {PORT}");
    let _server = trial::serve(&host, PORT, &line);
    let line = format!("memcaslap -s 127.0.0.1:{PORT} -T 2 -c 16 -x {REQUESTS} --verify=1.0");
    let report = trial::client(&host, &line);

    let figure = |name: &str| -> u64 {
        let value = (report.lines()).find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        value.unwrap_or_else(|| panic!("{report}")).parse().unwrap()
    };
    assert!(figure("cmd_get") > 0, "{report}");
    assert_eq!(figure("cmd_get") + figure("cmd_set"), REQUESTS, "{report}");
    let faults = ["get_misses", "verify_misses", "verify_failed"].map(figure);
    assert_eq!(faults, [0; 3], "{report}");
    trial::expect_off_the_kernel(&host, 2 * REQUESTS);
}
