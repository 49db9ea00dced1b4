//! The one table of settings. Parsing, the options of `accel run` and docs/settings.md come from it.

use std::ffi::{OsStr, OsString};
use std::path::{PathBuf, absolute};

use super::error::{ConfigError, expected};
use super::{Spin, Verbs, interfaces};

/// One environment variable.
pub struct Setting {
    pub name: &'static str,
    /// libvma's variable of the same meaning, read when ours is unset.
    pub fallback: Option<&'static str>,
    pub default: Option<&'static str>,
    /// The values that it takes, worded to follow "expected".
    pub range: &'static str,
    pub help: &'static str,
    store: Store,
}

/// How a value gets into [`Values`].
enum Store {
    /// Gets the value trimmed and in lower case, and returns `None` if it is out of range.
    Parsed(fn(&mut Values, &str) -> Option<()>),
    /// The same, but the value keeps its case.
    Cased(fn(&mut Values, &str) -> Option<()>),
    Text(fn(&mut Values) -> &mut Option<String>),
    Path(fn(&mut Values) -> &mut Option<PathBuf>),
}

pub(super) const RDMA_KEY_FILE: &str = "ACCEL_RDMA_KEY_FILE";
pub(super) const RULES: &str = "ACCEL_RULES";
pub(super) const CONFIG_FILE: &str = "ACCEL_CONFIG_FILE";

/// Applied in order, so a profile comes before the settings that override it.
pub static SETTINGS: &[Setting] = &[
    Setting {
        name: "ACCEL_ENABLE",
        fallback: None,
        default: Some("1"),
        range: "0 or 1",
        help: "Whether to accelerate at all. With 0 every flow stays on the kernel.",
        store: Store::Parsed(|values, text| switch(text).map(|on| values.enable = on)),
    },
    Setting {
        name: "ACCEL_LOCAL",
        fallback: None,
        default: Some("1"),
        range: "0 or 1",
        help: "Whether to use the local ring, which joins accelerated programs on one machine.",
        store: Store::Parsed(|values, text| switch(text).map(|on| values.local = on)),
    },
    Setting {
        name: "ACCEL_VERBS",
        fallback: None,
        default: Some("auto"),
        range: "auto, off or interface names (up to 15 bytes, no space, / or :) with , between them",
        help: "Where to use a verbs ring: on every interface whose NIC can steer flows, on none, \
               or only on these.",
        store: Store::Cased(|values, text| Verbs::parse(text).map(|verbs| values.verbs = verbs)),
    },
    Setting {
        name: "ACCEL_XDP",
        fallback: None,
        default: None,
        range: "interface names (up to 15 bytes, no space, / or :) with , between them",
        help: "Where to use an AF_XDP ring. It attaches an XDP program to the interface, so it is \
               used only on those named here.",
        store: Store::Cased(|values, text| interfaces::names(text).map(|names| values.xdp = names)),
    },
    Setting {
        name: "ACCEL_XDP_MODE",
        fallback: None,
        default: Some("auto"),
        range: "auto or copy",
        help: "With auto an AF_XDP ring is zero-copy where the driver offers that. With copy it \
               never is.",
        store: Store::Parsed(|values, text| {
            matches!(text, "auto" | "copy").then(|| values.xdp_copy_only = text == "copy")
        }),
    },
    Setting {
        name: RDMA_KEY_FILE,
        fallback: None,
        default: None,
        range: "a file",
        help: "Turns the rdma ring on. The file holds the key that both hosts share, 16 to 4096 \
               bytes, and only its owner may have access to it.",
        store: Store::Path(|values| &mut values.rdma_key_file),
    },
    Setting {
        name: RULES,
        fallback: None,
        default: None,
        range: "rules with ; between them",
        help: "Rules that choose which flows to accelerate. They are tried before the rule file's.",
        store: Store::Text(|values| &mut values.rules),
    },
    Setting {
        name: CONFIG_FILE,
        fallback: None,
        default: None,
        range: "a file",
        help: "The rule file. A flow that no rule matches is accelerated.",
        store: Store::Path(|values| &mut values.config_file),
    },
    Setting {
        name: "ACCEL_APPLICATION_ID",
        fallback: Some("VMA_APPLICATION_ID"),
        default: None,
        range: "a word",
        help: "Chooses among the application-id blocks of the rules.",
        store: Store::Text(|values| &mut values.application_id),
    },
    Setting {
        name: "ACCEL_BORROW_AFTER",
        fallback: None,
        default: Some("16"),
        range: "0 to 4294967295",
        help: "Sends and receives on a flow before it is borrowed. With 0 it is tried at once.",
        store: Store::Parsed(|values, text| {
            text.parse().ok().map(|calls| values.borrow_after = calls)
        }),
    },
    Setting {
        name: "ACCEL_BORROW_BULK",
        fallback: None,
        default: Some("0"),
        range: "0 or 1",
        help: "Whether a NIC ring also carries bulk TCP, which is usually faster on the kernel.",
        store: Store::Parsed(|values, text| switch(text).map(|on| values.borrow_bulk = on)),
    },
    Setting {
        name: "ACCEL_PROFILE",
        fallback: None,
        default: Some("balanced"),
        range: "balanced, latency, throughput or eco",
        help: "How a wait spins before it sleeps: adaptively for up to 100 µs (balanced) or \
               200 µs (throughput), for ever (latency), or never (eco).",
        store: Store::Parsed(|values, text| Spin::of_profile(text).map(|spin| values.spin = spin)),
    },
    Setting {
        name: "ACCEL_SPIN_US",
        fallback: None,
        default: None,
        range: "0 to 4294967295, -1 or adaptive",
        help: "Microseconds that every wait spins before it sleeps: 0 never, -1 for ever, \
               adaptive as the balanced profile does. Overrides the profile.",
        store: Store::Parsed(|values, text| {
            Spin::of_microseconds(text).map(|spin| values.spin = spin)
        }),
    },
    Setting {
        name: "ACCEL_LOG",
        fallback: None,
        default: Some("warn"),
        range: "off, error, warn, info, debug or trace",
        help: "How much to log.",
        store: Store::Parsed(|values, text| {
            let level: log::LevelFilter = text.parse().ok()?;
            values.log_level = level.to_level();
            Some(())
        }),
    },
    Setting {
        name: "ACCEL_LOG_FILE",
        fallback: None,
        default: None,
        range: "a file",
        help: "Where to append the log; %d becomes the pid. If this is unset or cannot be \
               opened, the log goes to standard error.",
        store: Store::Path(|values| &mut values.log_file),
    },
    Setting {
        name: "ACCEL_STATS_DIR",
        fallback: None,
        default: None,
        range: "a directory",
        help: "Where to publish counters for accel stats, in place of the user's own directory \
               in memory.",
        store: Store::Path(|values| &mut values.stats_dir),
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
    /// Its variables, the one that wins first.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        std::iter::once(self.name).chain(self.fallback)
    }

    /// The long option of `accel run`, without its dashes: `spin-us` for ACCEL_SPIN_US.
    pub fn option(&self) -> String {
        let name = self.name.trim_start_matches("ACCEL_");
        name.to_ascii_lowercase().replace('_', "-")
    }

    pub fn is_path(&self) -> bool {
        matches!(self.store, Store::Path(_))
    }

    fn store(&self, values: &mut Values, value: &OsStr) -> Result<(), String> {
        let text = value.to_string_lossy();
        match self.store {
            Store::Parsed(parse) => parse(values, &text.trim().to_ascii_lowercase())
                .ok_or_else(|| expected(self.range, &text))?,
            Store::Cased(parse) => {
                parse(values, text.trim()).ok_or_else(|| expected(self.range, &text))?
            }
            Store::Text(field) => *field(values) = Some(text.trim_end().to_owned()),
            // Programs change directory.
            Store::Path(field) => {
                let path = absolute(value)
                    .map_err(|error| format!("cannot find the working directory: {error}"))?;
                *field(values) = Some(path);
            }
        }
        Ok(())
    }
}

