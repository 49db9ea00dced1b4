//! The variables and the rules, put together for one program.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use log::{Level, LevelFilter};

use super::rules::{Application, Source};
use super::table::Values;
use super::{ConfigError, Key, Rules, Spin, Verbs};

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
    pub spin: Spin,
    /// Only those of this program's block.
    pub rules: Rules,
    pub log_level: LevelFilter,
    /// Absolute, with `%d` still in it.
    pub log_file: Option<PathBuf>,
    /// Absolute.
    pub stats_dir: Option<PathBuf>,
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
        let (values, error) = Values::read(lookup);
        match error.map_or_else(|| Self::with_rules(&values, program), Err) {
            Ok(settings) => (settings, None),
            Err(error) => {
                let disabled = Self {
                    enable: false,
                    log_file: values.log_file,
                    stats_dir: values.stats_dir,
                    ..Self::default()
                };
                (disabled, Some(error))
            }
        }
    }

    fn with_rules(values: &Values, program: &OsStr) -> Result<Self, ConfigError> {
        let application = Application {
            program,
            id: values.application_id.as_deref(),
        };
        let inline = values.rules.as_deref().map(Source::Inline);
        let file = values.config_file.as_deref().map(Source::File);
        let mut settings = Self::without_rules(values);
        settings.rdma_key = values.rdma_key_file.as_deref().map(Key::read).transpose()?;
        for source in inline.into_iter().chain(file) {
            let notes = settings.rules.append(source, application)?;
            settings.notes.extend(notes);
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
            rules: Rules::default(),
            log_level: values
                .log_level
                .map_or(LevelFilter::Off, |level| level.to_level_filter()),
            log_file: values.log_file.clone(),
            stats_dir: values.stats_dir.clone(),
            notes: Vec::new(),
        }
    }
}
