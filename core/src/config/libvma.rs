//! libvma's ways of writing values, its presets and its rule file. XLIO has the same under another prefix.

use std::path::Path;

use super::error::{expected, quoted};

const RULE_FILES: [&str; 2] = ["/etc/libvma.conf", "/etc/libxlio.conf"];
/// libvma counts a receive's spin in polls of the NIC, which take about this many to a microsecond.
const POLLS_PER_MICROSECOND: i64 = 10;
const DEFAULT_POLLS: i64 = 100_000;
const MOST_POLLS: i64 = 100_000_000;
/// libvma counts a queue's payload alone. A datagram of 64 bytes takes this many times that of SO_RCVBUF.
const CHARGE_PER_BYTE: i64 = 10;

/// Our profile for a preset, and the values that it gives to variables which are unset.
type Preset = (&'static str, &'static [(&'static str, &'static str)]);

/// The file that libvma reads when none is named, if this host has it.
pub(super) fn rule_file() -> Option<&'static Path> {
    (RULE_FILES.into_iter().map(Path::new)).find(|path| rustix::fs::stat(*path).is_ok())
}

/// What follows the prefix, if `variable` is one of theirs.
pub fn stem(variable: &str) -> Option<&str> {
    (variable.strip_prefix("VMA_")).or_else(|| variable.strip_prefix("XLIO_"))
}

/// Those of our variables that win over theirs with this `stem`, other than its counterpart.
pub(super) fn covering(stem: &str) -> &'static [&'static str] {
    match stem {
        "RX_POLL" | "SELECT_POLL" => &["ACCEL_PROFILE", "ACCEL_SPIN_US"],
        _ => &[],
    }
}

fn preset(name: &str) -> Option<Preset> {
    const CPUS: &str = "INTERNAL_THREAD_AFFINITY";
    Some(match name.trim().to_ascii_lowercase().as_str() {
        "none" | "0" | "mcd" | "623" => ("balanced", &[]),
        "latency" | "15" | "ultra-latency" | "ultra_latency" | "10" => {
            ("latency", &[("TCP_NODELAY", "1"), (CPUS, "0")])
        }
        "7750" => ("latency", &[(CPUS, "0x3")]),
        "multi_ring_latency" => ("latency", &[]),
        "29west" | "29" => ("balanced", &[("RX_POLL", "0"), ("SELECT_POLL", "100000")]),
        "wombat_fh" | "554" => ("balanced", &[("RX_POLL", "0"), ("SELECT_POLL", "0")]),
        "rti" | "784" => ("balanced", &[("RX_POLL", "-1")]),
        "mcd-irq" | "624" => ("eco", &[]),
        _ => return None,
    })
}

pub(super) fn preset_value(name: &str, stem: &str) -> Option<&'static str> {
    let (_, values) = preset(name)?;
    (values.iter()).find_map(|&(known, value)| (known == stem).then_some(value))
}

/// What one of their variables comes to. libvma refuses no value, so neither do we.
#[derive(Default)]
pub(super) struct Reading {
    /// In our words, or `None` if they write it as we do.
    pub value: Option<String>,
    pub warning: Option<String>,
}

impl Reading {
    fn of(value: impl ToString) -> Self {
        Self {
            value: Some(value.to_string()),
            warning: None,
        }
    }

    fn fallback(value: &str, wanted: &str, text: &str) -> Self {
        Self {
            warning: Some(format!("{}; using {value}", expected(wanted, text))),
            ..Self::of(value)
        }
    }
}

