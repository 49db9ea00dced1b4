//! The one table of settings. Parsing, the options of `accel run` and docs/settings.md come from it.

use std::ffi::OsStr;
use std::path::{PathBuf, absolute};

use super::error::expected;
use super::names::{CONFIG_FILE, PROFILE, RDMA_KEY_FILE, RULES};
use super::{MOST_RINGS_PER_INTERFACE, Settings, Spin, Verbs, cpus, interfaces};

/// One setting, and the environment variables that give it.
pub struct Setting {
    /// Ours, and then libvma's and XLIO's of the same meaning. The first that is set counts.
    pub names: &'static [&'static str],
    pub default: Option<&'static str>,
    /// The values that it takes, worded to follow "expected".
    pub range: &'static str,
    pub help: &'static str,
    store: Store,
}

/// How a value gets into [`Settings`].
enum Store {
    /// Gets the value trimmed and in lower case, and returns `None` if it is out of range.
    Parsed(fn(&mut Settings, &str) -> Option<()>),
    /// The same, but the value keeps its case.
    Cased(fn(&mut Settings, &str) -> Option<()>),
    Count(fn(&mut Settings) -> &mut u32),
    Spin(fn(&mut Settings) -> &mut Spin),
    Text(fn(&mut Settings) -> &mut Option<String>),
    Path(fn(&mut Settings) -> &mut Option<PathBuf>),
}

/// The defaults that the latency profile changes.
pub(super) const UNDER_LATENCY: [(&str, &str); 2] = [
    ("ACCEL_BORROW_AFTER", "0"),
    ("ACCEL_RINGS_PER_INTERFACE", "8"),
];

const SPIN_RANGE: &str = "0 to 4294967295, -1 or adaptive";
const COUNT_RANGE: &str = "1 to 1048576";

