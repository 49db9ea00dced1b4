//! Finding the library and naming it in LD_PRELOAD.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;

use super::library_copy::copy_under;

const LIBRARY: &str = "libsockaccel.so";
/// What separates the entries of LD_PRELOAD. It has no way to quote them.
const SEPARATORS: &[u8] = b" :";
const SYSTEM_CACHE: &str = "/var/cache";

/// A path to the library beside this executable, or to a copy of it, that LD_PRELOAD can carry.
pub fn library_path() -> Result<PathBuf> {
    let executable = std::env::current_exe().context("cannot find the accel executable")?;
    let library = executable.with_file_name(LIBRARY);
    ensure!(
        library.is_file(),
        "{library:?} is missing: `cargo build --release` puts it beside accel"
    );
    let fits = fits_preload(&library);
    // Root's program may switch user and exec, and the loader then opens the path as that user.
    if geteuid().is_root()
        && !(fits && everyone_can_read(&library))
        && let Ok(copy) = copy_under(Path::new(SYSTEM_CACHE), &library)
    {
        return Ok(copy);
    }
    if fits {
        return Ok(library);
    }
    copy_in_home(&library).with_context(|| {
        format!("LD_PRELOAD cannot carry the space, colon or dollar sign in {library:?}")
    })
}

/// The loader also expands `$LIB`, `$ORIGIN` and `$PLATFORM`.
fn fits_preload(path: &Path) -> bool {
    let is_special = |byte| SEPARATORS.contains(byte) || *byte == b'$';
    !path.as_os_str().as_bytes().iter().any(is_special)
}

fn everyone_can_read(file: &Path) -> bool {
    let allows = |path: &Path, bit| path.metadata().is_ok_and(|found| found.mode() & bit != 0);
    let mut directories = file.ancestors().skip(1);
    allows(file, libc::S_IROTH) && directories.all(|directory| allows(directory, libc::S_IXOTH))
}

/// Not in a temporary directory: once that is cleaned, another user could put a library there.
fn copy_in_home(library: &Path) -> Result<PathBuf> {
    let user = geteuid().as_raw();
    let cache = std::env::home_dir()
        .filter(|home| home.is_absolute() && fits_preload(home))
        .filter(|home| home.metadata().is_ok_and(|home| home.uid() == user))
        .context("a copy of it needs a home directory of your own with a plain name")?
        .join(".cache");
    copy_under(&cache, library).with_context(|| format!("cannot use a copy under {cache:?}"))
}

/// The value of LD_PRELOAD that has `library` once, after what was there. Libraries such as
/// sanitizers insist on coming first.
pub fn preload_with(library: &Path) -> OsString {
    let existing = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    let mut preload = OsString::new();
    for entry in existing.as_bytes().split(|byte| SEPARATORS.contains(byte)) {
        let entry = Path::new(std::ffi::OsStr::from_bytes(entry));
        // A second copy, from another build, would borrow the same flows.
        if entry.file_name().is_some_and(|name| name != LIBRARY) {
            preload.push(entry);
            preload.push(":");
        }
    }
    preload.push(library);
    preload
}
