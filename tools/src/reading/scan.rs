//! Finds the stats files of live processes, and removes the others.

use std::ffi::CStr;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Dir, Mode};
use rustix::io::Errno;
use sockaccel_core::stats::directory::{self, OPEN_CHOSEN, OPEN_DEFAULT, OPEN_UNTRUSTED};

use super::decode::{self, Since};
use super::selection::Selection;
use super::snapshot::Process;

/// Gets each selected process and its file.
pub type Visitor<'a> = &'a dyn Fn(&Process, &File) -> Result<()>;

pub struct Search<'a> {
    /// In place of the default directories.
    pub directory: Option<&'a Path>,
    pub selection: &'a Selection,
    pub since: Since,
    pub visitor: Option<Visitor<'a>>,
}

impl<'a> Search<'a> {
    pub fn new(directory: Option<&'a Path>, selection: &'a Selection) -> Self {
        Self {
            directory,
            selection,
            since: Since::LastZeroing,
            visitor: None,
        }
    }

    fn read(&self, file: &File) -> Result<Option<Process>> {
        let process = decode::read(file, self.since)?;
        let process = process.filter(|process| self.selection.has_name(&process.command));
        if let (Some(process), Some(visit)) = (&process, self.visitor) {
            visit(process, file)?;
        }
        Ok(process)
    }
}

pub struct Found {
    /// In order of pid.
    pub processes: Vec<Process>,
    /// Files and directories that were passed over, and why.
    pub problems: Vec<anyhow::Error>,
}

pub fn scan(search: &Search<'_>) -> Result<Found> {
    let mut processes = Vec::new();
    let is_wanted =
        |name: &CStr| directory::pid_of(name).is_some_and(|pid| search.selection.has_pid(pid));
    let problems = walk(search.directory, &is_wanted, &mut |entry| {
        if entry.is_live {
            processes.extend(search.read(&entry.file)?);
        }
        Ok(())
    })?;
    processes.sort_by_key(|process| process.pid);
    Ok(Found {
        processes,
        problems,
    })
}

/// A process's file, or a program's totals.
pub struct Entry {
    pub path: PathBuf,
    pub file: File,
    pub is_totals: bool,
    pub is_live: bool,
}

struct Walk<'a> {
    is_wanted: &'a dyn Fn(&CStr) -> bool,
    visit: &'a mut dyn FnMut(Entry) -> Result<()>,
    problems: Vec<anyhow::Error>,
}

/// Visits the files of `directory`, or of the default ones, and returns the problems. Totals come
/// first, so that they lack the counts of every process that is visited, ended or not.
pub fn walk(
    directory: Option<&Path>,
    is_wanted: &dyn Fn(&CStr) -> bool,
    visit: &mut dyn FnMut(Entry) -> Result<()>,
) -> Result<Vec<anyhow::Error>> {
    let mut walk = Walk {
        is_wanted,
        visit,
        problems: Vec::new(),
    };
    match directory {
        Some(path) => walk.add_directory(path, None)?,
        None => {
            let viewer = rustix::process::geteuid().as_raw();
            walk.add_defaults(Path::new(directory::DEFAULT_PARENT), viewer)?;
        }
    }
    Ok(walk.problems)
}

