//! `accel doctor`: which rings can be had here, and what would fix the others.

mod check;
mod interface;
mod machine;
mod privileges;
mod program;
mod sandbox;
mod servers;
mod trial_log;

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;
use sockaccel_core::config::Settings;
use sockaccel_core::sys::network::{self, InterfaceKind};
use sockaccel_core::sys::seccomp::Allowance;

use crate::json;
use crate::page::{Page, counted};
use check::Section;
use sandbox::Sandbox;
use servers::Servers;

/// Changes only when a field goes or changes its meaning.
const VERSION: u32 = 1;
/// A host of containers can have thousands, and each trial pins megabytes for a moment.
const MOST_INTERFACES: usize = 16;

const LOOPBACK: &str = "lo";

#[derive(clap::Args)]
pub struct Args {
    /// Look at this interface or program, in place of every interface
    #[arg(value_name = "INTERFACE|PROGRAM")]
    subject: Option<OsString>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Diagnosis {
    version: u32,
    /// Whether a ring can be had by the subject, or with none by anything.
    usable: bool,
    sections: Vec<Section>,
    untried_interfaces: usize,
}

pub fn main(args: Args) -> Result<ExitCode> {
    trial_log::install();
    let diagnosis = match Diagnosis::of(args.subject.as_deref()) {
        Ok(diagnosis) => diagnosis,
        Err(error) => {
            eprintln!("accel: {error:#}");
            return Ok(crate::BAD_INPUT.into());
        }
    };
    let text = match args.json {
        true => json::pretty(&diagnosis)?,
        false => diagnosis.text(textwrap::termwidth()),
    };
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(u8::from(!diagnosis.usable).into())
}

impl Diagnosis {
    fn of(subject: Option<&OsStr>) -> Result<Self> {
        let base_name = subject.and_then(|name| Path::new(name).file_name());
        let settings =
            Settings::load_from(base_name.unwrap_or_default(), |name| std::env::var_os(name))?;
        let sandbox = Sandbox::survey();
        let mut sections = vec![machine::examine(&settings, &sandbox)];
        let listed = match sandbox.leaves(Allowance::Everything) {
            true => network::interfaces()
                .map_err(|error| format!("they cannot be listed through AF_NETLINK: {error}")),
            false => Err("the sandbox rules out every ring that they could have".into()),
        };
        let untried = listed.as_ref().err().map(|why| interface::untried(why));
        let mut interfaces = listed.unwrap_or_default();
        let mut untried_interfaces = 0;
        let has_ring = match subject {
            None => {
                interfaces.retain(|found| found.kind != InterfaceKind::Loopback);
                // Those that are most likely to matter come first.
                interfaces.sort_by_key(|found| (found.addresses.is_empty(), !found.is_running));
                untried_interfaces = interfaces.len().saturating_sub(MOST_INTERFACES);
                interfaces.truncate(MOST_INTERFACES);
                sections.extend(interface::examine(&interfaces, &settings));
                sections.extend(untried);
                sections.extend(Servers::find().examine(None));
                sections.iter().any(Section::has_ring)
            }
            // Its flows are the local ring's.
            Some(name) if name == LOOPBACK => sections[0].has_ring(),
            Some(name) => match interfaces.iter().find(|found| *name == *found.name) {
                Some(found) => {
                    sections.extend(interface::examine(std::slice::from_ref(found), &settings));
                    sections[1..].iter().any(Section::has_ring)
                }
                None if untried.is_some() && interface::exists(name) => {
                    sections.extend(untried);
                    false
                }
                None => {
                    let servers = Servers::find();
                    let path = program::find(name, servers.executable_named(name))?;
                    sections.push(program::examine(&path)?);
                    sections.extend(servers.examine(Some(&path)));
                    // A NIC ring may serve it, unless none can even be tried.
                    sections[0].has_ring() || untried.is_none()
                }
            },
        };
        Ok(Self {
            version: VERSION,
            usable: has_ring && !sections.iter().any(Section::is_fatal),
            sections,
            untried_interfaces,
        })
    }

    fn text(&self, width: usize) -> String {
        let mut page = Page::new(width);
        check::describe(&self.sections, &mut page);
        if self.untried_interfaces > 0 {
            let rest = counted(self.untried_interfaces as u64, "more interface");
            page.gap();
            let note = format!("Not tried: {rest}. `accel doctor INTERFACE` tries any one.");
            page.paragraph("", &note);
        }
        page.text
    }
}
