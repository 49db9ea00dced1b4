//! libvma's ways of writing values, and its rule file.

use std::path::Path;

use super::error::expected;

const RULE_FILE: &str = "/etc/libvma.conf";
/// libvma counts a receive's spin in polls of the NIC, which take about this many to a microsecond.
const POLLS_PER_MICROSECOND: u32 = 10;

/// The file that libvma reads when none is named, if this host has it.
pub(super) fn rule_file() -> Option<&'static Path> {
    Some(Path::new(RULE_FILE)).filter(|path| rustix::fs::stat(*path).is_ok())
}

/// Those of our variables that win over `variable`, other than its counterpart.
pub(super) fn covering(variable: &str) -> &'static [&'static str] {
    match variable {
        "VMA_RX_POLL" | "VMA_SELECT_POLL" => &["ACCEL_PROFILE", "ACCEL_SPIN_US"],
        _ => &[],
    }
}

/// Our value for what `variable` holds, or `None` if libvma writes it as we do.
pub(super) fn translate(variable: &str, text: &str) -> Result<Option<String>, String> {
    let word = text.trim().to_ascii_lowercase();
    let number = word.parse::<i64>().ok();
    let ours = match (variable, word.as_str()) {
        ("VMA_SPEC", "latency" | "15" | "ultra-latency" | "10" | "multi_ring_latency") => "latency",
        // Its other presets tune parts that we do not have.
        ("VMA_SPEC", _) => "balanced",

        ("VMA_TRACELEVEL", "none" | "-2") => "off",
        ("VMA_TRACELEVEL", "panic" | "0" | "error" | "1") => "error",
        ("VMA_TRACELEVEL", "warn" | "warning" | "2") => "warn",
        ("VMA_TRACELEVEL", "info" | "3" | "details" | "4") => "info",
        ("VMA_TRACELEVEL", "debug" | "5") => "debug",
        ("VMA_TRACELEVEL", "fine" | "finer" | "all") => "trace",
        ("VMA_TRACELEVEL", _) if number > Some(5) => "trace",
        ("VMA_TRACELEVEL", _) => {
            let levels = "none, panic, error, warn, info, details, debug or a number from 0";
            return Err(expected(levels, text));
        }

        ("VMA_OFFLOADED_SOCKETS", "0") => "kernel",
        ("VMA_OFFLOADED_SOCKETS", "1") => "accel",
        ("VMA_OFFLOADED_SOCKETS", _) => return Err(expected("0 or 1", text)),

        ("VMA_THREAD_MODE", "0") => "1",
        ("VMA_THREAD_MODE", "1" | "2" | "3") => "0",
        ("VMA_THREAD_MODE", _) => return Err(expected("0 to 3", text)),

        ("VMA_MEM_ALLOC_TYPE", "2") => "auto",
        ("VMA_MEM_ALLOC_TYPE", "0" | "1") => "off",
        ("VMA_MEM_ALLOC_TYPE", _) => return Err(expected("0 to 2", text)),

        ("VMA_INTERNAL_THREAD_AFFINITY", "-1") => "any",
        ("VMA_RX_POLL", _) => {
            let micros = |polls: u32| polls.div_ceil(POLLS_PER_MICROSECOND).to_string();
            return Ok(word.parse().ok().map(micros));
        }
        _ => return Ok(None),
    };
    Ok(Some(ours.to_owned()))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use log::Level;

    use crate::config::tests::{load, load_or_disable, serves};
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
    fn a_bad_value_names_libvmas_variable() {
        for name in [
            "VMA_TRACELEVEL",
            "VMA_RX_POLL",
            "VMA_THREAD_MODE",
            "VMA_RX_WRE",
            "VMA_CONFIG_FILE",
        ] {
            let error = load_or_disable(&[(name, "lots")]).1.unwrap().to_string();
            assert!(
                error.starts_with(&format!("{name}: ")) && error.contains("lots"),
                "{error}"
            );
        }
    }
}
