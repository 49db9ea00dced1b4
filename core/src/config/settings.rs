//! The variables and the rules, put together for one program.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use log::{Level, LevelFilter};

use super::rules::{Application, Source};
use super::table::{CONFIG_FILE, SETTINGS};
use super::values::Values;
use super::{ConfigError, Key, Queues, Rules, Spin, Verbs, libvma};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub enable: bool,
    pub local: bool,
    pub verbs: Verbs,
    /// Interface names.
    pub xdp: Vec<String>,
    pub xdp_copy_only: bool,
    pub rdma_key: Option<Key>,
    pub borrow_after: u32,
    pub borrow_bulk: bool,
    /// Of select, poll and epoll.
    pub spin: Spin,
    /// Of blocking sends and receives.
    pub receive_spin: Spin,
    /// Empty if any will do.
    pub service_cpus: Vec<usize>,
    pub tcp_no_delay: bool,
    pub tcp_quick_ack: bool,
    pub queues: Queues,
    /// The one that was read.
    pub rule_file: Option<PathBuf>,
    /// Only those of this program's block.
    pub rules: Rules,
    pub log_level: LevelFilter,
    /// Absolute, with `%d` still in it.
    pub log_file: Option<PathBuf>,
    /// Absolute.
    pub stats_dir: Option<PathBuf>,
    /// Absolute, with `%d` still in it.
    pub stats_file: Option<PathBuf>,
    /// Remarks on the rules, to be logged.
    pub notes: Vec<(Level, String)>,
}

impl Default for Settings {
    fn default() -> Self {
        Self::without_rules(&Values::read(|_| None).0)
    }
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
        let (values, error) = Values::read(&lookup);
        let file_setting = SETTINGS.iter().find(|setting| setting.name == CONFIG_FILE);
        let file_variable = file_setting.and_then(|setting| setting.given(&lookup).ok()?);
        let named_by = file_variable.map_or("libvma's rule file", |given| given.variable);
        match error.map_or_else(|| Self::with_rules(&values, program, named_by), Err) {
            Ok(settings) => (settings, None),
            Err(error) => {
                let disabled = Self {
                    enable: false,
                    log_file: values.log_file,
                    stats_dir: values.stats_dir,
                    stats_file: values.stats_file,
                    ..Self::default()
                };
                (disabled, Some(error))
            }
        }
    }

    fn with_rules(values: &Values, program: &OsStr, named_by: &str) -> Result<Self, ConfigError> {
        let application = Application {
            program,
            id: values.application_id.as_deref(),
        };
        let inline = values.rules.as_deref().map(Source::Inline);
        let path = values
            .config_file
            .as_deref()
            .or_else(|| libvma::rule_file());
        let file = path.map(|path| Source::File { path, named_by });
        let mut settings = Self::without_rules(values);
        settings.rule_file = path.map(PathBuf::from);
        settings.rdma_key = values.rdma_key_file.as_deref().map(Key::read).transpose()?;
        for source in inline.into_iter().chain(file) {
            let notes = settings.rules.append(source, application)?;
            settings.notes.extend(notes);
        }
        if values.needs_a_rule {
            settings.rules.leave_the_rest_to_the_kernel();
        }
        Ok(settings)
    }

    fn without_rules(values: &Values) -> Self {
        Self {
            enable: values.enable,
            local: values.local,
            verbs: values.verbs.clone(),
            xdp: values.xdp.clone(),
            xdp_copy_only: values.xdp_copy_only,
            rdma_key: None,
            borrow_after: values.borrow_after,
            borrow_bulk: values.borrow_bulk,
            spin: values.spin,
            receive_spin: values.receive_spin,
            service_cpus: values.service_cpus.clone(),
            tcp_no_delay: values.tcp_no_delay,
            tcp_quick_ack: values.tcp_quick_ack,
            queues: values.queues,
            rule_file: None,
            rules: Rules::default(),
            log_level: values
                .log_level
                .map_or(LevelFilter::Off, |level| level.to_level_filter()),
            log_file: values.log_file.clone(),
            stats_dir: values.stats_dir.clone(),
            stats_file: values.stats_file.clone(),
            notes: Vec::new(),
        }
    }
}
