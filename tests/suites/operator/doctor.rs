//! `accel doctor`, on hosts that have one thing wrong with them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::Value;
use sockaccel_tests::{
    Host, MODEL_NIC, Process, accel, c_program, can_use_nic_rings, is_root, library, ring_hosts,
};

use crate::assert_says;

const XDP_CAPABILITIES: &str = "+net_raw,+net_admin,+bpf";

/// A host with a copy of the build that any user can run.
struct Patient(Host);

struct Diagnosis {
    status: i32,
    json: Value,
}

impl Patient {
    fn new() -> Self {
        let host = Host::create();
        Process::run(host.plain("cp").args([accel(), library()]).arg("."));
        Self(host)
    }

    /// With a veth pair, `near` and `far`. Gives `None` if the test has to be skipped.
    fn with_interface() -> Option<Self> {
        let patient = can_use_nic_rings().then(Self::new)?;
        patient.run(
            "ip link add near numrxqueues 2 numtxqueues 2 type veth \
               peer name far numrxqueues 2 numtxqueues 2
             ip address add 10.9.0.1/24 dev near; ip link set near up; ip link set far up",
        );
        Some(patient)
    }

    fn shell(&self, script: &str) -> Command {
        let mut shell = self.0.plain("sh");
        shell.args(["-ec", script]);
        shell
    }

    fn run(&self, script: &str) -> String {
        Process::run(&mut self.shell(script)).stdout
    }

    /// `launcher` is the start of a shell command.
    fn diagnose(&self, launcher: &str, subject: &str) -> Diagnosis {
        let script = format!("{launcher} ./accel doctor --json {subject}");
        let output = self.shell(&script).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        Diagnosis {
            status: output.status.code().unwrap(),
            json: serde_json::from_slice(&output.stdout).unwrap(),
        }
    }

    /// Locked memory is counted by user, so each patient has one of its own.
    fn as_user(&self, capabilities: &str) -> String {
        let user = 1_000_000 + self.run("echo $$").trim().parse::<u32>().unwrap();
        format!(
            "setpriv --reuid {user} --regid {user} --clear-groups \
             --inh-caps={capabilities} --ambient-caps={capabilities}"
        )
    }
}

impl Diagnosis {
    fn find(&self, name: &str) -> Option<&Value> {
        let sections = self.json["sections"].as_array().unwrap().iter();
        let mut checks = sections.flat_map(|section| section["checks"].as_array().unwrap());
        checks.find(|check| check["name"] == name)
    }

    #[track_caller]
    fn expect(&self, name: &str, verdict: &str, words: &str) -> &Value {
        let check = self.find(name).unwrap_or(&Value::Null);
        let is_met = check["verdict"] == verdict && check.to_string().contains(words);
        assert!(is_met, "{name}: no {verdict} {words:?} in {:#}", self.json);
        check
    }

    /// The first command that a check's fix has between backticks.
    #[track_caller]
    fn remedy(&self, name: &str, verdict: &str, words: &str) -> String {
        let fix = self.expect(name, verdict, words)["fix"].as_str().unwrap();
        fix.split('`').nth(1).unwrap().into()
    }
}

#[test]
fn a_host_with_only_loopback_has_the_local_ring() {
    let patient = Patient::new();
    for subject in ["", "lo"] {
        let found = patient.diagnose("", subject);
        assert!(found.status == 0 && found.json["version"] == 1 && found.json["usable"] == true);
        found.expect("local", "yes", "TCP and UDP");
    }
    assert_says(&patient.run("./accel doctor"), "local yes TCP and UDP");
    (patient.diagnose("ACCEL_LOCAL=0", "")).expect("local", "off", "local_ring_off");
    (patient.diagnose("ACCEL_STATS_DIR=a/b", "")).expect("stats", "no", "No such file");
    (patient.diagnose("ulimit -f 0;", "")).expect("local", "no", "cannot make shared memory");
    patient.run("rm libsockaccel.so");
    let found = patient.diagnose("", "");
    found.expect("library", "no", "is missing");
    assert_eq!(found.status, 1);
}

