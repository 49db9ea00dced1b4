use std::fs;

use sockaccel_tests::{Host, Process};

use crate::{PORT, trial};

const BYTES: u32 = 32 << 20;
const LARGEST_PACKET: u32 = 1500;

/// Its server sends with UDP_SEGMENT, and sets IP_TOS before each send.
#[test]
fn ngtcp2() {
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    let run = |line: &str| Process::run(&mut trial::command(&host, false, line)).stdout;
    run("openssl req -x509 -newkey ed25519 -noenc -keyout key -out certificate -subj /CN=test");
    run("mkdir served fetched");
    let body = Vec::from_iter((0..BYTES / 4).flat_map(u32::to_le_bytes));
    fs::write(host.path("served/body"), &body).unwrap();

    let line = format!("gtlsserver --quiet --htdocs served 127.0.0.1 {PORT} key certificate");
    let server = Process::start(&mut trial::command(&host, true, &line));
    server.await_state("bind", || {
        (!run("ss --no-header --udp --all").is_empty()).then_some(())
    });
    let options = "--quiet --exit-on-all-streams-close --download fetched";
    trial::client(
        &host,
        &format!("gtlsclient {options} 127.0.0.1 {PORT} https://test/body"),
    );
    assert!(fs::read(host.path("fetched/body")).unwrap() == body);

    let counters = run("cat /proc/net/snmp");
    let udp = counters.lines().rfind(|line| line.starts_with("Udp: "));
    let on_kernel: u32 = udp.unwrap().split(' ').nth(1).unwrap().parse().unwrap();
    assert!(on_kernel < BYTES / LARGEST_PACKET / 20, "{counters}");
}
