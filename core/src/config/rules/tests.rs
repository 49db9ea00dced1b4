use std::ffi::OsStr;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::fs::{CWD, FileType, Mode};

use super::Role::*;
use super::*;

type Loaded = Result<(Rules, Vec<(Level, String)>), String>;

const SAMPLE: &str = "\
# Market data
application-id feed-* prod
use vma udp_receiver 239.10.0.0/16:30000-30099
use os  udp_receiver *:*
use vma tcp_client   192.0.2.0/24:7001:*:*
application-id * *
use os  udp_connect  *:53
";

fn load_for(source: Source<'_>, program: &str, id: Option<&str>) -> Loaded {
    let program = OsStr::new(program);
    let mut rules = Rules::default();
    let notes = rules.append(source, Application { program, id });
    Ok((rules, notes.map_err(|error| error.to_string())?))
}

fn load(source: Source<'_>) -> Loaded {
    load_for(source, "feed-a", Some("prod"))
}

fn inline(text: &str) -> Loaded {
    load(Source::Inline(text))
}

fn file(contents: impl AsRef<[u8]>) -> Loaded {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    load(named(file.path()))
        .map_err(|message| message.replace(&format!("{:?}", file.path()), "FILE"))
}

fn accelerates(rules: &Rules, role: Role, local: &str, remote: &str) -> bool {
    let remote = (!remote.is_empty()).then(|| remote.parse().unwrap());
    let local = local.parse().unwrap();
    rules.accelerates(
        &[role],
        Ends {
            bound: local,
            local,
            remote,
            is_volunteered: false,
        },
    )
}

#[test]
fn endpoints_match_addresses() {
    for (endpoint, address, matches) in [
        ("*:*", "[2001:db8::1]:1", true),
        ("*:80", "192.0.2.1:80", true),
        ("*:80", "192.0.2.1:81", false),
        ("*:80-90", "192.0.2.1:79", false),
        ("*:80-90", "192.0.2.1:80", true),
        ("*:80-90", "192.0.2.1:90", true),
        ("*:80-90", "192.0.2.1:91", false),
        ("192.0.2.1:*", "192.0.2.1:1", true),
        ("192.0.2.1:*", "192.0.2.2:1", false),
        ("192.0.2.1:*", "[::ffff:192.0.2.1]:1", true),
        ("192.0.2.9/25:*", "192.0.2.127:1", true),
        ("192.0.2.9/25:*", "192.0.2.128:1", false),
        ("192.0.2.0 / 24 : 1 - 2", "[::ffff:192.0.2.7]:2", true),
        ("0.0.0.0/0:*", "192.0.2.1:1", true),
        ("0.0.0.0/0:*", "[::1]:1", false),
        ("[::]/0:*", "[2001:db8::1]:1", true),
        ("[::]/0:*", "[::ffff:192.0.2.1]:1", false),
        ("[::1]:80", "[::1]:80", true),
        ("[::1]:80", "127.0.0.1:80", false),
        ("[2001:DB8::]/32:*", "[2001:db8:ffff::1]:1", true),
        ("[2001:db8::]/32:*", "[2001:db9::1]:1", false),
        ("[::ffff:192.0.2.1]:*", "192.0.2.1:1", true),
        ("[::ffff:192.0.2.0]/120:*", "192.0.2.255:1", true),
        ("[::ffff:192.0.2.0]/120:*", "192.0.3.0:1", false),
        ("0.0.0.0:80", "192.0.2.1:80", true),
        ("[::]:80", "192.0.2.1:80", true),
        ("0.0.0.0/32:80", "192.0.2.1:80", false),
    ] {
        let (rules, _) = inline(&format!("use kernel tcp_server {endpoint}")).unwrap();
        let matched = !accelerates(&rules, TcpServer, address, "");
        assert_eq!(matched, matches, "{endpoint} {address}");
    }
}

