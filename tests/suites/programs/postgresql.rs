use std::fs;
use std::os::unix::fs::chown;

use rustix::process::{Signal, geteuid};
use sockaccel_tests::{Host, Process};

use crate::{PORT, trial};

const NOBODY: u32 = 65534;
const CLIENTS: u64 = 4;
const TRANSACTIONS: u64 = 250;
const STATEMENTS_PER_TRANSACTION: u64 = 7;

/// Debian keeps the server's programs out of PATH.
fn programs() -> String {
    let versions = fs::read_dir("/usr/lib/postgresql").unwrap();
    let folders = versions.map(|version| version.unwrap().path().join("bin"));
    let newest = folders.filter(|bin| bin.join("postgres").exists()).max();
    newest.unwrap().display().to_string()
}

/// Makes a cluster in the host's directory, and gives the command line of its server.
fn prepare_cluster(host: &Host) -> String {
    fs::create_dir(host.path("data")).unwrap();
    let mut prefix = programs();
    if geteuid().is_root() {
        chown(host.path("data"), Some(NOBODY), Some(NOBODY)).unwrap();
        prefix = format!(
            "setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups --pdeathsig keep {prefix}"
        );
    }
    let line = format!("{prefix}/initdb --no-sync --auth trust --username test data");
    Process::run(&mut trial::command(host, false, &line));
    format!(
        "{prefix}/postgres -D data -h 127.0.0.1 -p {PORT} -F --unix_socket_directories= \
         --dynamic_shared_memory_type=mmap"
    )
}

#[test]
fn pgbench() {
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    let server = Process::start(&mut trial::command(&host, true, &prepare_cluster(&host)));
    server.await_state("start", || {
        (server.output().stderr.contains("ready to accept")).then_some(())
    });
    let run = |program: &str, options: &str| {
        let address = format!("-h 127.0.0.1 -p {PORT} -U test");
        let line = format!("{}/{program} {address} {options} postgres", programs());
        trial::client(&host, &line)
    };
    run("pgbench", "--initialize");
    for protocol in ["simple", "prepared"] {
        let options = format!("-n -M {protocol} -c {CLIENTS} -j 2 -t {TRANSACTIONS}");
        run("pgbench", &options);
    }

    // Every transaction adds one amount to an account and to a branch, and records it.
    let audit = "select count(*), sum(delta) = (select sum(abalance) from pgbench_accounts)
                 and sum(delta) = (select sum(bbalance) from pgbench_branches) from pgbench_history";
    fs::write(host.path("audit.sql"), audit).unwrap();
    let transactions = 2 * CLIENTS * TRANSACTIONS;
    assert_eq!(
        run("psql", "-X -At -f audit.sql"),
        format!("{transactions}|t\n")
    );
    trial::expect_off_the_kernel(&host, 2 * STATEMENTS_PER_TRANSACTION * transactions);

    // A killed server would leave its System V memory behind.
    trial::signal(&server, Signal::INT);
    server.finish();
}
