//! `accel config`.

use std::process::{Command, Output};

use serde_json::{Value, json};

fn config(variables: &[(&str, &str)], arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_accel"));
    command.env_clear().envs(variables.iter().copied());
    command.arg("config").args(arguments).output().unwrap()
}

fn check(rules: &str) -> (Option<i32>, String, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, rules).unwrap();
    let output = config(&[], &["--check", file.path().to_str().unwrap()]);
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code(),
        text(output.stdout),
        text(output.stderr),
    )
}

#[test]
fn each_value_shows_where_it_came_from() {
    let variables = [
        ("ACCEL_LOCAL", "0"),
        ("ACCEL_LOG", "info"),
        ("VMA_TRACELEVEL", "5"),
        ("VMA_SPEC", "15"),
        ("VMA_MTU", "9000"),
        ("VMA_RX_POLL", "1000"),
        ("ACCEL_SPIN_US", "5"),
        ("ACCEL_BORROW_AFTER", "3"),
    ];
    let output = config(&variables, &["--json", "--borrow-after", "7"]);
    let found: Value = serde_json::from_slice(&output.stdout).unwrap();
    for (name, value, source) in [
        ("ACCEL_ENABLE", "1", "default"),
        ("ACCEL_LOCAL", "0", "ACCEL_LOCAL"),
        ("ACCEL_LOG", "info", "ACCEL_LOG"),
        ("ACCEL_PROFILE", "latency", "VMA_SPEC"),
        ("ACCEL_TCP_NODELAY", "1", "VMA_SPEC"),
        ("ACCEL_BORROW_AFTER", "7", "--borrow-after"),
    ] {
        let row = json!({"name": name, "value": value, "source": source});
        assert!(
            found["settings"].as_array().unwrap().contains(&row),
            "{row}"
        );
    }
    let unused = found["without_effect"].as_array().unwrap().iter();
    let names: Vec<_> = unused
        .map(|unused| unused["name"].as_str().unwrap())
        .collect();
    assert_eq!(
        names,
        [
            "ACCEL_BORROW_AFTER",
            "VMA_MTU",
            "VMA_RX_POLL",
            "VMA_TRACELEVEL"
        ]
    );
}

#[test]
fn a_bad_value_fails_and_odd_text_stays_text() {
    let output = config(&[("ACCEL_RECEIVE_DEPTH", "0")], &[]);
    assert_eq!(output.status.code(), Some(2));
    assert!(
        output
            .stderr
            .starts_with(b"accel: ACCEL_RECEIVE_DEPTH: expected 1 to")
    );

    let output = config(
        &[("VMA_\x1b[2J", "1"), ("ACCEL_APPLICATION_ID", "\x1b[2J")],
        &[],
    );
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(
        (text.matches("\\u{1b}[2J").count(), text.contains('\x1b')),
        (2, false)
    );
}

#[test]
fn a_check_counts_rules_warns_and_names_the_bad_line() {
    let rules = "application-id * *\nuse os udp_connect *:53\napplication-id feed prod\n";
    let (status, output, errors) = check(rules);
    let blocks = "application-id * *: 1 rule(s)\napplication-id feed prod: 0 rule(s)\n";
    assert_eq!(
        (status, output),
        (Some(0), format!("{blocks}The file is valid.\n"))
    );
    assert!(
        errors.contains("line 3: this block can never apply"),
        "{errors}"
    );

    let (status, output, errors) = check(&format!("{rules}use os tcp_server *:99999"));
    assert_eq!((status, output.as_str()), (Some(2), ""));
    assert!(errors.contains("line 4: "), "{errors}");
}