/// Applied in order, so a profile comes before the settings that override it.
pub static SETTINGS: &[Setting] = &[
    Setting {
        names: &["ACCEL_ENABLE"],
        default: Some("1"),
        range: "0 or 1",
        help: "Whether to accelerate at all. With 0 every flow stays on the kernel.",
        store: Store::Parsed(|settings, text| switch(text).map(|on| settings.enable = on)),
    },
    Setting {
        names: &["ACCEL_LOCAL"],
        default: Some("1"),
        range: "0 or 1",
        help: "Whether to use the local ring, which joins accelerated programs on one machine.",
        store: Store::Parsed(|settings, text| switch(text).map(|on| settings.local = on)),
    },
    Setting {
        names: &["ACCEL_VERBS"],
        default: Some("auto"),
        range: "auto, off or interface names (up to 15 bytes, no space, / or :) with , between them",
        help: "Where to use a verbs ring: on every interface whose NIC can steer flows, on none, \
               or only on these.",
        store: Store::Cased(|settings, text| {
            Verbs::parse(text).map(|verbs| settings.verbs = verbs)
        }),
    },
    Setting {
        names: &["ACCEL_XDP"],
        default: None,
        range: "interface names (up to 15 bytes, no space, / or :) with , between them",
        help: "Where to use an XDP ring. It attaches a program to the interface, so it is \
               used only on those named here.",
        store: Store::Cased(|settings, text| {
            interfaces::names(text).map(|names| settings.xdp = names)
        }),
    },
    Setting {
        names: &["ACCEL_XDP_MODE"],
        default: Some("auto"),
        range: "auto or copy",
        help: "With auto one process on an interface has zero-copy, where the driver offers that. \
               With copy it always has shared mode.",
        store: Store::Parsed(|settings, text| {
            matches!(text, "auto" | "copy").then(|| settings.xdp_copy_only = text == "copy")
        }),
    },
    Setting {
        names: &["ACCEL_TRUST_UNPRIVILEGED"],
        default: Some("0"),
        range: "0 or 1",
        help: "Whether the guardian lends NIC rings to processes that lack or drop the capabilities. \
               Only accel run and accel guardian heed it.",
        store: Store::Parsed(|settings, text| {
            switch(text).map(|on| settings.trusts_unprivileged = on)
        }),
    },
    Setting {
        names: &["ACCEL_GUARDIAN_DIR"],
        default: Some("/run/sockaccel"),
        range: "a directory",
        help: "Where the guardian's service listens. Programs with different ones share no guardian.",
        store: Store::Path(|settings| &mut settings.guardian_dir),
    },
    Setting {
        names: &[RDMA_KEY_FILE],
        default: None,
        range: "a file",
        help: "Turns the rdma ring on. The file holds the key that both hosts share, 16 to 4096 \
               bytes, and only its owner may have access to it.",
        store: Store::Path(|settings| &mut settings.rdma_key_file),
    },
    Setting {
        names: &[RULES],
        default: None,
        range: "rules with ; between them",
        help: "Rules that choose which flows to accelerate. They are tried before the rule file's.",
        store: Store::Text(|settings| &mut settings.inline_rules),
    },
    Setting {
        names: &[CONFIG_FILE, "VMA_CONFIG_FILE", "XLIO_CONFIG_FILE"],
        default: None,
        range: "a file",
        help: "The rule file. If none is named, /etc/libvma.conf or else /etc/libxlio.conf is read where it exists; /dev/null \
               prevents that.",
        store: Store::Path(|settings| &mut settings.rule_file),
    },
    Setting {
        names: &[
            "ACCEL_APPLICATION_ID",
            "VMA_APPLICATION_ID",
            "XLIO_APPLICATION_ID",
        ],
        default: None,
        range: "a word",
        help: "Chooses among the application-id blocks of the rules.",
        store: Store::Text(|settings| &mut settings.application_id),
    },
    Setting {
        names: &[
            "ACCEL_UNMATCHED",
            "VMA_OFFLOADED_SOCKETS",
            "XLIO_OFFLOADED_SOCKETS",
        ],
        default: Some("accel"),
        range: "accel or kernel",
        help: "Where a flow goes that no rule matches.",
        store: Store::Parsed(|settings, text| {
            matches!(text, "accel" | "kernel")
                .then(|| settings.rules.needs_a_match = text == "kernel")
        }),
    },
    Setting {
        names: PROFILE,
        default: Some("balanced"),
        range: "balanced, latency, throughput or eco",
        help: "How a wait spins before it sleeps: adaptively for up to 100 µs (balanced) or \
               200 µs (throughput), for ever (latency), or never (eco). Under latency a flow is also \
               borrowed before its first message and stays while it is idle.",
        store: Store::Parsed(|settings, text| {
            Spin::of_profile(text).map(|spin| settings.spin_everywhere(spin))?;
            settings.is_eager = text == "latency";
            Some(())
        }),
    },
    Setting {
        names: &["ACCEL_BORROW_AFTER"],
        default: Some("auto"),
        range: "auto, or 0 to 4294967295",
        help: "Sends and receives on a flow before it is borrowed. With 0, as under the latency profile, it is tried at once. auto is 16, but for TCP within one host it follows the cost: 64 for a first connection, and next to none while two processes keep making busy ones.",
        store: Store::Parsed(|settings, text| {
            settings.follows_port_history = text == "auto";
            let calls = if settings.follows_port_history {
                "16"
            } else {
                text
            };
            calls
                .parse()
                .ok()
                .map(|calls| settings.borrow_after = calls)
        }),
    },
    Setting {
        names: &["ACCEL_BORROW_BULK"],
        default: Some("0"),
        range: "0 or 1",
        help: "Whether a NIC ring also carries bulk TCP, which is usually faster on the kernel.",
        store: Store::Parsed(|settings, text| switch(text).map(|on| settings.borrow_bulk = on)),
    },
    Setting {
        names: &["ACCEL_UNREAD_MS"],
        default: Some("25"),
        range: "1 to 4294967295",
        help: "Milliseconds that input may lie unread on a ring, with no wait of ours for it, before the flow is given back.",
        store: Store::Parsed(|settings, text| {
            let limit = text.parse::<std::num::NonZeroU32>().ok()?;
            settings.unread_limit = std::time::Duration::from_millis(limit.get().into());
            Some(())
        }),
    },
    Setting {
        names: &[
            "ACCEL_RINGS_PER_INTERFACE",
            "VMA_RING_ALLOCATION_LOGIC_RX",
            "VMA_RING_ALLOCATION_LOGIC_TX",
            "XLIO_RING_ALLOCATION_LOGIC_RX",
            "XLIO_RING_ALLOCATION_LOGIC_TX",
        ],
        default: Some("1"),
        range: "1 to 16",
        help: "This many threads get a NIC ring of their own, and further ones share. Under the latency profile it is 8.",
        store: Store::Parsed(|settings, text| {
            let is_in_range = |count: &u8| (1..=MOST_RINGS_PER_INTERFACE).contains(count);
            let count = text.parse().ok().filter(is_in_range);
            count.map(|count| settings.rings_per_interface = count)
        }),
    },
    Setting {
        names: &["ACCEL_SPIN_US"],
        default: None,
        range: SPIN_RANGE,
        help: "Microseconds that every wait spins before it sleeps: 0 never, -1 for ever, \
               adaptive as the balanced profile does. Overrides the profile.",
        store: Store::Parsed(|settings, text| {
            Spin::of_microseconds(text).map(|spin| settings.spin_everywhere(spin))
        }),
    },
    Setting {
        names: &["ACCEL_RECEIVE_SPIN_US", "VMA_RX_POLL", "XLIO_RX_POLL"],
        default: None,
        range: SPIN_RANGE,
        help: "The same for blocking sends and receives alone.",
        store: Store::Spin(|settings| &mut settings.receive_spin),
    },
    Setting {
        names: &["ACCEL_POLL_SPIN_US", "VMA_SELECT_POLL", "XLIO_SELECT_POLL"],
        default: None,
        range: SPIN_RANGE,
        help: "The same for select, poll and epoll alone.",
        store: Store::Spin(|settings| &mut settings.spin),
    },
    Setting {
        names: &[
            "ACCEL_SINGLE_THREADED",
            "VMA_THREAD_MODE",
            "XLIO_THREAD_MODE",
        ],
        default: Some("0"),
        range: "0 or 1",
        help: "Promises that the program has one thread. It changes nothing: the locks are \
               always taken.",
        store: Store::Parsed(|_, text| switch(text).map(drop)),
    },
    Setting {
        names: &[
            "ACCEL_SERVICE_CPUS",
            "VMA_INTERNAL_THREAD_AFFINITY",
            "XLIO_INTERNAL_THREAD_AFFINITY",
        ],
        default: Some("any"),
        range: "any, a list such as 0,4-6, or a mask such as 0x71",
        help: "Where our own thread runs. With any it has the CPUs of the thread that starts it, but keeps \
               off that of a pinned thread which is real-time or spins for ever.",
        store: Store::Parsed(|settings, text| {
            cpus::parse(text).map(|cpus| settings.service_cpus = cpus)
        }),
    },
    Setting {
        names: &["ACCEL_TCP_NODELAY", "VMA_TCP_NODELAY", "XLIO_TCP_NODELAY"],
        default: Some("0"),
        range: "0 or 1",
        help: "Whether to set TCP_NODELAY on every TCP socket.",
        store: Store::Parsed(|settings, text| switch(text).map(|on| settings.tcp_no_delay = on)),
    },
    Setting {
        names: &[
            "ACCEL_TCP_QUICKACK",
            "VMA_TCP_QUICKACK",
            "XLIO_TCP_QUICKACK",
        ],
        default: Some("0"),
        range: "0 or 1",
        help: "Whether to set TCP_QUICKACK on every connection. On a NIC ring it then stays on.",
        store: Store::Parsed(|settings, text| switch(text).map(|on| settings.tcp_quick_ack = on)),
    },
    Setting {
        names: &[
            "ACCEL_MULTICAST_LOOP",
            "VMA_TX_MC_LOOPBACK",
            "XLIO_TX_MC_LOOPBACK",
        ],
        default: Some("1"),
        range: "0 or 1",
        help: "With 0 every UDP socket starts with the multicast loop off.",
        store: Store::Parsed(|settings, text| switch(text).map(|on| settings.multicast_loop = on)),
    },
    Setting {
        names: &[
            "ACCEL_SMALLEST_UDP_QUEUE",
            "VMA_RX_BYTES_MIN",
            "XLIO_RX_BYTES_MIN",
        ],
        default: Some("0"),
        range: "0 to 4294967295",
        help: "A UDP socket's queue on a ring holds as much as this SO_RCVBUF would, if its own is smaller.",
        store: Store::Parsed(|settings, text| {
            text.parse()
                .ok()
                .map(|bytes| settings.smallest_udp_queue = bytes)
        }),
    },
    Setting {
        names: &["ACCEL_RECEIVE_DEPTH", "VMA_RX_WRE", "XLIO_RX_WRE"],
        default: Some("4096"),
        range: COUNT_RANGE,
        help: "A verbs ring's receive buffers, rounded up to a power of two from 128, as far as the \
               device and locked memory allow.",
        store: Store::Count(|settings| &mut settings.queues.receive_depth),
    },
    Setting {
        names: &["ACCEL_SEND_DEPTH", "VMA_TX_WRE", "XLIO_TX_WRE"],
        default: Some("512"),
        range: COUNT_RANGE,
        help: "The same for its send buffers, from 32.",
        store: Store::Count(|settings| &mut settings.queues.send_depth),
    },
    Setting {
        names: &[
            "ACCEL_REFILL_BATCH",
            "VMA_RX_WRE_BATCHING",
            "XLIO_RX_WRE_BATCHING",
        ],
        default: Some("64"),
        range: COUNT_RANGE,
        help: "How many receive buffers a verbs ring posts at once, unless the device runs low.",
        store: Store::Count(|settings| &mut settings.queues.refill_batch),
    },
    Setting {
        names: &[
            "ACCEL_SIGNAL_INTERVAL",
            "VMA_TX_WRE_BATCHING",
            "XLIO_TX_WRE_BATCHING",
        ],
        default: Some("64"),
        range: COUNT_RANGE,
        help: "One of this many sends on a verbs ring reports its completion, up to a quarter of the \
               send buffers.",
        store: Store::Count(|settings| &mut settings.queues.signal_interval),
    },
    Setting {
        names: &[
            "ACCEL_LARGEST_INLINE",
            "VMA_TX_MAX_INLINE",
            "XLIO_TX_MAX_INLINE",
        ],
        default: Some("204"),
        range: "0 to 65535",
        help: "The longest frame that a verbs ring writes into the send request itself, if the device \
               allows. The default fills four 64-byte blocks of a ConnectX queue.",
        store: Store::Parsed(|settings, text| {
            settings.queues.largest_inline = text.parse::<u16>().ok()?.into();
            Some(())
        }),
    },
    Setting {
        names: &[
            "ACCEL_HUGE_PAGES",
            "VMA_MEM_ALLOC_TYPE",
            "XLIO_MEM_ALLOC_TYPE",
        ],
        default: Some("auto"),
        range: "auto or off",
        help: "With auto a verbs ring's buffers use huge pages if enough are free.",
        store: Store::Parsed(|settings, text| {
            matches!(text, "auto" | "off").then(|| settings.queues.uses_huge_pages = text == "auto")
        }),
    },
    Setting {
        names: &["ACCEL_LOG", "VMA_TRACELEVEL", "XLIO_TRACELEVEL"],
        default: Some("warn"),
        range: "off, error, warn, info, debug or trace",
        help: "How much to log.",
        store: Store::Parsed(|settings, text| {
            settings.log_level = text.parse::<log::LevelFilter>().ok()?.to_level();
            Some(())
        }),
    },
    Setting {
        names: &["ACCEL_LOG_FILE", "VMA_LOG_FILE", "XLIO_LOG_FILE"],
        default: None,
        range: "a file",
        help: "Where to append the log; %d becomes the pid. If this is unset or cannot be \
               opened, the log goes to standard error, unless that is a TCP or UDP socket.",
        store: Store::Path(|settings| &mut settings.log_file),
    },
    Setting {
        names: &[
            "ACCEL_STATS_DIR",
            "VMA_STATS_SHMEM_DIR",
            "XLIO_STATS_SHMEM_DIR",
        ],
        default: None,
        range: "a directory",
        help: "Where to publish counters for accel stats, in place of the user's own directory \
               in memory.",
        store: Store::Path(|settings| &mut settings.stats_dir),
    },
    Setting {
        names: &["ACCEL_STATS_FILE", "VMA_STATS_FILE", "XLIO_STATS_FILE"],
        default: None,
        range: "a file",
        help: "Where each process appends its counters as text when it exits; %d becomes the pid.",
        store: Store::Path(|settings| &mut settings.stats_file),
    },
];

