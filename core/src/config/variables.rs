//! Reading the variables of the table.

use std::ffi::OsString;

use super::{ConfigError, SETTINGS, Setting, Settings, libvma};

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
        let is_covered = |name| libvma::covering(name).iter().any(|it| set(it).is_some());
        let mut names = self.names.iter().copied().filter(|&name| !is_covered(name));
        let Some((variable, value)) = names.find_map(set) else {
            return Ok(None);
        };
        let translated = libvma::translate(variable, &value.to_string_lossy())
            .map_err(|cause| ConfigError::new(variable, cause))?;
        let value = translated.map_or(value, OsString::from);
        Ok(Some(Given { variable, value }))
    }
}

impl Settings {
    /// Returns the first error beside the settings, because the good ones say where to report it.
    pub(super) fn from_variables(
        lookup: impl Fn(&str) -> Option<OsString>,
    ) -> (Self, Option<ConfigError>) {
        let (mut settings, mut first_error) = (Self::default(), None);
        // Defaults go first, since one variable can cover several settings.
        let default = |it: &'static Setting| Some((it, it.name(), it.default?.into()));
        let mut assignments: Vec<_> = SETTINGS.iter().filter_map(default).collect();
        for setting in SETTINGS {
            match setting.given(&lookup) {
                Ok(given) => assignments.extend(given.map(|it| (setting, it.variable, it.value))),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        for (setting, variable, value) in assignments {
            if let Err(cause) = setting.store(&mut settings, &value) {
                first_error.get_or_insert(ConfigError::new(variable, cause));
            }
        }
        (settings, first_error)
    }
}
