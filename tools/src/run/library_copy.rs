//! A copy of the library in a cache, for when it has no path of its own that will do.

use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use rustix::process::geteuid;
use tempfile::NamedTempFile;

use super::library::LIBRARY;

/// An up-to-date copy of `bytes` under `cache`, which only its owner and root can replace. It takes
/// the place of an earlier copy from the same `origin`.
pub fn copy_under(cache: &Path, origin: &Path, bytes: &[u8]) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    origin.hash(&mut hasher);
    let name = format!("sockaccel/{:016x}", hasher.finish());
    (DirBuilder::new().recursive(true).mode(0o755)).create(cache.join(&name))?;
    // Without links, the directories that are checked are the ones that the loader goes through.
    let directory = cache.join(name).canonicalize()?;
    directory.ancestors().try_for_each(check_protected)?;

    let copy = directory.join(LIBRARY);
    let is_current =
        check_protected(&copy).is_ok() && fs::read(&copy).is_ok_and(|found| found == bytes);
    if !is_current {
        // Running programs have the earlier copy mapped, so it is replaced and never rewritten.
        let mut file = NamedTempFile::new_in(&directory)?;
        file.write_all(bytes)?;
        for path in file.path().ancestors().take(3) {
            fs::set_permissions(path, Permissions::from_mode(0o755))?;
        }
        file.persist(&copy)?;
    }
    // Fails on a noexec mount, as the loader would.
    rustix::fs::access(&copy, Access::EXEC_OK)?;
    Ok(copy)
}

fn check_protected(path: &Path) -> io::Result<()> {
    let found = fs::symlink_metadata(path)?;
    // In a user namespace, root's files show under another number.
    let trusted = [geteuid().as_raw(), 0, fs::metadata("/")?.uid()];
    let is_sticky = found.is_dir() && found.mode() & libc::S_ISVTX != 0;
    let is_shared = found.mode() & (libc::S_IWGRP | libc::S_IWOTH) != 0 && !is_sticky;
    if is_shared || !trusted.contains(&found.uid()) {
        return Err(io::Error::other(format!(
            "another user could change {path:?}"
        )));
    }
    Ok(())
}