#[test]
fn each_role_looks_at_its_own_ends() {
    let (one, two) = ("192.0.2.1:1", "192.0.2.2:2");
    for (rule, role, local, remote, matches) in [
        ("tcp_server *:1", TcpServer, one, two, true),
        ("tcp_server *:2", TcpServer, one, two, false),
        ("tcp_server *:*", TcpClient, one, two, false),
        ("tcp_client *:2", TcpClient, one, two, true),
        ("tcp_client *:1", TcpClient, one, two, false),
        ("tcp_client *:2:*:1", TcpClient, one, two, true),
        ("tcp_client *:2:*:3", TcpClient, one, two, false),
        ("tcp_client *:2:[::1]:1", TcpClient, "[::1]:1", two, true),
        ("tcp_client 0.0.0.0:2", TcpClient, one, two, false),
        ("udp_receiver *:1", UdpReceiver, one, "", true),
        ("udp_sender *:2", UdpSender, one, two, true),
        ("udp_sender *:2", UdpSender, one, "", false),
        ("udp_sender *:*", UdpSender, one, "", true),
        ("udp_connect *:2:*:1", UdpConnect, one, two, true),
        ("udp_connect *:1:*:2", UdpConnect, one, two, false),
    ] {
        let (rules, _) = inline(&format!("use os {rule}")).unwrap();
        let matched = !accelerates(&rules, role, local, remote);
        assert_eq!(matched, matches, "{rule}");
    }
}

#[test]
fn the_first_matching_rule_of_the_first_matching_block_decides() {
    let (rules, notes) = file(SAMPLE).unwrap();
    assert!(accelerates(&rules, UdpReceiver, "239.10.1.1:30000", ""));
    assert!(!accelerates(&rules, UdpReceiver, "239.11.1.1:30000", ""));
    assert!(accelerates(&rules, UdpConnect, "[::1]:1", "[::1]:53"));
    assert_eq!(notes, []);
}

#[test]
fn any_role_of_a_flow_keeps_it_on_the_kernel_and_a_wildcard_has_every_address() {
    let ends = Ends {
        bound: "0.0.0.0:1".parse().unwrap(),
        local: "192.0.2.1:1".parse().unwrap(),
        remote: "192.0.2.2:2".parse().ok(),
        is_volunteered: false,
    };
    for (text, needs_a_match, accelerates) in [
        ("use os udp_receiver *:*", false, false),
        (
            "use vma udp_connect *:*; use os udp_receiver *:1",
            false,
            false,
        ),
        (
            "use vma udp_receiver *:*; use os udp_connect *:2",
            false,
            false,
        ),
        ("use os udp_receiver 192.0.2.1:1", false, false),
        ("use os udp_receiver 0.0.0.0:1", false, false),
        ("use os udp_receiver 192.0.2.9:1", false, true),
        ("use os udp_sender *:*", false, true),
        ("use vma udp_connect *:*", true, true),
        ("use vma udp_receiver *:*", true, true),
        ("use vma udp_sender *:*", true, false),
    ] {
        let rules = Rules {
            needs_a_match,
            ..inline(text).unwrap().0
        };
        assert_eq!(
            rules.accelerates(&[UdpReceiver, UdpConnect], ends),
            accelerates,
            "{text}"
        );
    }
}

#[test]
fn the_manuals_example_loads() {
    let page = include_str!("../../../../docs/rules.md");
    let example = page.split("```").find_map(|part| part.strip_prefix("conf"));
    let (rules, notes) = file(example.unwrap()).unwrap();
    assert!(accelerates(&rules, TcpClient, "[::]:1", "192.0.2.1:7001"));
    assert!(!accelerates(&rules, TcpClient, "[::]:1", "192.0.2.1:7002"));
    assert_eq!(notes, []);
}

