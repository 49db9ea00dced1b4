use std::ffi::OsStr;
use std::net::SocketAddr;
use std::time::Duration;

use log::Level;

use super::*;

type Variables<'a> = &'a [(&'a str, &'a str)];

pub(super) fn load_or_disable(variables: Variables<'_>) -> (Settings, Option<ConfigError>) {
    Settings::load_or_disable(OsStr::new("server"), |name| {
        let found = variables.iter().find(|(key, _)| *key == name);
        found.map(|(_, value)| value.into())
    })
}

pub(super) fn load(variables: Variables<'_>) -> Settings {
    let (settings, error) = load_or_disable(variables);
    assert_eq!(error, None);
    settings
}

pub(super) fn serves(settings: &Settings, port: u16) -> bool {
    let local = SocketAddr::from(([127, 0, 0, 1], port));
    let ends = Ends {
        bound: local,
        local,
        remote: None,
        is_volunteered: false,
    };
    settings.rules.accelerates(&[Role::TcpServer], ends)
}

#[test]
fn unset_and_empty_variables_give_the_defaults() {
    let defaults = Settings {
        enable: true,
        local: true,
        verbs: Verbs::Auto,
        xdp: Vec::new(),
        xdp_copy_only: false,
        rdma_key: None,
        borrow_after: 16,
        follows_port_history: true,
        borrow_bulk: false,
        unread_limit: Duration::from_millis(25),
        spin: Spin::Adaptive(Duration::from_micros(100)),
        receive_spin: Spin::Adaptive(Duration::from_micros(100)),
        service_cpus: Vec::new(),
        tcp_no_delay: false,
        tcp_quick_ack: false,
        multicast_loop: true,
        rings_per_interface: 1,
        queues: Queues {
            receive_depth: 4096,
            send_depth: 512,
            refill_batch: 64,
            signal_interval: 64,
            largest_inline: 204,
            uses_huge_pages: true,
        },
        rule_file: super::libvma::rule_file().map(Into::into),
        log_level: Some(Level::Warn),
        guardian_dir: Some("/run/sockaccel".into()),
        ..Settings::default()
    };
    let empty: Vec<_> = SETTINGS
        .iter()
        .map(|setting| (setting.name(), ""))
        .collect();
    assert_eq!(load(&[]), defaults);
    assert_eq!(load(&empty), defaults);
}

#[test]
fn each_variable_sets_its_field() {
    assert!(!load(&[("ACCEL_ENABLE", "0")]).enable);
    assert!(!load(&[("ACCEL_LOCAL", " 0\r")]).local);
    assert_eq!(load(&[("ACCEL_BORROW_AFTER", "0")]).borrow_after, 0);
    assert_eq!(load(&[("ACCEL_LOG", "off")]).log_level, None);
    assert_eq!(load(&[("ACCEL_LOG", "INFO")]).log_level, Some(Level::Info));
}

#[test]
fn a_spin_time_overrides_the_profile() {
    let micros = Duration::from_micros;
    for (profile, spin_us, spin) in [
        ("balanced", "", Spin::Adaptive(micros(100))),
        ("Latency", "", Spin::Forever),
        ("throughput", "", Spin::Adaptive(micros(200))),
        ("eco", "", Spin::Never),
        ("latency", "0", Spin::Never),
        ("latency", "adaptive", Spin::Adaptive(micros(100))),
        ("eco", "-1", Spin::Forever),
        ("", "50", Spin::Fixed(micros(50))),
    ] {
        let settings = load(&[("ACCEL_PROFILE", profile), ("ACCEL_SPIN_US", spin_us)]);
        assert_eq!(
            [settings.spin, settings.receive_spin],
            [spin; 2],
            "{profile} {spin_us}"
        );
    }
}

#[test]
fn paths_become_absolute() {
    let here = std::env::current_dir().unwrap();
    let settings = load(&[("ACCEL_LOG_FILE", "Log.%d"), ("ACCEL_STATS_DIR", "./s")]);
    assert_eq!(settings.log_file, Some(here.join("Log.%d")));
    assert_eq!(settings.stats_dir, Some(here.join("s")));
}