pub(super) fn translate(stem: &str, text: &str) -> Reading {
    let polls = |count: i64| match count {
        -1..=MOST_POLLS => count,
        _ => DEFAULT_POLLS,
    };
    let ours: fn(i64) -> String = match stem {
        "SPEC" => {
            let unknown = || Reading::fallback("balanced", "one of libvma's presets", text);
            return preset(text).map_or_else(unknown, |(profile, _)| Reading::of(profile));
        }
        "TRACELEVEL" => {
            let unknown = || Reading::fallback("warn", "one of libvma's levels", text);
            return log_level(text).map_or_else(unknown, Reading::of);
        }
        "INTERNAL_THREAD_AFFINITY" => {
            return match text.trim() {
                "-1" => Reading::of("any"),
                cpus if super::cpus::parse(&cpus.to_ascii_lowercase()).is_some() => {
                    Reading::of(cpus)
                }
                _ => Reading::fallback("0", "a list or a mask of CPUs", text),
            };
        }
        "RX_POLL" | "SELECT_POLL" => {
            let per_microsecond = if stem == "RX_POLL" {
                POLLS_PER_MICROSECOND
            } else {
                1
            };
            return as_number(text, |count| match polls(count) {
                -1 => "-1".to_owned(),
                count => ((count + per_microsecond - 1) / per_microsecond).to_string(),
            });
        }
        "TCP_NODELAY" | "TCP_QUICKACK" | "TX_MC_LOOPBACK" => |on| u8::from(on != 0).to_string(),
        "OFFLOADED_SOCKETS" => |on| if on == 0 { "kernel" } else { "accel" }.to_owned(),
        // 0 is a ring for each interface, and 1 for each address. The others go by socket, thread or core.
        "RING_ALLOCATION_LOGIC_RX" => |logic| if logic < 10 { "1" } else { "16" }.to_owned(),
        "THREAD_MODE" => |mode| u8::from(mode == 0).to_string(),
        "MEM_ALLOC_TYPE" => |kind| if matches!(kind, 0 | 1) { "off" } else { "auto" }.to_owned(),
        "RX_WRE" | "TX_WRE" | "RX_WRE_BATCHING" | "TX_WRE_BATCHING" => {
            |count| count.clamp(1, 1 << 20).to_string()
        }
        "TX_MAX_INLINE" => |bytes| bytes.clamp(0, u16::MAX.into()).to_string(),
        "RX_BYTES_MIN" => |bytes| (bytes.clamp(0, 1 << 22) * CHARGE_PER_BYTE).to_string(),
        _ => return Reading::default(),
    };
    as_number(text, ours)
}

/// Reads `text` as `atoi` does, which takes what it can.
fn as_number(text: &str, ours: impl FnOnce(i64) -> String) -> Reading {
    let word = text.trim();
    let is_part =
        |&(index, byte): &(usize, u8)| byte.is_ascii_digit() || index == 0 && b"+-".contains(&byte);
    let digits = &word[..word.bytes().enumerate().take_while(is_part).count()];
    let number = digits.parse::<i64>().unwrap_or(0);
    Reading {
        warning: (word.parse() != Ok(number))
            .then(|| format!("{} counts as {number}", quoted(text))),
        ..Reading::of(ours(number))
    }
}

