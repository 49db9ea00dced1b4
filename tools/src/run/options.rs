//! An option for each setting in the table.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{PathBuf, absolute};

use clap::{Arg, ArgMatches, Command, value_parser};
use sockaccel_core::config::{SETTINGS, Setting};

/// The options that were given, by the name of their variable.
pub struct SettingOptions(BTreeMap<&'static str, OsString>);

impl SettingOptions {
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.0.keys().copied()
    }

    /// The settings that the program is to get. Paths become absolute, because its children read
    /// them again from other directories.
    pub fn over_environment(mut self) -> BTreeMap<&'static str, OsString> {
        let mut variables = BTreeMap::new();
        for setting in SETTINGS {
            for &name in setting.names {
                let Some(mut value) = self.0.remove(name).or_else(|| env::var_os(name)) else {
                    continue;
                };
                if setting.is_path() && !value.is_empty() {
                    value = absolute(&value).map_or(value, PathBuf::into_os_string);
                }
                variables.insert(name, value);
            }
        }
        variables
    }
}

/// Variables that look like settings and are not, most likely through a typing mistake.
pub fn unknown_variables() -> impl Iterator<Item = OsString> {
    env::vars_os().map(|(name, _)| name).filter(|name| {
        name.as_bytes().starts_with(b"ACCEL_") && SETTINGS.iter().all(|known| name != known.name())
    })
}

fn option(setting: &Setting) -> Arg {
    let (name, range, help) = (setting.name(), setting.range, setting.help);
    let default = setting.default.unwrap_or("unset");
    Arg::new(name)
        .long(setting.option())
        .value_name(if setting.is_path() { "PATH" } else { "VALUE" })
        .value_parser(value_parser!(OsString))
        .allow_negative_numbers(true)
        .help_heading("Settings")
        .next_line_help(true)
        .help(format!("{help}\n[{name}: {range}; default: {default}]"))
}

impl clap::Args for SettingOptions {
    fn augment_args(command: Command) -> Command {
        command.args(SETTINGS.iter().map(option))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for SettingOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |name| Some((name, matches.get_one::<OsString>(name)?.clone()));
        let names = SETTINGS.iter().map(Setting::name);
        Ok(Self(names.filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}
