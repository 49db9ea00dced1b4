//! `accel config`: each setting's value and where it came from, and checking a rule file.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use sockaccel_core::config::{ConfigError, SETTINGS, Setting, Settings, check_file, libvma};

use crate::json;
use crate::run::SettingOptions;

#[derive(clap::Args)]
pub struct Args {
    /// Check this rule file, and show its blocks
    #[arg(long, value_name = "FILE")]
    check: Option<PathBuf>,
    /// Print JSON
    #[arg(long, conflicts_with = "check")]
    json: bool,
    #[command(flatten)]
    settings: SettingOptions,
}

#[derive(Serialize)]
struct Row {
    name: &'static str,
    value: Option<String>,
    /// `default`, an option, or a variable.
    source: String,
}

#[derive(Serialize)]
struct Configuration {
    settings: Vec<Row>,
    rule_file: Option<String>,
    without_effect: Vec<Unused>,
}

#[derive(Serialize)]
struct Unused {
    name: String,
    why: String,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let text = match (&args.check, args.json) {
        (Some(path), _) => describe_rules(path)?,
        (None, true) => json::for_terminal(&json!(Configuration::of(args.settings)?).to_string()),
        (None, false) => Configuration::of(args.settings)?.table(),
    };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn warn(remarks: &[(log::Level, String)]) {
    for (level, remark) in remarks {
        eprintln!("accel: {}: {remark}", level.as_str().to_lowercase());
    }
}

fn describe_rules(path: &Path) -> Result<String, ConfigError> {
    let summary = check_file(path, "--check")?;
    warn(&summary.remarks);
    let blocks = (summary.blocks.iter()).map(|(heading, rules)| {
        let heading = heading.escape_debug();
        format!("application-id {heading}: {rules} rule(s)\n")
    });
    Ok(blocks.chain(["The file is valid.\n".to_owned()]).collect())
}

fn lossy(text: impl AsRef<OsStr>) -> String {
    text.as_ref().to_string_lossy().into_owned()
}

impl Configuration {
    fn of(options: SettingOptions) -> Result<Self, ConfigError> {
        let by_option: Vec<_> = options.names().collect();
        let variables = options.over_environment();
        let lookup = |name: &str| variables.get(name).cloned();
        let loaded = Settings::load_from(OsStr::new(""), lookup)?;
        let row = |setting: &Setting| {
            let (value, source) = match setting.given(lookup) {
                Some(given) if by_option.contains(&given.variable) => {
                    (Some(lossy(given.value)), format!("--{}", setting.option()))
                }
                Some(given) => (Some(lossy(given.value)), given.variable.to_owned()),
                None => match loaded.set_by_profile(setting) {
                    Some(value) => (Some(value.to_owned()), "the profile".to_owned()),
                    None => (setting.default.map(str::to_owned), "default".to_owned()),
                },
            };
            let name = setting.name();
            Row {
                name,
                value,
                source,
            }
        };
        let settings: Vec<Row> = SETTINGS.iter().map(row).collect();
        warn(&loaded.notes);
        let set = std::env::vars_os().filter(|(_, value)| !value.is_empty());
        let mut without_effect: Vec<_> = set
            .filter_map(|(name, _)| Unused::of(name, &settings))
            .collect();
        without_effect.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self {
            settings,
            rule_file: loaded.rule_file.map(lossy),
            without_effect,
        })
    }

    fn table(&self) -> String {
        let shown = |text: &Option<String>| match text {
            Some(text) => text.escape_debug().to_string(),
            None => "-".to_owned(),
        };
        let line =
            |name: &str, value: &str, source: &str| format!("{name:<24} {value:<24} {source}\n");
        let mut text = line("SETTING", "VALUE", "FROM");
        for row in &self.settings {
            text += &line(row.name, &shown(&row.value), &row.source);
        }
        text += &format!("\nRule file: {}\n", shown(&self.rule_file));
        for Unused { name, why } in &self.without_effect {
            text += &format!("{} has no effect: {why}\n", name.escape_debug());
        }
        text
    }
}

impl Unused {
    fn of(name: OsString, rows: &[Row]) -> Option<Self> {
        let name = lossy(name);
        let is_named = |(setting, _): &(&Setting, &Row)| setting.names.contains(&&*name);
        let why = match SETTINGS.iter().zip(rows).find(is_named) {
            Some((_, row)) if row.source == "default" => "a wider setting wins over it".into(),
            Some((_, row)) if row.source != name => format!("{} wins over it", row.source),
            None if libvma::stem(&name).is_some() => {
                "sockaccel has nothing of the kind to tune".into()
            }
            None if name.starts_with("ACCEL_") => "it is not a setting".into(),
            _ => return None,
        };
        Some(Self { name, why })
    }
}
