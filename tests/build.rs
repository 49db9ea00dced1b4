//! Compiles the C scenarios into one program, and lists a test for each.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=scenarios");
    println!("cargo::rerun-if-env-changed=CI");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    let topics = sources_in("scenarios");

    let status = Command::new("cc")
        .args(["-O1", "-g", "-pthread", "-Wall", "-Wextra"])
        .args(env::var_os("CI").map(|_| "-Werror"))
        .args(&topics)
        .args(sources_in("scenarios/support"))
        .arg("-o")
        .arg(out.join("scenarios"))
        .status()
        .expect("cannot run cc");
    assert!(status.success(), "the scenarios do not compile");

    let tests: String = topics.iter().map(|topic| tests_of(topic)).collect();
    fs::write(out.join("scenario_tests.rs"), tests).unwrap();
}

fn sources_in(directory: &str) -> Vec<PathBuf> {
    fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "c"))
        .collect()
}

fn tests_of(topic: &Path) -> String {
    let source = fs::read_to_string(topic).unwrap();
    let tests: String = source
        .lines()
        .filter_map(|line| {
            let (kind, rest) = line.split_once('(')?;
            let layouts = match kind {
                "SCENARIO" => "processes threads",
                "PROCESS_SCENARIO" => "processes",
                _ => return None,
            };
            let name = rest.split_once(')')?.0;
            Some(format!("scenario!({name}: {layouts});\n"))
        })
        .collect();
    let module = topic.file_stem().unwrap().display();
    format!("mod {module} {{\n{tests}}}\n")
}
