//! Sums over each program: a process and all that were forked from it, ended ones too.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rustix::fs::Mode;
use sockaccel_core::stats::Sums;
use sockaccel_core::stats::directory::{FileId, OPEN_UNTRUSTED};
use sockaccel_core::stats::format::header;

use super::decode::Image;
use super::scan::{self, Entry, Found};
use super::selection::Selection;
use super::snapshot::Process;
use super::{complain, control};

#[derive(Default)]
pub struct Program {
    pub id: FileId,
    pub command: String,
    pub hostname: String,
    /// No lower than in any earlier reading.
    pub sums: Sums,
    /// Those that are running.
    pub processes: Vec<Process>,
    printed: Sums,
    /// The files that last as long as it does, with their devices and inodes.
    keepers: Vec<(PathBuf, (u64, u64))>,
    is_live: bool,
}

/// The programs that have a selected process.
pub fn read(directory: Option<&Path>, selection: &Selection) -> Result<Vec<Program>> {
    let mut programs = BTreeMap::<_, Program>::new();
    let problems = scan::walk(directory, &|_| true, &mut |entry| {
        let image = match Image::read(&entry.file, 0) {
            Err(_) if !entry.is_live => None,
            image => image?,
        };
        image.map_or(Ok(()), |image| {
            let process = image.process();
            programs
                .entry(process.program)
                .or_default()
                .add(entry, &image, process)
        })
    })?;
    let is_selected = |program: &Program| {
        let has_pid = |process: &Process| selection.has_pid(process.pid);
        selection.has_name(&program.command)
            && (selection.has_pid(program.id.pid) || program.processes.iter().any(has_pid))
    };
    let mut programs: Vec<_> = programs
        .into_values()
        .filter(|it| it.is_live && is_selected(it))
        .collect();
    programs.iter_mut().for_each(Program::keep_rising);
    let names = programs.iter().flat_map(|program| {
        let pids = program.processes.iter().map(|process| process.pid);
        pids.chain([program.id.pid]).map(|pid| Process {
            pid,
            command: program.command.clone(),
            ..Process::default()
        })
    });
    complain(
        &Found {
            processes: names.collect(),
            problems,
        },
        selection,
    );
    Ok(programs)
}

impl Program {
    fn add(&mut self, entry: Entry, image: &Image, process: Process) -> Result<()> {
        self.id = process.program;
        self.command.clone_from(&process.command);
        self.hostname.clone_from(&process.hostname);
        self.sums.add(&image.sums(!entry.is_live));
        self.printed
            .raise_to(&Sums::at(&image.words, header::PRINTED));
        if entry.is_live {
            self.is_live = true;
            if FileId::decode(&image.words[header::TOTALS]).is_none() {
                let found = entry.file.metadata()?;
                self.keepers.push((entry.path, (found.dev(), found.ino())));
            }
            self.processes.extend((!entry.is_totals).then_some(process));
        }
        Ok(())
    }

    /// A reading misses counts that are on their way from a socket to its process, or from that to
    /// its program. Prometheus would take the dip for a restart, and count everything again.
    fn keep_rising(&mut self) {
        self.sums.raise_to(&self.printed);
        for (path, identity) in self.keepers.iter().filter(|_| self.sums != self.printed) {
            // It may just have gone, or be on a read-only mount.
            let _ = self.note_printed(path, *identity);
        }
    }

    fn note_printed(&self, path: &Path, identity: (u64, u64)) -> Result<()> {
        let file = std::fs::File::from(rustix::fs::open(path, OPEN_UNTRUSTED, Mode::empty())?);
        let found = file.metadata()?;
        ensure!((found.dev(), found.ino()) == identity);
        control::note_printed(&file, &self.sums)
    }
}
