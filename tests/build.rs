//! Builds the C scenarios, and writes a `scenario!` line for each, in a module for its file.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const FOLDERS: [&str; 6] = [
    "tcp",
    "tcp_nic",
    "udp",
    "sequences",
    "bad_partner",
    "containers",
];

fn main() {
    for input in FOLDERS.iter().chain(&["support", "Makefile"]) {
        println!("cargo::rerun-if-changed={input}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    // It is TARGET/PROFILE/build/PACKAGE/out.
    let target = out.ancestors().nth(4).unwrap();
    let mut build = Command::new("./build.sh");
    let status = build.arg("all").env("CARGO_TARGET_DIR", target).status();
    assert!(status.unwrap().success(), "the C does not build");

    for folder in FOLDERS {
        let list = fs::read_to_string(target.join(format!("c/{folder}.list"))).unwrap();
        fs::write(out.join(format!("{folder}.rs")), tests_in(folder, &list)).unwrap();
    }
}

/// A line of `list` is `FOLDER/NAME FILE FLAG...`, as support/registry.c prints it.
fn tests_in(folder: &str, list: &str) -> String {
    let mut modules = BTreeMap::<_, String>::new();
    let prefix = format!("{folder}/");
    for line in list.lines().filter_map(|line| line.strip_prefix(&prefix)) {
        let mut words = line.split(' ');
        let (name, file) = (words.next().unwrap(), words.next().unwrap());
        // soft-roce.sh runs the rdma ring, real-drivers.sh the drivers, and scenario.sh acts on the others.
        let mut rings: Vec<_> = words
            .filter(|flag| {
                ![
                    "rdma",
                    "rdma_threads",
                    "bare_preload",
                    "needs_root",
                    "heals",
                    "trusted",
                    "drivers",
                ]
                .contains(flag)
            })
            .collect();
        // It runs on request.
        if rings.is_empty() {
            continue;
        }
        if rings
            .iter()
            .any(|ring| !ring.starts_with("local") && !ring.starts_with("containers"))
        {
            rings.push("linux");
        }
        let rings = rings.join(" ");
        *modules.entry(file).or_default() +=
            &format!("sockaccel_tests::scenario!(crate::check, {name}: {rings});\n");
    }
    let module = |(file, tests)| format!("mod {file} {{\n{tests}}}\n");
    modules.into_iter().map(module).collect()
}