#[test]
fn headings_match_programs_and_ids() {
    for (heading, program, id, matches) in [
        ("* *", "", None, true),
        ("feed-* *", "feed-a", Some("prod"), true),
        ("feed-* *", "myfeed-a", None, false),
        ("feed-[ab]? *", "feed-b1", None, true),
        ("feed *", "Feed", None, false),
        ("feed prod", "feed", Some("prod"), true),
        ("feed prod", "feed", Some("*"), true),
        ("feed prod", "feed", Some("test"), false),
        ("feed prod", "feed", None, false),
    ] {
        let text = format!("application-id {heading}; use os tcp_server *:*");
        let (rules, _) = load_for(Source::Inline(&text), program, id).unwrap();
        assert_eq!(
            !rules.list.is_empty(),
            matches,
            "{heading} {program} {id:?}"
        );
    }
}

#[test]
fn a_hidden_block_gets_a_warning() {
    let warning = "ACCEL_RULES, rule 2: this block can never apply: \
                   the block that starts at rule 1 always matches first";
    for (first, second, hidden) in [
        ("use os tcp_server *:1", "a b", true),
        ("application-id * *", "a* b", true),
        ("application-id a* b", "a* b", true),
        ("application-id a* *", "ab c", true),
        ("application-id a? *", "a* c", false),
        ("application-id a b", "a *", false),
        ("application-id a *", "* *", false),
    ] {
        let (_, notes) = inline(&format!("{first}; application-id {second}")).unwrap();
        let expected = Vec::from_iter(hidden.then(|| (Level::Warn, warning.to_owned())));
        assert_eq!(notes, expected, "{first}; {second}");
    }
    let (_, notes) = file("application-id * *\n".repeat(1000)).unwrap();
    assert_eq!(notes.len(), MAX_WARNINGS);
}

#[test]
fn log_lines_get_one_note() {
    let (rules, notes) = inline(";log min-level 9;log destination stderr").unwrap();
    let note = "ACCEL_RULES, rule 2: log lines are ignored; set ACCEL_LOG instead";
    assert_eq!(rules, Rules::default());
    assert_eq!(notes, [(Level::Info, note.to_owned())]);
}

#[test]
fn files_as_people_save_them_mean_the_same() {
    let clean = file(SAMPLE).unwrap();
    assert_eq!(clean.0.list.len(), 3);
    for saved in [
        SAMPLE.replace('\n', "\r\n"),
        SAMPLE.replace('\n', "\r"),
        SAMPLE.replace('\n', " \n\n\t\n  "),
        SAMPLE.replace('\n', "# why; not\n"),
        SAMPLE.replace(' ', "\t"),
        SAMPLE.replace(' ', "\u{a0}"),
        SAMPLE.replace("vma", "accel").replace("os", "kernel"),
        SAMPLE.to_uppercase().replace("FEED-* PROD", "feed-* prod"),
        SAMPLE.trim_end().to_owned(),
        format!("\u{feff}{SAMPLE}"),
    ] {
        assert_eq!(file(&saved).as_ref(), Ok(&clean), "{saved:?}");
    }
    assert_eq!(
        file([b"# caf\xe9\n", SAMPLE.as_bytes()].concat()),
        Ok(clean)
    );
}

#[test]
fn version_1_is_the_default_and_a_later_one_is_refused() {
    assert_eq!(file(format!("Version 1 # ours\n{SAMPLE}")), file(SAMPLE));
    assert_eq!(
        file("# new\nversion 2\nsyntax of the future").unwrap_err(),
        "FILE, line 2: version 2 needs a newer sockaccel; this one reads version 1"
    );
}

#[test]
fn what_libvma_passes_over_gets_a_warning() {
    let text = "VMA_RX_POLL=-1\nexport A = b\nuse sdp tcp_server *:1\nuse os tcp_server *:1:*:2\n\
                use xlio tcp_server *:2:*:*\nuse * tcp_client *:*";
    let (blocks, remarks) = super::parse(Source::Inline(""), text).unwrap();
    assert_eq!(
        (blocks[0].rules.len(), remarks.len()),
        (3, 4),
        "{remarks:?}"
    );
}