fn switch(text: &str) -> Option<bool> {
    match text {
        "0" => Some(false),
        "1" => Some(true),
        _ => None,
    }
}

impl Setting {
    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    /// The long option of `accel run`, without its dashes: `spin-us` for ACCEL_SPIN_US.
    pub fn option(&self) -> String {
        let name = self.name().trim_start_matches("ACCEL_");
        name.to_ascii_lowercase().replace('_', "-")
    }

    pub fn is_path(&self) -> bool {
        matches!(self.store, Store::Path(_))
    }

    pub(super) fn store(&self, settings: &mut Settings, value: &OsStr) -> Result<(), String> {
        let text = value.to_string_lossy();
        let word = text.trim().to_ascii_lowercase();
        let bad = || expected(self.range, &text);
        match self.store {
            Store::Parsed(parse) => parse(settings, &word).ok_or_else(bad)?,
            Store::Cased(parse) => parse(settings, text.trim()).ok_or_else(bad)?,
            Store::Count(field) => match word.parse() {
                Ok(count @ 1..=1_048_576) => *field(settings) = count,
                _ => return Err(bad()),
            },
            Store::Spin(field) => {
                *field(settings) = Spin::of_microseconds(&word).ok_or_else(bad)?
            }
            Store::Text(field) => *field(settings) = Some(text.trim_end().to_owned()),
            // Programs change directory.
            Store::Path(field) => {
                let path = absolute(value)
                    .map_err(|error| format!("cannot find the working directory: {error}"))?;
                *field(settings) = Some(path);
            }
        }
        Ok(())
    }
}
