use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use sockaccel_tests::{Host, Output, Process};

use crate::trial::{self, Workload};
use crate::{PORT, UPSTREAM_PORT, number_before};

/// nginx closes a connection after this many.
const REQUESTS_PER_CONNECTION: usize = 1000;

fn page() -> String {
    (0..600).map(|line| format!("{line}\n")).collect()
}

fn publish(host: &Host, name: &str, content: &str) {
    fs::write(host.path(name), content).unwrap();
    fs::set_permissions(host.path(name), Permissions::from_mode(0o644)).unwrap();
}

/// Gives the command line. A master that root starts gives its workers the user nobody.
fn configure(host: &Host, name: &str, workers: usize, http: &str) -> String {
    let temporary_paths = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"]
        .map(|module| format!("{module}_temp_path temp;"))
        .concat();
    let configuration = format!(
        "daemon off; worker_processes {workers}; pid {name}.pid; events {{}}
         http {{ access_log off; sendfile on; tcp_nopush on; {temporary_paths} {http} }}"
    );
    fs::write(host.path(&format!("{name}.conf")), configuration).unwrap();
    format!("nginx -p . -c {name}.conf -e stderr")
}

fn prepare_site(host: &Host, workers: usize, listen: &str) -> String {
    publish(host, "page", &page());
    let http = format!("server {{ listen 127.0.0.1:{listen}; root .; }}");
    configure(host, "site", workers, &http)
}

fn prepare_nginx(host: &Host) -> String {
    prepare_site(host, 1, &PORT.to_string())
}

pub fn serve_upstream(host: &Host) -> Process {
    let line = prepare_site(host, 1, &UPSTREAM_PORT.to_string());
    trial::serve(host, UPSTREAM_PORT, &line)
}

fn curl(target: &str, fetches: usize) -> String {
    format!("curl --silent --show-error --fail {target}?[1-{fetches}]")
}

/// Has several curls fetch at once, compares every body, and counts the requests and responses.
fn fetch(host: &Host, curls: usize, target: &str, fetches: usize, body: &str) -> u64 {
    let start = |_| Process::start(&mut trial::command(host, true, &curl(target, fetches)));
    for curl in (0..curls).map(start).collect::<Vec<_>>() {
        assert!(
            curl.finish().stdout == body.repeat(fetches),
            "the bodies differ"
        );
    }
    (2 * curls * fetches) as u64
}

pub fn fetch_pages(host: &Host, curls: usize) -> u64 {
    let target = format!("http://127.0.0.1:{PORT}/page");
    fetch(host, curls, &target, REQUESTS_PER_CONNECTION, &page())
}

struct Wrk;

impl Workload for Wrk {
    fn server(&self, host: &Host) -> String {
        prepare_nginx(host)
    }

    fn client(&self) -> String {
        format!("wrk -t 1 -c 32 -d 1 --timeout 30 http://127.0.0.1:{PORT}/page")
    }

    fn check(&self, _: &Host, output: &str) -> u64 {
        assert!(
            !output.contains("errors") && !output.contains("Non-2xx"),
            "{output}"
        );
        number_before(" requests in", output)
    }
}

crate::in_every_setup!(Wrk);

#[test]
fn several_workers_deliver_every_body() {
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    // Without reuseport, one worker may take every connection.
    let line = prepare_site(&host, 4, &format!("{PORT} reuseport"));
    let _server = trial::serve(&host, PORT, &line);
    let workers_on_rings = || {
        let processes = host.stats().processes;
        (processes
            .iter()
            .filter(|worker| worker.closed.ring.sends > 0))
        .count()
    };
    let mut messages = 0;
    let spread = (0..10).any(|_| {
        messages += fetch_pages(&host, 4);
        workers_on_rings() > 1
    });
    assert!(spread, "{:#?}", host.stats());
    trial::expect_off_the_kernel(&host, messages);
}

#[test]
fn sendfile() {
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    let body: String = (0..15_000).map(|line| format!("{line}\n")).collect();
    publish(&host, "large", &body);
    let _server = trial::serve(&host, PORT, &prepare_nginx(&host));
    let target = format!("http://127.0.0.1:{PORT}/large");
    trial::expect_off_the_kernel(&host, fetch(&host, 1, &target, 500, &body));
}

#[test]
fn tls() {
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    let certify = "openssl req -x509 -newkey ed25519 -noenc -keyout key.pem -out certificate.pem \
                   -subj /CN=test -addext subjectAltName=IP:127.0.0.1";
    Process::run(&mut trial::command(&host, false, certify));
    let listen = format!(
        "{PORT} ssl; ssl_protocols TLSv1.3;
         ssl_certificate certificate.pem; ssl_certificate_key key.pem"
    );
    let _server = trial::serve(&host, PORT, &prepare_site(&host, 2, &listen));
    let target = format!("--cacert certificate.pem https://127.0.0.1:{PORT}/page");
    let messages = fetch(&host, 2, &target, REQUESTS_PER_CONNECTION, &page());
    trial::expect_off_the_kernel(&host, messages);
}

#[test]
fn proxying_to_an_upstream() {
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    let _upstream = serve_upstream(&host);
    let http = format!(
        "upstream site {{ server 127.0.0.1:{UPSTREAM_PORT}; keepalive 4; }}
         server {{
             listen 127.0.0.1:{PORT}; proxy_http_version 1.1; proxy_set_header Connection '';
             location / {{ proxy_pass http://site; }}
         }}"
    );
    let _proxy = trial::serve(&host, PORT, &configure(&host, "proxy", 2, &http));
    trial::expect_off_the_kernel(&host, 2 * fetch_pages(&host, 2));
}

/// Each response is a line with the configuration's generation and the request's number.
fn configure_generation(host: &Host, generation: usize) -> String {
    let http = format!("server {{ listen 127.0.0.1:{PORT}; return 200 '{generation} $args\\n'; }}");
    configure(host, "site", 2, &http)
}

/// Checks that no response is missing, and gives the generation of each.
fn generations(curl: &Process) -> Vec<usize> {
    let Output { stdout, stderr } = curl.output();
    assert_eq!(stderr, "");
    let whole_lines = stdout.rsplit_once('\n').unwrap_or_default().0.lines();
    (whole_lines.zip(1..))
        .map(|(line, expected)| {
            let (generation, number) = line.split_once(' ').unwrap();
            assert_eq!(number.parse(), Ok(expected));
            generation.parse().unwrap()
        })
        .collect()
}

#[test]
fn reload_under_load() {
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    let server = trial::serve(&host, PORT, &configure_generation(&host, 0));
    let endless = curl(&format!("http://127.0.0.1:{PORT}/"), 100_000_000);
    let curls = [(); 2].map(|()| Process::start(&mut trial::command(&host, true, &endless)));
    for generation in 0..4 {
        if generation > 0 {
            configure_generation(&host, generation);
            trial::signal(&server, Signal::HUP);
        }
        for curl in &curls {
            curl.await_state("be served by the new workers", || {
                let served = generations(curl).into_iter().filter(|&by| by == generation);
                (served.count() >= REQUESTS_PER_CONNECTION).then_some(())
            });
        }
    }
    let responses: usize = curls.map(|curl| generations(&curl).len()).iter().sum();
    trial::expect_off_the_kernel(&host, 2 * responses as u64);
    assert!(!server.output().stderr.contains("[alert]"));
}
