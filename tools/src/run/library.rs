//! Finding the library and naming it in LD_PRELOAD.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const LIBRARY: &str = "libsockaccel.so";
/// What separates the entries of LD_PRELOAD. It has no way to quote them.
const SEPARATORS: &[u8] = b" :";

/// A path to the library beside this executable, in a form that LD_PRELOAD can carry.
pub fn library_path() -> Result<PathBuf> {
    let executable = std::env::current_exe().context("cannot find the accel executable")?;
    let library = executable.with_file_name(LIBRARY);
    ensure!(
        library.is_file(),
        "{library:?} is missing: `cargo build --release` puts it beside accel"
    );
    if fits_preload(&library) {
        return Ok(library);
    }
    link_in_home(&library).with_context(|| {
        format!("LD_PRELOAD cannot carry the space, colon or dollar sign in {library:?}")
    })
}

/// The loader also expands `$LIB`, `$ORIGIN` and `$PLATFORM`.
fn fits_preload(path: &Path) -> bool {
    let is_special = |byte| SEPARATORS.contains(byte) || *byte == b'$';
    !path.as_os_str().as_bytes().iter().any(is_special)
}

/// Not in a temporary directory: once that is cleaned, another user could put a library there.
fn link_in_home(library: &Path) -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let home = std::env::home_dir()
        .filter(|home| home.is_absolute() && fits_preload(home))
        .filter(|home| home.metadata().is_ok_and(|home| home.uid() == user))
        .context("a link to it needs a home directory of your own with a plain name")?;

    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    let directory = home.join(format!(".cache/sockaccel/{:016x}", hasher.finish()));
    let link = directory.join(LIBRARY);
    let made = DirBuilder::new()
        .recursive(true)
        .mode(0o755)
        .create(&directory)
        .and_then(|()| symlink(library, &link));
    if !fs::read_link(&link).is_ok_and(|target| target == library) {
        made.with_context(|| format!("cannot link to it from {link:?}"))?;
    }
    Ok(link)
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
