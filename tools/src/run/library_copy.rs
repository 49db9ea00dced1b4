//! A copy of the library, for when its own path will not do.

use std::fs::{self, File, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use tempfile::NamedTempFile;

/// An up-to-date copy of `library` under `cache`. A rebuilt library replaces its earlier copy.
pub fn copy_under(cache: &Path, library: &Path) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    let ours = cache.join("sockaccel");
    let directory = ours.join(format!("{:016x}", hasher.finish()));
    let copy = directory.join(library.file_name().unwrap_or_default());

    let mut original = File::open(library)?;
    let wanted = original.metadata()?;
    let modified = wanted.modified()?;
    let is_current = copy
        .metadata()
        .is_ok_and(|found| found.len() == wanted.len() && found.modified().ok() == Some(modified));
    if !is_current {
        fs::create_dir_all(&directory)?;
        // Running programs have the earlier copy mapped, so it is replaced and never rewritten.
        let mut file = NamedTempFile::new_in(&directory)?;
        io::copy(&mut original, file.as_file_mut())?;
        file.as_file().set_modified(modified)?;
        for path in [&ours, &directory, file.path()] {
            fs::set_permissions(path, Permissions::from_mode(0o755))?;
        }
        file.persist(&copy)?;
    }
    // Fails on a noexec mount, as the loader would.
    rustix::fs::access(&copy, Access::EXEC_OK)?;
    Ok(copy)
}
