//! Reading the variables of the table.

use std::ffi::OsString;
use std::path::PathBuf;

use super::{ConfigError, SETTINGS, Setting, Spin, Verbs, libvma};

/// How a verbs ring's queues are sized and fed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Queues {
    pub receive_depth: u32,
    pub send_depth: u32,
    pub refill_batch: u32,
    pub signal_interval: u32,
    pub largest_inline: u32,
    pub uses_huge_pages: bool,
}

/// A setting that a variable gives.
pub struct Given {
    pub variable: &'static str,
    /// In our words, whichever variable it came from.
    pub value: OsString,
}

impl Setting {
    pub fn given(
        &self,
        lookup: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Option<Given>, ConfigError> {
        let set = |name| Some((name, lookup(name).filter(|value| !value.is_empty())?));
        let is_covered = |name: &str| {
            libvma::covering(name)
                .iter()
                .any(|ours| set(ours).is_some())
        };
        let Some((variable, value)) = self.names().filter(|name| !is_covered(name)).find_map(set)
        else {
            return Ok(None);
        };
        let translated = libvma::translate(variable, &value.to_string_lossy())
            .map_err(|cause| ConfigError::new(variable, cause))?;
        let value = translated.map_or(value, OsString::from);
        Ok(Some(Given { variable, value }))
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
    pub needs_a_rule: bool,
    pub application_id: Option<String>,
    pub borrow_after: u32,
    pub borrow_bulk: bool,
    pub spin: Spin,
    pub receive_spin: Spin,
    pub service_cpus: Vec<usize>,
    pub tcp_no_delay: bool,
    pub tcp_quick_ack: bool,
    pub queues: Queues,
    pub log_level: Option<log::Level>,
    pub log_file: Option<PathBuf>,
    pub stats_dir: Option<PathBuf>,
    pub stats_file: Option<PathBuf>,
}

impl Values {
    /// Returns the first error beside the values, because the good ones say where to report it.
    pub fn read(lookup: impl Fn(&str) -> Option<OsString>) -> (Self, Option<ConfigError>) {
        let (mut values, mut first_error) = (Self::default(), None);
        let mut assignments = Vec::new();
        for setting in SETTINGS {
            let default = setting
                .default
                .map(|text| (0, setting, setting.name, text.into()));
            assignments.extend(default);
            match setting.given(&lookup) {
                Ok(Some(Given { variable, value })) => {
                    assignments.push((1, setting, variable, value))
                }
                Ok(None) => {}
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        // Defaults go first, since one variable can cover several settings.
        assignments.sort_by_key(|&(rank, ..)| rank);
        for (_, setting, variable, value) in assignments {
            if let Err(cause) = setting.store(&mut values, &value) {
                first_error.get_or_insert(ConfigError::new(variable, cause));
            }
        }
        (values, first_error)
    }

    pub fn spin_everywhere(&mut self, spin: Spin) {
        (self.spin, self.receive_spin) = (spin, spin);
    }
}