#[test]
fn bad_input_gets_a_message() {
    let patient = Patient::new();
    patient.run(
        "echo '#!./loop' >loop; printf '#!/bin/sh\\r\\n' >dos; mkfifo pipe; chmod +x loop dos pipe",
    );
    for (script, message) in [
        (
            "./accel doctor eth9",
            "neither an interface nor an executable file",
        ),
        (
            "./accel doctor ./pipe",
            "neither an interface nor an executable file",
        ),
        ("./accel doctor ./loop", "too many interpreters"),
        ("./accel doctor ./dos", r#"is missing: "/bin/sh\r""#),
        ("ACCEL_SPIN_US=long ./accel doctor", "ACCEL_SPIN_US"),
    ] {
        let output = patient.shell(script).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{script}");
        assert_says(&String::from_utf8(output.stderr).unwrap(), message);
    }
}

#[test]
fn static_go_and_foreign_programs_are_told_from_the_rest() {
    let patient = Patient::new();
    patient.run(
        "echo 'int main(void) {}' >empty.c; cc -c empty.c
         cc empty.o -o plain; cc empty.o -static -o static; cc empty.o -static-pie -o static-pie
         cc empty.o -Wl,--dynamic-linker=/lib/ld-musl-x86_64.so.1 -o musl
         cc empty.o -Wl,--no-as-needed -luring -o uring
         objcopy --add-section .go.buildinfo=empty.c plain go
         head -c 100 plain >cut; echo '#!/usr/bin/env -S A=b ./static -x' >script; chmod +x cut script",
    );
    for (program, status, check, verdict, words) in [
        ("./plain", 0, "loading", "yes", "dynamically"),
        ("sh", 0, "setuid", "yes", "no privilege"),
        ("./static", 1, "loading", "no", "static"),
        ("./static-pie", 1, "loading", "no", "static"),
        ("./script", 1, "loading", "no", "static"),
        ("./musl", 1, "loading", "no", "musl"),
        ("./go", 1, "calls", "no", "Go"),
        ("./uring", 0, "calls", "partly", "io_uring"),
        ("./cut", 0, "loading", "partly", "cannot be read"),
    ] {
        let found = patient.diagnose("", program);
        found.expect(check, verdict, words);
        assert_eq!(found.status, status, "{program}");
    }
}

#[test]
fn its_word_on_a_privileged_program_is_the_loaders() {
    if !is_root("a setuid program is tried as another user") {
        return;
    }
    let patient = Patient::new();
    patient.run(
        "for name in setuid setgid capable effective; do cp /bin/cat $name; done
         chmod u+s setuid; chmod g+s setgid; setcap cap_net_raw=p capable
         setcap cap_net_raw=ep effective",
    );
    let user = patient.as_user("-all");
    for launcher in ["".into(), format!("{user} --no-new-privs"), user] {
        for (program, words) in [
            ("./setuid", "is setuid"),
            ("./setgid", "is setgid"),
            ("./capable", "has file capabilities"),
            ("./effective", "has file capabilities"),
        ] {
            let maps = patient.run(&format!("{launcher} ./accel run {program} /proc/self/maps"));
            let verdict = if maps.contains("libsockaccel") {
                "yes"
            } else {
                "no"
            };
            (patient.diagnose(&launcher, program)).expect("setuid", verdict, words);
        }
    }
}

#[test]
fn a_name_stays_text() {
    let patient = Patient::new();
    let program = patient.0.path("a\x1b[2J\u{9b}'");
    fs::write(&program, "#!/bin/sh\n").unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    let printed = patient.run("./accel doctor ./a?[[]*; ./accel doctor --json ./a?[[]*");
    assert!(
        printed.contains(r"a\u{1b}[2J") && printed.contains(r"a\u001b[2J"),
        "{printed}"
    );
    assert!(!printed.replace('\n', "").contains(char::is_control));
}

#[test]
fn it_attaches_binds_sends_and_makes_nothing() {
    let Some(patient) = Patient::with_interface() else {
        return;
    };
    let trace = patient.run(
        "ACCEL_STATS_DIR=new ACCEL_XDP=near strace -f -o trace ./accel doctor >printed; cat trace",
    );
    assert_says(
        &patient.run("cat printed"),
        "xdp yes shared mode, since the driver has no zero-copy",
    );
    for call in ["BPF_PROG_LOAD", "PACKET_QDISC_BYPASS", "TCP_REPAIR"] {
        assert!(trace.contains(call), "no {call} in\n{trace}");
    }
    for change in [
        "BPF_LINK_CREATE",
        "BPF_PROG_ATTACH",
        "RTM_SETLINK",
        "sa_family=AF_XDP",
        "sa_family=AF_INET",
        "O_CREAT",
        "O_WRONLY",
        "mkdir",
    ] {
        assert!(!trace.contains(change), "{change} in\n{trace}");
    }
}

#[test]
fn a_ring_that_it_promises_opens_and_is_in_the_way_only_of_another_guardian() {
    let Some(patient) = Patient::with_interface() else {
        return;
    };
    let found = patient.diagnose("", "near");
    let command = found.remedy("xdp", "off", "it can have");
    assert_eq!(found.status, 0);
    found.expect("verbs", "no", "RDMA device");
    found.expect("rdma", "no", "RDMA device");
    crate::copy_subject(&patient.0);
    patient.run("ip neighbour add 10.9.0.2 lladdr 02:00:00:00:00:02 dev near");
    let sender = format!("exec ./{command} ./subject datagrams");
    let sender = Process::start(&mut patient.shell(&sender));
    sender.await_state("get the ring", || {
        let stats = patient.0.stats();
        stats
            .sockets()
            .any(|socket| socket.path == "xdp")
            .then_some(())
    });
    (patient.diagnose("", "near")).expect("xdp", "off", "it can have");
    let elsewhere = patient.diagnose("env ACCEL_GUARDIAN_DIR=$PWD/elsewhere", "near");
    elsewhere.expect("xdp", "no", "foreign_xdp_program");
}

#[test]
fn the_capabilities_that_it_names_are_enough() {
    let Some(patient) = Patient::with_interface() else {
        return;
    };
    let as_user = |capabilities| patient.diagnose(&patient.as_user(capabilities), "near");
    let found = as_user("-all");
    found.expect(
        "xdp",
        "no",
        "AmbientCapabilities=CAP_NET_ADMIN CAP_NET_RAW CAP_BPF`",
    );
    found.expect("repair", "no", "AmbientCapabilities=CAP_NET_ADMIN`");
    assert_eq!(found.status, 1);
    as_user("+net_admin,+bpf").expect("xdp", "no", "AmbientCapabilities=CAP_NET_RAW`");
    let found = as_user(XDP_CAPABILITIES);
    found.expect("xdp", "off", "it can have");
    found.expect("repair", "yes", "");
}

#[test]
fn a_user_namespace_is_named_as_the_cause() {
    let Some(patient) = Patient::with_interface() else {
        return;
    };
    let found = patient.diagnose("unshare --map-root-user", "near");
    found.expect("xdp", "no", "user namespace");
    found.expect("local", "yes", "");
    found.expect("users", "partly", "PrivateUsers=no");
    (patient.diagnose("unshare --user", "lo")).expect("local", "no", "unmapped");
}

#[test]
fn each_fix_for_the_network_ends_its_complaint() {
    let Some(patient) = Patient::with_interface() else {
        return;
    };
    for (harm, check, verdict, words) in [
        ("ip link set near down", "xdp", "no", "link_down"),
        (
            "echo 1 >/proc/sys/net/ipv4/tcp_ecn",
            "ecn",
            "partly",
            "tcp_feature",
        ),
    ] {
        patient.run(harm);
        patient.run(&patient.diagnose("", "near").remedy(check, verdict, words));
        let after = patient.diagnose("", "near");
        assert_ne!(
            after.find(check).map(|check| &check["verdict"]),
            Some(&verdict.into())
        );
    }
}

#[test]
fn connection_tracking_is_no_complaint_and_lending_is_named() {
    let Some(patient) = Patient::with_interface() else {
        return;
    };
    patient.run(
        "nft 'add table ip t; add chain ip t c { type filter hook output priority 0; }; \
         add rule ip t c ct state invalid drop'
         bash -c 'echo >/dev/udp/127.0.0.1/9'",
    );
    let found = patient.diagnose("", "near");
    found.expect("conntrack", "yes", "under NAT");
    found.expect("lending", "yes", "ACCEL_TRUST_UNPRIVILEGED=1");
}

#[test]
fn only_so_many_interfaces_are_tried_and_the_likeliest_first() {
    let Some(patient) = Patient::with_interface() else {
        return;
    };
    patient.run("seq 10 | sed 's/.*/link add type veth/' | ip -batch -");
    let found = patient.diagnose("", "");
    assert_eq!(found.json["untried_interfaces"], 6);
    let names = [1, 2].map(|position| &found.json["sections"][position]["name"]);
    assert!(names.contains(&&"near".into()) && names.contains(&&"far".into()));
}

#[test]
fn a_verbs_device_is_asked_for_a_queue_pair_and_gets_no_rule() {
    let Some(patient) = Patient::with_interface() else {
        return;
    };
    let model = format!(
        "LD_LIBRARY_PATH='{}' MODEL_NIC_INTERFACE=near",
        MODEL_NIC.display()
    );
    let with = |settings| patient.diagnose(&format!("{model} {settings}"), "near");
    with("ACCEL_VERBS=near MODEL_NIC_REPORT=counts").expect("verbs", "yes", "");
    for count in ["rules_created 0", " sent 0", "contexts_closed 1"] {
        assert_says(&patient.run("cat counts"), count);
    }
    with("ACCEL_VERBS=off").expect("verbs", "off", "accel run --verbs near");
    with("ACCEL_VERBS=near ACCEL_XDP=near").expect("verbs", "off", "out of `ACCEL_XDP`");
    with("MODEL_NIC_REFUSE=raw-qp").expect("verbs", "no", "no_raw_packets");
    with("MODEL_NIC_REFUSE=raw-qp-permission").expect("verbs", "no", "/dev/infiniband");
    with("MODEL_NIC_REFUSE=memory=4096").expect("verbs", "no", "memlock_limit");
}

#[test]
fn an_ipoib_interface_can_have_verbs_but_not_xdp() {
    if can_use_nic_rings() {
        let directory = tempfile::tempdir().unwrap();
        let mut command = ring_hosts("model_ipoib", &directory);
        let printed = Process::run(command.arg(accel()).args(["doctor", "host0"])).stdout;
        for words in ["(IPoIB, MTU", "xdp no it takes an Ethernet", "verbs yes"] {
            assert_says(&printed, words);
        }
    }
}

#[test]
fn it_survives_a_filter_and_names_what_that_forbids() {
    const BPF: i64 = 321;
    const MEMFD_CREATE: i64 = 319;
    const AF_NETLINK: i64 = 16;
    let patient = Patient::new();
    patient.run("ip link add near type veth peer name far");
    let confined = |action, call, family, subject| {
        let confine = c_program("confine");
        patient.diagnose(
            &format!("'{}' {action} {call} {family}", confine.display()),
            subject,
        )
    };
    let free = confined("kill", -1, -1, "");
    assert!(
        free.status == 0 && free.find("sandbox").is_none(),
        "{:#}",
        free.json
    );
    for action in ["refuse", "kill"] {
        for subject in ["", "lo", "near", "sh"] {
            let found = confined(action, -1, AF_NETLINK, subject);
            let line = found.remedy("sandbox", "no", "forbids AF_NETLINK, which");
            assert_eq!(
                (&*line, found.status),
                ("RestrictAddressFamilies=AF_NETLINK", 1)
            );
        }
        let found = confined(action, MEMFD_CREATE, -1, "lo");
        found.expect("sandbox", "no", "`SystemCallFilter=memfd_create`");
        assert_eq!(found.status, 1);
        let found = confined(action, BPF, -1, "");
        found.expect(
            "sandbox",
            "partly",
            "forbids bpf, which only the other rings use",
        );
        found.expect("local", "yes", "");
    }
}

#[test]
fn a_read_only_root_without_capabilities_lacks_only_the_counters() {
    if !is_root("it mounts in a namespace of its own") {
        return;
    }
    let patient = Patient::new();
    let launcher = format!(
        "env -u ACCEL_STATS_DIR unshare --mount sh -ec 'mount -o remount,bind,ro /
         mount -t tmpfs -o ro none /dev/shm; exec \"$@\"' sh {} --bounding-set=-all",
        patient.as_user("-all")
    );
    let found = patient.diagnose(&launcher, "");
    found.expect("stats", "no", "Read-only");
    found.expect("local", "yes", "TCP and UDP");
    assert_eq!(found.status, 0);
}

#[test]
fn a_server_that_has_dropped_the_library_is_told_from_the_rest() {
    let patient = Patient::new();
    crate::copy_subject(&patient.0);
    let servers = [
        "exec ./accel run ./subject listen end",
        "exec ./subject listen end",
        "exec ./accel run sh -c 'env -i ./subject listen end; true'",
    ]
    .map(|script| Process::start(&mut patient.shell(script)));
    servers
        .iter()
        .for_each(|server| crate::await_step(server, "end"));
    let [with, without, parent] = servers.each_ref().map(Process::id);
    for (subject, verdict) in [("", "off"), ("subject", "no")] {
        let found = patient.diagnose("", subject);
        found.expect("lost", "no", &format!("descends from pid {parent},"));
        found.expect(
            "servers",
            verdict,
            &format!("without the library: subject (pid {without})\""),
        );
        let listed = format!("with the library: subject (pid {with})\"");
        assert!(found.json.to_string().contains(&listed), "{:#}", found.json);
    }
    assert!(patient.diagnose("", "cat").find("servers").is_none());
}

#[test]
fn it_says_whether_a_container_can_reach_the_guardian() {
    if !is_root("the guardian's service loads eBPF programs") {
        return;
    }
    let patient = Patient::new();
    let container = format!("unshare --net {}", patient.as_user("-all"));
    let diagnose = || patient.diagnose(&container, "lo");
    diagnose().expect("guardian", "off", "there is no");
    patient.run("mkdir -m 755 guardian");
    diagnose().expect("guardian", "no", "No such file");
    let service =
        Process::start(&mut patient.shell("exec ./accel guardian --listen $PWD/guardian"));
    service.await_state("be reached", || {
        (diagnose().find("guardian")?["verdict"] == "yes").then_some(())
    });
    patient.run("chmod 700 guardian");
    diagnose().expect("guardian", "no", "Permission denied");
}
