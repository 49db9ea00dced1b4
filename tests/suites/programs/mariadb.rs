use std::fs;

use sockaccel_tests::{Host, Process};

use crate::{PORT, trial};

const CLIENTS: u64 = 4;
const QUERIES: u64 = 8000;
/// Small files keep the start short. Only root is affected by `--user`.
const SETTINGS: &str = "--innodb-log-file-size=4M --innodb-buffer-pool-size=16M \
                        --innodb-flush-log-at-trx-commit=0 --skip-grant-tables --user=root";

#[test]
fn innodb_on_io_uring() {
    let (_alone, host) = (trial::take_all_cores(), Host::create());
    fs::create_dir(host.path("data")).unwrap();
    let line = format!(
        "/usr/sbin/mariadbd --no-defaults --datadir={} --socket=socket --pid-file=pid \
         --bind-address=127.0.0.1 --port={PORT} {SETTINGS}",
        host.path("data").display()
    );
    let server = Process::start(&mut trial::command(&host, true, &line));
    server.await_state("start", || {
        (server.output().stderr.contains("ready for connections")).then_some(())
    });
    let mappings = fs::read_to_string(format!("/proc/{}/maps", server.id())).unwrap();
    assert!(
        mappings.contains("[io_uring]"),
        "{}",
        server.output().stderr
    );

    let client = |statements: &str, name: &str| {
        fs::write(host.path(name), statements).unwrap();
        let line = format!("mariadb --no-defaults -h 127.0.0.1 -P {PORT} --skip-column-names");
        Process::start(trial::command(&host, true, &line).args(["-e", &format!("source {name}")]))
    };
    let schema =
        "create database d; create table d.t (n int primary key, text text) engine innodb;";
    client(schema, "schema.sql").finish();
    let rows_of = |index| (0..QUERIES / 2).filter(move |row| row % CLIENTS == index);
    let clients = Vec::from_iter((0..CLIENTS).map(|index| {
        let each = |row| {
            format!(
                "insert into d.t values ({row}, repeat('{row}', 50));
                 select text from d.t where n = {row};\n"
            )
        };
        // This writes the table's pages through the io_uring, while the others go on.
        let flush = "flush tables d.t for export; unlock tables;";
        let statements = String::from_iter(rows_of(index).map(each)) + flush;
        client(&statements, &format!("{index}.sql"))
    }));
    for (index, client) in (0..).zip(clients) {
        let expected = rows_of(index).map(|row| row.to_string().repeat(50) + "\n");
        assert!(client.finish().stdout == String::from_iter(expected));
    }
    trial::expect_off_the_kernel(&host, 2 * QUERIES);
}
