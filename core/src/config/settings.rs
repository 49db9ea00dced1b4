//! The variables and the rules, put together for one program.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use log::Level;

use super::names::CONFIG_FILE;
use super::rules::{Application, Source};
use super::table::SETTINGS;
use super::{ConfigError, Key, Rules, Spin, Verbs, libvma};
use crate::sys::Errno;

pub const MOST_RINGS_PER_INTERFACE: u8 = 16;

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

/// `Default` gives blanks, which the table's defaults are then stored over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub enable: bool,
    pub local: bool,
    pub verbs: Verbs,
    /// Interface names.
    pub xdp: Vec<String>,
    pub xdp_copy_only: bool,
    pub trusts_unprivileged: bool,
    /// Absolute.
    pub guardian_dir: Option<PathBuf>,
    pub rdma_key: Option<Key>,
    /// Flows are borrowed with no evidence, by the service thread, and stay while they are idle.
    pub is_eager: bool,
    pub rings_per_interface: u8,
    pub borrow_after: u32,
    /// A connection within one host pairs when its port's earlier ones show that to pay.
    pub follows_port_history: bool,
    pub borrow_bulk: bool,
    pub unread_limit: std::time::Duration,
    /// Of select, poll and epoll.
    pub spin: Spin,
    /// Of blocking sends and receives.
    pub receive_spin: Spin,
    /// Empty if any will do.
    pub service_cpus: Vec<usize>,
    pub tcp_no_delay: bool,
    pub tcp_quick_ack: bool,
    pub multicast_loop: bool,
    pub smallest_udp_queue: u32,
    pub queues: Queues,
    /// The one that was read.
    pub rule_file: Option<PathBuf>,
    /// Only those of this program's block.
    pub rules: Rules,
    /// `None` is off.
    pub log_level: Option<Level>,
    /// Absolute, with `%d` still in it.
    pub log_file: Option<PathBuf>,
    /// Absolute.
    pub stats_dir: Option<PathBuf>,
    /// Absolute, with `%d` still in it.
    pub stats_file: Option<PathBuf>,
    /// Remarks on the variables and the rules, to be logged.
    pub notes: Vec<(Level, String)>,
    pub(super) rdma_key_file: Option<PathBuf>,
    pub(super) inline_rules: Option<String>,
    pub(super) application_id: Option<String>,
}

impl Settings {
    /// Reads the variables through `lookup`, for the program with the base name `program`.
    pub fn load_from(
        program: &OsStr,
        lookup: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self, ConfigError> {
        let (settings, error) = Self::load_or_disable(program, lookup);
        error.map_or(Ok(settings), Err)
    }

    /// After an error acceleration is off, and all that is kept is where to log and to count.
    pub(super) fn load_or_disable(
        program: &OsStr,
        lookup: impl Fn(&str) -> Option<OsString>,
    ) -> (Self, Option<ConfigError>) {
        let (mut settings, error) = Self::from_variables(&lookup);
        let file_setting = SETTINGS.iter().find(|it| it.name() == CONFIG_FILE);
        let file_variable = file_setting.and_then(|setting| setting.given(&lookup));
        let named_by = file_variable.map_or("libvma's rule file", |given| given.variable);
        let Some(error) = error.or_else(|| settings.read_key_and_rules(program, named_by).err())
        else {
            return (settings, None);
        };
        let disabled = Self {
            enable: false,
            log_file: settings.log_file,
            stats_dir: settings.stats_dir,
            stats_file: settings.stats_file,
            ..Self::from_variables(|_| None).0
        };
        (disabled, Some(error))
    }

    fn read_key_and_rules(&mut self, program: &OsStr, named_by: &str) -> Result<(), ConfigError> {
        self.rdma_key = self.rdma_key_file.as_deref().map(Key::read).transpose()?;
        if self.rule_file.is_none() {
            self.rule_file = libvma::rule_file().map(PathBuf::from);
        }
        let is_absent = |path: &mut PathBuf| matches!(rustix::fs::stat(&*path), Err(Errno::NOENT));
        if libvma::stem(named_by).is_some()
            && let Some(path) = self.rule_file.take_if(is_absent)
        {
            let note = format!("{named_by}: {path:?} does not exist, so no rule file is read");
            self.notes.push((Level::Warn, note));
        }
        let application = Application {
            program,
            id: self.application_id.as_deref(),
        };
        let inline = self.inline_rules.as_deref().map(Source::Inline);
        let file = (self.rule_file.as_deref()).map(|path| Source::File { path, named_by });
        for source in inline.into_iter().chain(file) {
            self.notes.extend(self.rules.append(source, application)?);
        }
        Ok(())
    }

    pub(super) fn spin_everywhere(&mut self, spin: Spin) {
        (self.spin, self.receive_spin) = (spin, spin);
    }
}
