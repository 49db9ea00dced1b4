//! Rules for which file may import which, and what it may call.

mod imports;

use std::collections::BTreeSet;
use std::fs;

use imports::{Graph, WORKSPACE};

const LARGEST_CIRCLE: usize = 5;

fn reachable<'a>(graph: &'a Graph, start: &'a str) -> BTreeSet<&'a str> {
    let (mut seen, mut next) = (BTreeSet::new(), vec![start]);
    while let Some(file) = next.pop() {
        if seen.insert(file) {
            next.extend(graph[file].iter().map(String::as_str));
        }
    }
    seen
}

/// The strongly connected components.
fn circles(graph: &Graph) -> BTreeSet<BTreeSet<&str>> {
    let reach: Vec<_> = (graph.keys())
        .map(|file| (file.as_str(), reachable(graph, file)))
        .collect();
    let circle = |(file, ahead): &(&str, BTreeSet<&str>)| {
        let others = reach
            .iter()
            .filter(|(other, back)| ahead.contains(other) && back.contains(file));
        others.map(|&(other, _)| other).collect()
    };
    reach.iter().map(circle).collect()
}

#[test]
fn no_circle_of_imports_spans_more_than_five_files() {
    let (graph, mut report) = (imports::graph(), String::new());
    for circle in circles(&graph) {
        if circle.len() > LARGEST_CIRCLE {
            report += &format!("\n{} files import each other:\n", circle.len());
            for &file in &circle {
                let within = graph[file].iter().filter(|to| circle.contains(to.as_str()));
                report += &format!("  {file} -> {:?}\n", Vec::from_iter(within));
            }
        }
    }
    assert!(report.is_empty(), "{report}");
}

#[test]
fn proto_imports_nothing_of_ours() {
    let is_proto = |file: &str| file.starts_with("core/src/proto/");
    for (file, imported) in imports::graph().iter().filter(|(file, _)| is_proto(file)) {
        let outside = Vec::from_iter(imported.iter().filter(|to| !is_proto(to)));
        assert!(outside.is_empty(), "{file} imports {outside:?}");
    }
}

/// The product's lines under `folder` that contain any of `words`.
fn lines_with(folder: &str, words: &[&str]) -> Vec<String> {
    let mut files = Vec::from_iter(imports::graph().into_keys());
    files.retain(|file| file.starts_with(folder));
    assert!(!files.is_empty(), "{folder} has moved");
    let matches = |file: &String| {
        let text = fs::read_to_string(format!("{WORKSPACE}/{file}")).unwrap();
        let lines = (text.lines()).filter(|line| words.iter().any(|word| line.contains(word)));
        Vec::from_iter(lines.map(|line| format!("{file}: {line}")))
    };
    files.iter().flat_map(matches).collect()
}

#[test]
fn the_handover_reads_no_clock_and_makes_no_system_call() {
    let words = [
        "::now",
        "elapsed",
        "last_tick",
        "Instant",
        "libc",
        "rustix",
        "sys::",
    ];
    let mut found = lines_with("core/src/handover/", &words);
    found.retain(|line| !line.ends_with("::Moment;") && !line.ends_with("::Errno;"));
    assert!(found.is_empty(), "{found:#?}");
}

/// Every sleep is in one of these files, and is made with no socket locked.
#[test]
fn nothing_sleeps_on_behalf_of_a_locked_socket() {
    let words = [
        "await_condition(",
        "sys::pause(",
        "::sleep(",
        "await_readable(",
        "futex::wait(",
        "block_on(",
    ];
    let sleepers = [
        "sys/",
        "wait/",
        "shm/futex_wait.rs",
        // These give the socket's lock up first.
        "fd/pool.rs",
        "call/slow_path.rs",
        "call/descriptors.rs",
        "call/extras.rs",
        // The service thread, and the rings that only it opens and closes.
        "service/",
        "guardian/lease.rs",
        "ring/xdp/attachment.rs",
        "ring/xdp/zero_copy/",
        "ring/verbs/device.rs",
        "ring/verbs/sender.rs",
        "ring/verbs/ipoib/directory.rs",
        "ring/verbs/ipoib/mod.rs",
        // A change of credentials or of the sandbox, an exit, and `accel doctor`.
        "call/guest.rs",
        "call/credentials.rs",
        "ring/nic/registry.rs",
        "guardian/blocking.rs",
        "ring/rdma/exit.rs",
        "socket/stream/orphan.rs",
        "stats/reporter.rs",
        "ring/rdma/probe.rs",
        // Only the guardian runs it.
        "socket/stream/estate.rs",
    ];
    let mut found = lines_with("core/src/", &words);
    found.retain(|line| !(sleepers.iter()).any(|it| line.starts_with(&format!("core/src/{it}"))));
    assert!(found.is_empty(), "{found:#?}");
}

/// std calls the clock_gettime that the program has, and libfaketime's can stand still.
#[test]
fn time_comes_from_libcs_own_clock() {
    let found = lines_with("core/src/", &["Instant", "SystemTime::now"]);
    assert!(found.is_empty(), "{found:#?}");
}

/// A graph with no edges would pass the tests above.
#[test]
fn imports_are_followed_through_re_exports_and_across_crates() {
    let graph = imports::graph();
    assert!(graph["core/src/ring/steering.rs"].contains("core/src/proto/flow_key.rs"));
    assert!(graph["tools/src/guardian/session.rs"].contains("core/src/guardian/repair.rs"));
    assert!(!graph.contains_key("core/src/ring/tests/fake.rs"));
}
