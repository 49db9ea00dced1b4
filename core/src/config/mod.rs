//! Settings from the environment, the rules that choose flows, and the log.

mod cpus;
mod error;
mod interfaces;
mod key;
pub mod libvma;
mod logging;
#[cfg(test)]
mod manual;
mod names;
mod output_file;
mod rules;
mod settings;
mod spin;
mod table;
#[cfg(test)]
mod tests;
mod variables;

use std::ffi::OsString;
use std::sync::OnceLock;

use crate::sys::program;
pub use error::ConfigError;
pub use interfaces::Verbs;
pub use key::Key;
pub(crate) use logging::override_log_level;
pub(crate) use output_file::append as append_to_file;
pub use rules::{Ends, Role, Rules, Summary, add_rule, check_file};
pub use settings::{MOST_RINGS_PER_INTERFACE, Queues, Settings};
pub use spin::Spin;
pub use table::{SETTINGS, Setting};
pub use variables::Given;

struct Loaded {
    settings: Settings,
    invalid: bool,
}

/// This process's settings. The first call reads them and starts the log; if they are bad it says
/// so, and they are the defaults with `enable` off.
#[inline]
pub fn current() -> &'static Settings {
    &loaded().settings
}

/// Whether [`current`] stands in for settings that were bad.
pub fn is_invalid() -> bool {
    loaded().invalid
}

/// Whether it is too soon to read the settings: a program's preinit functions run before libc has
/// set up the environment.
pub fn is_too_early() -> bool {
    LOADED.get().is_none() && !program::has_environment()
}

static LOADED: OnceLock<Loaded> = OnceLock::new();

#[inline]
fn loaded() -> &'static Loaded {
    LOADED.get_or_init(load_and_report)
}

fn load_and_report() -> Loaded {
    let (settings, error) = Settings::load_or_disable(program::invocation_name(), trusted_variable);
    logging::install(settings.log_level, settings.log_file.clone());
    for (level, note) in &settings.notes {
        log::log!(*level, "{note}");
    }
    if let Some(error) = &error {
        logging::write_line(format_args!("{error}; running unaccelerated"));
    }
    Loaded {
        settings,
        invalid: error.is_some(),
    }
}

/// Whoever starts a setuid program must not choose the files that it reads and writes.
pub(crate) fn trusted_variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|_| !program::is_privileged())
}