/// The variables, parsed.
#[derive(Default)]
pub(super) struct Values {
    pub enable: bool,
    pub local: bool,
    pub verbs: Verbs,
    pub xdp: Vec<String>,
    pub xdp_copy_only: bool,
    pub rdma_key_file: Option<PathBuf>,
    pub rules: Option<String>,
    pub config_file: Option<PathBuf>,
    pub application_id: Option<String>,
    pub borrow_after: u32,
    pub borrow_bulk: bool,
    pub spin: Spin,
    pub log_level: Option<log::Level>,
    pub log_file: Option<PathBuf>,
    pub stats_dir: Option<PathBuf>,
}

impl Values {
    /// Returns the first error beside the values, because the good ones say where to report it.
    pub fn read(lookup: impl Fn(&str) -> Option<OsString>) -> (Self, Option<ConfigError>) {
        let mut values = Self::default();
        let mut first_error = None;
        for setting in SETTINGS {
            let default = setting.default.map(|text| (setting.name, text.into()));
            let given = setting
                .names()
                .find_map(|name| Some((name, lookup(name).filter(|value| !value.is_empty())?)));
            for (name, value) in default.into_iter().chain(given) {
                if let Err(cause) = setting.store(&mut values, &value) {
                    first_error.get_or_insert(ConfigError::new(name, cause));
                }
            }
        }
        (values, first_error)
    }
}