#[test]
fn a_bad_line_is_named_with_its_cause() {
    for (line, cause) in [
        ("uses os", r#"application-id or version, found "uses""#),
        ("version", "a version number, such as 1, found nothing"),
        ("version 0", "a version number"),
        ("version 1.5", "a version number"),
        ("\x1b[2J", r#"found "\u{1b}[2J""#),
        ("; use os tcp_server *:1", r#"found ";""#),
        ("#\0 \0", "not UTF-8 text"),
        ("application-id feed", "a program and an id"),
        ("application-id a b c", "a program and an id"),
        ("application-id /bin/feed *", "without its directory"),
        ("use", "accel, kernel, vma or os, found nothing"),
        ("use os tcp *:*", r#"udp_connect, found "tcp""#),
        ("use os tcp_server", "such as *:80, found nothing"),
        ("use os tcp_server 80", "ADDRESS:PORT"),
        ("use os tcp_server [::1]", "ADDRESS:PORT"),
        ("use os tcp_server ::1:80", "in brackets"),
        ("use os tcp_server [192.0.2.1]:80", "in brackets"),
        ("use os tcp_server localhost:80", r#"found "localhost""#),
        ("use os tcp_server 192.0.2.256:80", "an IPv4 address"),
        ("use os tcp_server 192.0.2.0/33:80", "from 0 to 32"),
        ("use os tcp_server [::]/129:80", "from 0 to 128"),
        ("use os tcp_server *:65536", "from 0 to 65535"),
        ("use os tcp_server *:80 90", r#"found "80 90""#),
        ("use os tcp_server *:80-", r#"found "80-""#),
        ("use os tcp_server *:90-80", "runs backwards"),
        ("use os tcp_client *:1:", "ADDRESS:PORT"),
        ("use os tcp_client *:1:*:2:*:3", "at most two endpoints"),
    ] {
        let message = file(format!("application-id other *\r\n\r\n{line}")).unwrap_err();
        assert!(message.starts_with("FILE, line 3: "), "{message}");
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn limits_are_exact() {
    let rules = |count| file("use os tcp_server *:1\n".repeat(count));
    assert_eq!(rules(10_000).unwrap().0.list.len(), 10_000);
    let too_many = "FILE, line 10001: more than 10000 rules";
    assert_eq!(rules(10_001).unwrap_err(), too_many);

    assert!(file("#".repeat(1 << 20)).is_ok());
    let too_large = "ACCEL_CONFIG_FILE: cannot read FILE: it is larger than 1 MiB";
    assert_eq!(file("#".repeat((1 << 20) + 1)).unwrap_err(), too_large);
}

#[test]
fn only_a_regular_file_is_read() {
    let directory = tempfile::tempdir().unwrap();
    let fifo = directory.path().join("fifo");
    rustix::fs::mknodat(CWD, &fifo, FileType::Fifo, Mode::RWXU, 0).unwrap();
    for (path, cause) in [
        (&*fifo, "not a regular file"),
        (directory.path(), "not a regular file"),
        (Path::new("/dev/zero"), "not a regular file"),
        (&directory.path().join("absent"), "No such file"),
    ] {
        let message = load(named(path)).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Damage to valid rules reaches deeper into the parser than random text does.
    #[test]
    fn damaged_rules_load_or_get_one_short_line(
        edits in prop::collection::vec(
            (any::<prop::sample::Index>(), 0..4usize, r"[\]\[:/*#;0-9 \n-]{0,3}|(?s).{0,80}"),
            1..4,
        )
    ) {
        let valid = format!("{SAMPLE}use os tcp_client [2001:db8::]/32:1-2:[::1]:*");
        let mut text: Vec<char> = valid.chars().collect();
        for (at, removed, inserted) in edits {
            let at = at.index(text.len());
            text.splice(at..text.len().min(at + removed), inserted.chars());
        }
        if let Err(message) = inline(&String::from_iter(text)) {
            prop_assert!(message.starts_with("ACCEL_RULES, rule "));
            prop_assert!(message.len() < 800 && !message.contains(char::is_control));
        }
    }
}

fn named(path: &Path) -> Source<'_> {
    let named_by = "ACCEL_CONFIG_FILE";
    Source::File { path, named_by }
}
