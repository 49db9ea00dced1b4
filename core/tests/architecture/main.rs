//! Rules for which file may import which.

mod imports;

use std::collections::BTreeSet;

use imports::Graph;

const LARGEST_CIRCLE: usize = 5;

/// TEMPORARY: circles through these are tolerated until the socket layer has been rewritten.
const TOLERATED: [&str; 4] = [
    "shim/src/",
    "core/src/socket/",
    "core/src/wait/",
    "core/src/ring/channel.rs",
];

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
        let is_tolerated =
            (circle.iter()).any(|file| TOLERATED.iter().any(|path| file.starts_with(path)));
        if circle.len() > LARGEST_CIRCLE && !is_tolerated {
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

/// A graph with no edges would pass the tests above.
#[test]
fn imports_are_followed_through_re_exports_and_across_crates() {
    let graph = imports::graph();
    assert!(graph["core/src/ring/steering.rs"].contains("core/src/proto/flow_key.rs"));
    assert!(graph["tools/src/guardian/session.rs"].contains("core/src/guardian/repair.rs"));
    assert!(!graph.contains_key("core/src/ring/tests/fake.rs"));
}