#[test]
fn a_bad_value_names_its_variable_and_range() {
    for (name, value) in [
        ("ACCEL_ENABLE", "2"),
        ("ACCEL_LOCAL", "\x1b[2J"),
        ("ACCEL_BORROW_AFTER", "-1"),
        ("ACCEL_BORROW_AFTER", "4294967296"),
        ("ACCEL_SPIN_US", "-2"),
        ("ACCEL_SPIN_US", "10us"),
        ("ACCEL_PROFILE", "fast"),
        ("ACCEL_LOG", "loud"),
        ("ACCEL_XDP", "eth0,"),
        ("ACCEL_XDP", "eth0 eth1"),
        ("ACCEL_XDP", "eth0:1"),
        ("ACCEL_XDP", "sixteen-letters!"),
        ("ACCEL_VERBS", "../eth0"),
        ("ACCEL_VERBS", ".."),
        ("ACCEL_XDP_MODE", "native"),
    ] {
        let range = SETTINGS.iter().find(|s| s.name() == name).unwrap().range;
        assert_eq!(
            load_or_disable(&[(name, value)]).1.unwrap().to_string(),
            format!("{name}: expected {range}, found {value:?}")
        );
    }
}

#[test]
fn an_error_disables_but_keeps_the_places_to_report_to() {
    let disabled = Settings {
        enable: false,
        log_file: Some("/log".into()),
        stats_dir: Some("/stats".into()),
        ..Settings::from_variables(|_| None).0
    };
    for bad in [("ACCEL_LOCAL", "x"), ("ACCEL_RULES", "x")] {
        let (settings, error) = load_or_disable(&[
            bad,
            ("ACCEL_BORROW_AFTER", "3"),
            ("ACCEL_LOG_FILE", "/log"),
            ("ACCEL_STATS_DIR", "/stats"),
        ]);
        assert!(error.unwrap().to_string().starts_with(bad.0));
        assert_eq!(settings, disabled);
    }
}

#[test]
fn our_application_id_wins_over_libvmas() {
    let rules = "application-id server prod; use os tcp_server *:80";
    for (ours, libvmas, block_applies) in [
        ("", "", false),
        ("prod", "", true),
        ("", "prod", true),
        ("test", "prod", false),
    ] {
        let settings = load(&[
            ("ACCEL_RULES", rules),
            ("ACCEL_APPLICATION_ID", ours),
            ("VMA_APPLICATION_ID", libvmas),
        ]);
        assert_eq!(!serves(&settings, 80), block_applies, "{ours} {libvmas}");
    }
}

#[test]
fn inline_rules_come_before_the_files_and_do_not_hide_its_blocks() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "application-id server *\nuse os tcp_server *:80-81").unwrap();
    let settings = load(&[
        ("ACCEL_RULES", "use accel tcp_server *:80"),
        ("ACCEL_CONFIG_FILE", file.path().to_str().unwrap()),
    ]);
    let served = [80, 81, 82].map(|port| serves(&settings, port));
    assert_eq!(served, [true, false, true]);
    assert_eq!(settings.notes, []);
}

#[test]
fn the_program_name_is_the_base_name() {
    let executable = std::env::current_exe().unwrap();
    assert_eq!(Some(program::invocation_name()), executable.file_name());
}

#[test]
fn interface_names_keep_their_case_and_come_once() {
    let names = ["enP1s0", "eth0.5"].map(String::from).to_vec();
    let list = " enP1s0, eth0.5,enP1s0\r";
    assert_eq!(load(&[("ACCEL_XDP", list)]).xdp, names);
    assert_eq!(load(&[("ACCEL_VERBS", list)]).verbs, Verbs::Only(names));
    assert_eq!(load(&[("ACCEL_VERBS", "Off")]).verbs, Verbs::Off);
    assert!(load(&[("ACCEL_XDP_MODE", "copy")]).xdp_copy_only);
}