/// Our name for one of libvma's trace levels.
pub fn log_level(text: &str) -> Option<&'static str> {
    Some(match text.trim().to_ascii_lowercase().as_str() {
        "none" | "-2" => "off",
        "panic" | "0" | "error" | "1" => "error",
        "warn" | "warning" | "2" => "warn",
        "info" | "information" | "3" | "details" => "info",
        "debug" | "4" => "debug",
        "fine" | "func" | "finer" | "func+" | "funcall" | "func_all" | "func-all" | "all" => {
            "trace"
        }
        number => number.parse::<u32>().ok().map(|_| "trace")?,
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use log::Level;

    use crate::config::tests::{load, serves};
    use crate::config::{Queues, Spin, cpus};

    #[test]
    fn a_libvma_launch_script_means_what_it_did() {
        let settings = load(&[
            ("VMA_SPEC", "latency"),
            ("VMA_TRACELEVEL", "DEBUG"),
            ("VMA_LOG_FILE", "/log.%d"),
            ("VMA_SELECT_POLL", "250"),
            ("VMA_THREAD_MODE", "0"),
            ("VMA_INTERNAL_THREAD_AFFINITY", "0x00000005"),
            ("VMA_RX_WRE", "16000"),
            ("VMA_TX_WRE", "2048"),
            ("VMA_RX_WRE_BATCHING", "4"),
            ("VMA_TX_WRE_BATCHING", "8"),
            ("VMA_TX_MAX_INLINE", "0"),
            ("VMA_TCP_NODELAY", "1"),
            ("VMA_TCP_QUICKACK", "1"),
            ("VMA_MEM_ALLOC_TYPE", "0"),
            ("VMA_STATS_SHMEM_DIR", "/stats"),
            ("VMA_RING_ALLOCATION_LOGIC_RX", "20"),
        ]);
        assert_eq!(settings.spin, Spin::Fixed(Duration::from_micros(250)));
        assert_eq!(settings.receive_spin, Spin::Forever);
        assert_eq!(settings.log_level, Some(Level::Debug));
        assert_eq!(settings.log_file, Some("/log.%d".into()));
        assert_eq!(settings.stats_dir, Some("/stats".into()));
        assert_eq!(Some(settings.service_cpus), cpus::parse("0,2"));
        assert!(settings.tcp_no_delay && settings.tcp_quick_ack);
        let queues = Queues {
            receive_depth: 16_000,
            send_depth: 2048,
            refill_batch: 4,
            signal_interval: 8,
            largest_inline: 0,
            uses_huge_pages: false,
        };
        assert_eq!(settings.queues, queues);
    }

    #[test]
    fn a_receives_spin_is_counted_in_polls() {
        let spin = |polls| load(&[("VMA_RX_POLL", polls)]).receive_spin;
        assert_eq!(spin("100000"), Spin::Fixed(Duration::from_millis(10)));
        assert_eq!([spin("-1"), spin("0")], [Spin::Forever, Spin::Never]);
    }

    #[test]
    fn our_variables_win_also_where_they_cover_several_of_libvmas() {
        let libvmas = [
            ("VMA_RX_POLL", "-1"),
            ("VMA_SELECT_POLL", "-1"),
            ("VMA_TRACELEVEL", "x"),
        ];
        for ours in [("ACCEL_SPIN_US", "0"), ("ACCEL_PROFILE", "eco")] {
            let settings = load(&[&libvmas[..], &[ours, ("ACCEL_LOG", "off")]].concat());
            assert_eq!([settings.spin, settings.receive_spin], [Spin::Never; 2]);
        }
    }

    #[test]
    fn without_offloaded_sockets_only_named_flows_are_accelerated() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "use vma tcp_server *:80").unwrap();
        let settings = load(&[
            ("VMA_OFFLOADED_SOCKETS", "0"),
            ("VMA_CONFIG_FILE", file.path().to_str().unwrap()),
        ]);
        assert_eq!([80, 81].map(|port| serves(&settings, port)), [true, false]);
    }

    #[test]
    fn a_preset_fills_in_what_is_unset() {
        let no_delay = |variables| load(variables).tcp_no_delay;
        assert!(no_delay(&[("VMA_SPEC", "latency")]) && no_delay(&[("XLIO_SPEC", "10")]));
        assert!(!no_delay(&[
            ("VMA_SPEC", "latency"),
            ("VMA_TCP_NODELAY", "0")
        ]));
        assert!(!no_delay(&[
            ("VMA_SPEC", "latency"),
            ("ACCEL_PROFILE", "latency")
        ]));
        assert!(!no_delay(&[("VMA_SPEC", "multi_ring_latency")]));
        let settings = load(&[("VMA_SPEC", "29West")]);
        assert_eq!(settings.receive_spin, Spin::Never);
        assert_eq!(settings.spin, Spin::Fixed(Duration::from_millis(100)));
        assert_eq!(load(&[("VMA_SPEC", "7750")]).service_cpus, [0, 1]);
    }

    #[test]
    fn threads_get_rings_under_latency_or_by_the_allocation_logic() {
        let rings = |variables| load(variables).rings_per_interface;
        assert_eq!(rings(&[("VMA_RING_ALLOCATION_LOGIC_TX", "20")]), 16);
        assert_eq!(rings(&[("VMA_SPEC", "latency")]), 8);
        let shared = [
            ("VMA_SPEC", "latency"),
            ("VMA_RING_ALLOCATION_LOGIC_RX", "0"),
        ];
        assert_eq!(rings(&shared), 1);
    }

    #[test]
    fn xlios_variables_come_after_libvmas() {
        let level = |variables| load(variables).log_level;
        assert_eq!(level(&[("XLIO_TRACELEVEL", "4")]), Some(Level::Debug));
        assert_eq!(
            level(&[("XLIO_TRACELEVEL", "4"), ("VMA_TRACELEVEL", "func")]),
            Some(Level::Trace)
        );
    }

    #[test]
    fn an_odd_value_means_what_it_does_to_libvma() {
        let settings = load(&[("VMA_TCP_NODELAY", "2"), ("VMA_RX_WRE_BATCHING", "0")]);
        assert!(settings.tcp_no_delay && settings.queues.refill_batch == 1);
        assert_eq!(settings.notes, []);
        assert_eq!(load(&[("VMA_RX_WRE", "2048k")]).queues.receive_depth, 2048);
        for name in [
            "VMA_SPEC",
            "VMA_TRACELEVEL",
            "VMA_RX_POLL",
            "XLIO_RX_WRE",
            "VMA_CONFIG_FILE",
        ] {
            let [(Level::Warn, note)] = &load(&[(name, "lots")]).notes[..] else {
                panic!("{name} gives no warning");
            };
            assert!(
                note.starts_with(&format!("{name}: ")) && note.contains("lots"),
                "{note}"
            );
        }
    }
}
