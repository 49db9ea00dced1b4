//! HAProxy and socat, with accelerated programs on both sides of them.

use std::fs;

use sockaccel_tests::Host;

use crate::{PORT, UPSTREAM_PORT, echo, nginx, trial};

fn haproxy(host: &Host, mode: &str) -> String {
    let configuration = format!(
        "global
             nbthread 2
             maxconn 100
         listen front
             mode {mode}
             timeout connect 2m
             timeout client 2m
             timeout server 2m
             bind 127.0.0.1:{PORT}
             server upstream 127.0.0.1:{UPSTREAM_PORT}\n"
    );
    fs::write(host.path("haproxy.cfg"), configuration).unwrap();
    "haproxy -f haproxy.cfg".into()
}

#[test]
fn haproxy_for_http() {
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    let _upstream = nginx::serve_upstream(&host);
    let _proxy = trial::serve(&host, PORT, &haproxy(&host, "http"));
    trial::expect_off_the_kernel(&host, 2 * nginx::fetch_pages(&host, 4));
}

fn relay_echoes(prepare_relay: impl FnOnce(&Host) -> String) {
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    let program = echo::in_c(&host);
    let _upstream = trial::serve(
        &host,
        UPSTREAM_PORT,
        &format!("{program} server {UPSTREAM_PORT}"),
    );
    let _relay = trial::serve(&host, PORT, &prepare_relay(&host));
    trial::expect_off_the_kernel(&host, 2 * echo::converse(&host, &program));
}

#[test]
fn haproxy_for_tcp() {
    relay_echoes(|host| haproxy(host, "tcp"));
}

#[test]
fn socat_with_a_child_for_each_connection() {
    relay_echoes(|_| {
        format!(
            "socat -t 120 TCP-LISTEN:{PORT},bind=127.0.0.1,fork,nodelay \
             TCP:127.0.0.1:{UPSTREAM_PORT},nodelay"
        )
    });
}
