//! Finds the stats files of live processes, and removes the others.

use std::ffi::CStr;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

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

#[derive(Default)]
pub struct Found {
    /// In order of pid.
    pub processes: Vec<Process>,
    /// Files and directories that were passed over, and why.
    pub problems: Vec<anyhow::Error>,
}

pub fn scan(search: &Search<'_>) -> Result<Found> {
    let mut found = Found::default();
    match search.directory {
        Some(path) => found.add_directory(path, None, search)?,
        None => {
            let viewer = rustix::process::geteuid().as_raw();
            found.add_defaults(Path::new(directory::DEFAULT_PARENT), viewer, search)?;
        }
    }
    found.processes.sort_by_key(|process| process.pid);
    Ok(found)
}

impl Found {
    /// Root sees every user's directory, and anyone else their own.
    fn add_defaults(&mut self, parent: &Path, viewer: u32, search: &Search<'_>) -> Result<()> {
        let cannot_list = || format!("cannot list {parent:?}");
        for entry in fs::read_dir(parent).with_context(cannot_list)? {
            let entry = entry.with_context(cannot_list)?;
            let user = entry.file_name().to_str().and_then(directory::user_of);
            if user.is_some_and(|user| viewer == 0 || viewer == user) {
                let added = self.add_directory(&entry.path(), user, search);
                self.problems.extend(added.err());
            }
        }
        Ok(())
    }

    /// `user` is whose default directory this is, if it is one.
    fn add_directory(&mut self, path: &Path, user: Option<u32>, search: &Search<'_>) -> Result<()> {
        let cannot_read = || format!("cannot read the stats directory {path:?}");
        let Some(mut dir) = open_directory(path, user).with_context(cannot_read)? else {
            return Ok(());
        };
        while let Some(entry) = dir.read().transpose().with_context(cannot_read)? {
            let name = entry.file_name();
            let Some(pid) = directory::pid_of(name) else {
                continue;
            };
            // Opened whether it is wanted or not, because that is what cleans up.
            let file = open_if_live(dir.fd()?, name);
            if !search.selection.has_pid(pid) {
                continue;
            }
            match file.and_then(|file| file.as_ref().map_or(Ok(None), |file| search.read(file))) {
                Ok(process) => self.processes.extend(process),
                Err(error) => {
                    let path = path.join(&*name.to_string_lossy());
                    (self.problems).push(error.context(format!("skipped {path:?}")));
                }
            }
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

fn open_if_live(dir: BorrowedFd<'_>, name: &CStr) -> Result<Option<File>> {
    let live = rustix::fs::openat(dir, name, OPEN_UNTRUSTED, Mode::empty()).and_then(|file| {
        let abandoned = directory::remove_if_abandoned(dir, name, file.as_fd())?;
        Ok((!abandoned).then(|| File::from(file)))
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
        let mut found = Found::default();
        found
            .add_defaults(parent, viewer, &Search::new(None, &Selection::default()))
            .unwrap();
        let problems = found.problems.iter();
        problems.map(|problem| format!("{problem:#}")).collect()
    }

    #[test]
    fn root_looks_in_every_default_directory_and_others_in_their_own() {
        let me = rustix::process::geteuid().as_raw();
        let parent = tempfile::tempdir().unwrap();
        let mine = parent.path().join(default_name(me));
        let abandoned = mine.join(directory::file_name(1, 1));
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
        let file = squatted.join(directory::file_name(1, 1));
        fs::create_dir(&squatted).unwrap();
        fs::write(&file, "").unwrap();
        symlink(&squatted, parent.path().join(default_name(me))).unwrap();

        let problems = problems(parent.path(), 0);
        assert_eq!(problems.len(), 2, "{problems:?}");
        assert!(problems.concat().contains(&format!("belongs to uid {me}")));
        assert!(file.exists());
    }
}
