use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use sockaccel_tests::Host;

use crate::trial::{self, Setup, Workload};
use crate::{PORT, number_before};

const FETCHES: usize = 3000;

fn page() -> String {
    (0..600).map(|line| format!("{line}\n")).collect()
}

/// A master that root starts gives its worker the user nobody.
fn prepare_nginx(host: &Host) -> String {
    fs::write(host.path("page"), page()).unwrap();
    fs::set_permissions(host.path("page"), Permissions::from_mode(0o644)).unwrap();
    let temporary_paths = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"]
        .map(|module| format!("{module}_temp_path temp;"))
        .concat();
    let configuration = format!(
        "daemon off; worker_processes 1; pid nginx.pid; events {{}}
         http {{
             access_log off; sendfile on; tcp_nopush on; {temporary_paths}
             server {{ listen 127.0.0.1:{PORT}; root .; }}
         }}"
    );
    fs::write(host.path("nginx.conf"), configuration).unwrap();
    "nginx -p . -c nginx.conf -e stderr".into()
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

/// wrk does not look at the bodies.
struct Curl;

impl Workload for Curl {
    fn server(&self, host: &Host) -> String {
        prepare_nginx(host)
    }

    fn client(&self) -> String {
        format!("curl --silent --show-error --fail http://127.0.0.1:{PORT}/page?[1-{FETCHES}]")
    }

    fn check(&self, _: &Host, output: &str) -> u64 {
        assert!(output == page().repeat(FETCHES), "the bodies differ");
        FETCHES as u64
    }
}

#[test]
fn both_ends_deliver_every_body() {
    trial::run(&Curl, Setup::Both);
}
