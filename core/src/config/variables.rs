//! Reading the variables of the table.

use std::ffi::OsString;

use log::Level;

use super::names::PROFILE;
use super::table::UNDER_LATENCY;
use super::{ConfigError, SETTINGS, Setting, Settings, libvma};

/// A setting that a variable gives.
pub struct Given {
    pub variable: &'static str,
    /// In our words, whichever variable it came from.
    pub value: OsString,
    warning: Option<String>,
}

impl Setting {
    pub fn given(&self, lookup: impl Fn(&str) -> Option<OsString>) -> Option<Given> {
        self.given_under(&preset(&lookup), &lookup)
    }

    fn given_under(
        &self,
        preset: &Option<(&'static str, OsString)>,
        lookup: impl Fn(&str) -> Option<OsString>,
    ) -> Option<Given> {
        let is_set = |name: &&'static str| first_set(&[name], &lookup).is_some();
        let stem = self
            .names
            .get(1)
            .and_then(|name| libvma::stem(name))
            .unwrap_or_default();
        let is_covered = libvma::covering(stem).iter().any(is_set);
        let by_preset = || {
            let (variable, name) = preset.as_ref().filter(|_| !is_covered)?;
            Some((
                *variable,
                libvma::preset_value(name.to_str()?, stem)?.into(),
            ))
        };
        let names = if is_covered {
            &self.names[..1]
        } else {
            self.names
        };
        let (variable, value) = first_set(names, &lookup).or_else(by_preset)?;
        let reading = match libvma::stem(variable) {
            Some(_) => libvma::translate(stem, &value.to_string_lossy()),
            None => libvma::Reading::default(),
        };
        Some(Given {
            variable,
            value: reading.value.map_or(value, OsString::from),
            warning: reading.warning,
        })
    }
}

fn first_set(
    names: &[&'static str],
    lookup: impl Fn(&str) -> Option<OsString>,
) -> Option<(&'static str, OsString)> {
    (names.iter()).find_map(|&name| Some((name, lookup(name).filter(|value| !value.is_empty())?)))
}

/// The variable that names one of libvma's presets, and that name. A profile of ours takes its place.
fn preset(lookup: impl Fn(&str) -> Option<OsString>) -> Option<(&'static str, OsString)> {
    first_set(PROFILE, lookup).filter(|(variable, _)| libvma::stem(variable).is_some())
}

impl Settings {
    /// What `setting` is while no variable gives it, if that is not its usual default.
    pub fn set_by_profile(&self, setting: &Setting) -> Option<&'static str> {
        let is_it = |&(name, _): &(&str, _)| self.is_eager && name == setting.name();
        UNDER_LATENCY
            .into_iter()
            .find(is_it)
            .map(|(_, value)| value)
    }

    /// Returns the first error beside the settings, because the good ones say where to report it.
    pub(super) fn from_variables(
        lookup: impl Fn(&str) -> Option<OsString>,
    ) -> (Self, Option<ConfigError>) {
        let (mut settings, mut first_error, preset) = (Self::default(), None, preset(&lookup));
        // Defaults go first, since one variable can cover several settings.
        for (setting, default) in SETTINGS.iter().filter_map(|it| Some((it, it.default?))) {
            let _ = setting.store(&mut settings, default.as_ref());
        }
        for setting in SETTINGS {
            let Some(Given {
                variable,
                value,
                warning,
            }) = setting.given_under(&preset, &lookup)
            else {
                if let Some(value) = settings.set_by_profile(setting) {
                    let _ = setting.store(&mut settings, value.as_ref());
                }
                continue;
            };
            (settings.notes)
                .extend(warning.map(|text| (Level::Warn, format!("{variable}: {text}"))));
            if let Err(cause) = setting.store(&mut settings, &value) {
                first_error.get_or_insert(ConfigError::new(variable, cause));
            }
        }
        (settings, first_error)
    }
}