impl Walk<'_> {
    /// Root sees every user's directory, and anyone else their own.
    fn add_defaults(&mut self, parent: &Path, viewer: u32) -> Result<()> {
        let cannot_list = || format!("cannot list {parent:?}");
        for entry in fs::read_dir(parent).with_context(cannot_list)? {
            let entry = entry.with_context(cannot_list)?;
            let user = entry.file_name().to_str().and_then(directory::user_of);
            if user.is_some_and(|user| viewer == 0 || viewer == user) {
                let added = self.add_directory(&entry.path(), user);
                self.problems.extend(added.err());
            }
        }
        Ok(())
    }

    /// `user` is whose default directory this is, if it is one.
    fn add_directory(&mut self, path: &Path, user: Option<u32>) -> Result<()> {
        let cannot_read = || format!("cannot read the stats directory {path:?}");
        let Some(mut dir) = open_directory(path, user).with_context(cannot_read)? else {
            return Ok(());
        };
        let names = dir.by_ref().map(|entry| Ok(entry?.file_name().to_owned()));
        let mut names = names
            .collect::<Result<Vec<_>>>()
            .with_context(cannot_read)?;
        names.retain(|name| directory::pid_of(name).is_some() || directory::is_totals(name));
        names.sort_by_cached_key(|name| !directory::is_totals(name));
        for name in &names {
            let path = path.join(&*name.to_string_lossy());
            // Opened whether it is wanted or not, because that is what cleans up.
            let visited = match open(dir.fd()?, name, &path) {
                _ if !(self.is_wanted)(name) => continue,
                opened => opened.and_then(|entry| entry.map_or(Ok(()), &mut *self.visit)),
            };
            self.problems
                .extend(visited.with_context(|| format!("skipped {path:?}")).err());
        }
        Ok(())
    }
}

/// Gives `None` if no process has made the directory yet.
fn open_directory(path: &Path, user: Option<u32>) -> Result<Option<Dir>> {
    let flags = user.map_or(OPEN_CHOSEN, |_| OPEN_DEFAULT);
    let fd = match rustix::fs::open(path, flags, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(None),
        opened => opened?,
    };
    let owner = rustix::fs::fstat(&fd)?.st_uid;
    ensure!(
        user.is_none_or(|user| user == owner),
        "it belongs to uid {owner}, so the user that it is named for cannot publish there"
    );
    Ok(Some(Dir::new(fd)?))
}

fn open(dir: BorrowedFd<'_>, name: &CStr, path: &Path) -> Result<Option<Entry>> {
    let live = rustix::fs::openat(dir, name, OPEN_UNTRUSTED, Mode::empty()).and_then(|file| {
        Ok(Some(Entry {
            path: path.into(),
            is_totals: directory::is_totals(name),
            is_live: !directory::remove_if_abandoned(dir, name, file.as_fd())?,
            file: file.into(),
        }))
    });
    match live {
        // Its process has just ended.
        Err(Errno::NOENT) => Ok(None),
        Err(Errno::LOOP | Errno::INVAL | Errno::NXIO) => bail!("not a regular file"),
        live => Ok(live?),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn default_name(user: u32) -> std::ffi::OsString {
        directory::default_for(user).file_name().unwrap().into()
    }

    fn problems(parent: &Path, viewer: u32) -> Vec<String> {
        let mut found = Walk {
            is_wanted: &|_| true,
            visit: &mut |_| Ok(()),
            problems: Vec::new(),
        };
        found.add_defaults(parent, viewer).unwrap();
        let problems = found.problems.iter();
        problems.map(|problem| format!("{problem:#}")).collect()
    }

    #[test]
    fn root_looks_in_every_default_directory_and_others_in_their_own() {
        let me = rustix::process::geteuid().as_raw();
        let parent = tempfile::tempdir().unwrap();
        let mine = parent.path().join(default_name(me));
        let abandoned = mine.join(directory::FileId::default().stats_name());
        fs::create_dir(&mine).unwrap();
        for (viewer, looks) in [(me + 1, false), (me, true), (0, true)] {
            fs::write(&abandoned, "").unwrap();
            assert_eq!(problems(parent.path(), viewer), [""; 0]);
            assert_eq!(abandoned.exists(), !looks, "viewer {viewer}");
        }
    }

    #[test]
    fn a_default_directory_of_the_wrong_owner_or_behind_a_link_is_left_alone() {
        let me = rustix::process::geteuid().as_raw();
        let parent = tempfile::tempdir().unwrap();
        let squatted = parent.path().join(default_name(me + 1));
        let file = squatted.join(directory::FileId::default().stats_name());
        fs::create_dir(&squatted).unwrap();
        fs::write(&file, "").unwrap();
        symlink(&squatted, parent.path().join(default_name(me))).unwrap();

        let problems = problems(parent.path(), 0);
        assert_eq!(problems.len(), 2, "{problems:?}");
        assert!(problems.concat().contains(&format!("belongs to uid {me}")));
        assert!(file.exists());
    }
}
