//! Compiles each suite of C scenarios into one program, and lists a test for each scenario.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The macros that start a scenario, each with the ways in which such a scenario runs.
type Kinds = [(&'static str, &'static str)];

const LOOPBACK_KINDS: &Kinds = &[
    ("SCENARIO", "processes threads"),
    ("PROCESS_SCENARIO", "processes"),
    ("SWEEP_SCENARIO", "processes"),
    ("LOOPBACK_SCENARIO", "processes threads"),
    ("LOOPBACK_PROCESS_SCENARIO", "processes"),
];

const STREAM_KINDS: &Kinds = &[
    ("SCENARIO", "xdp model"),
    ("PROCESS_SCENARIO", "xdp model"),
    ("SWEEP_SCENARIO", "xdp"),
    ("NIC_SCENARIO", "xdp xdp_four_queues model"),
    ("XDP_SCENARIO", "xdp"),
    ("MODEL_SCENARIO", "model"),
    ("IPOIB_SCENARIO", "model_ipoib"),
];

const UDP_KINDS: &Kinds = &[
    ("SCENARIO", "local xdp xdp_four_queues model"),
    ("NIC_SCENARIO", "xdp xdp_four_queues model"),
    ("LONG_NIC_SCENARIO", "xdp model"),
    ("XDP_SCENARIO", "xdp"),
    ("MODEL_SCENARIO", "model"),
    ("IPOIB_SCENARIO", "model_ipoib"),
];

const PARTNER_KINDS: &Kinds = &[("SCENARIO", "epoll threads")];

fn main() {
    println!("cargo::rerun-if-env-changed=CI");
    let support = sources_in("scenarios/support");
    build("scenarios", &["scenarios"], LOOPBACK_KINDS, &support);

    let mut support = sources_in("rings/support");
    support.extend(
        ["peer", "registry", "sets", "system", "tasks", "transcript"]
            .map(|name| format!("scenarios/support/{name}.c").into()),
    );
    // The peer is another run of the program, and is handed the addresses of functions.
    support.push("-no-pie".into());
    build("rings", &["rings"], UDP_KINDS, &support);

    support.push("scenarios/support/flow.c".into());
    let on_loopback = [&support[..], &["scenarios/support/loopback.c".into()]].concat();
    build("sequences", &["sequences"], &[], &on_loopback);
    let mut without_udp = on_loopback;
    without_udp.retain(|source| !source.starts_with("rings"));
    build("partners", &["partners"], PARTNER_KINDS, &without_udp);

    support.extend(sources_in("streams/support"));
    build("streams", &["scenarios", "streams"], STREAM_KINDS, &support);
}

fn build(suite: &str, folders: &[&str], kinds: &Kinds, more_arguments: &[PathBuf]) {
    println!("cargo::rerun-if-changed={suite}");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    let topics: Vec<_> = folders.iter().copied().flat_map(sources_in).collect();

    let status = Command::new("cc")
        .args(["-O1", "-g", "-pthread", "-Wall", "-Wextra"])
        .args(env::var_os("CI").map(|_| "-Werror"))
        .args(&topics)
        .args(more_arguments)
        .arg("-o")
        .arg(out.join(suite))
        .status()
        .expect("cannot run cc");
    assert!(status.success(), "{suite}/ does not compile");

    let tests: String = topics.iter().map(|topic| tests_of(topic, kinds)).collect();
    fs::write(out.join(format!("{suite}_tests.rs")), tests).unwrap();
}

fn sources_in(directory: &str) -> Vec<PathBuf> {
    fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "c"))
        .collect()
}

fn tests_of(topic: &Path, kinds: &Kinds) -> String {
    let source = fs::read_to_string(topic).unwrap();
    let tests: String = source
        .lines()
        .filter_map(|line| {
            let (kind, rest) = line.split_once('(')?;
            let (_, ways) = kinds.iter().find(|(name, _)| *name == kind)?;
            let name = rest.split_once(')')?.0;
            Some(format!("scenario!({name}: {ways});\n"))
        })
        .collect();
    let module = topic.file_stem().unwrap().display();
    format!("mod {module} {{\n{tests}}}\n")
}
