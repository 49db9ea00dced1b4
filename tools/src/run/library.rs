//! Finding the library and naming it in LD_PRELOAD.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;

use super::library_copy::copy_under;

pub const LIBRARY: &str = "libsockaccel.so";
/// What separates the entries of LD_PRELOAD. It has no way to quote them.
const SEPARATORS: &[u8] = b" :";
const SYSTEM_CACHE: &str = "/var/cache";

/// Empty unless this is an `accel` that `cargo install` made.
const EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/embedded.so"));

/// A path that LD_PRELOAD can carry, to the library that belongs to this executable or to a copy.
pub fn library_path() -> Result<PathBuf> {
    let library = library_origin()?;
    let copy_for_all = |origin, bytes: &[u8]| {
        let copy = || copy_under(Path::new(SYSTEM_CACHE), origin, bytes).ok();
        geteuid().is_root().then(copy)?
    };
    if let [_, ..] = EMBEDDED {
        let copy = copy_for_all(&library, EMBEDDED);
        return (copy.map_or_else(|| copy_in_home(&library, EMBEDDED), Ok))
            .context("cannot unpack the library");
    }
    let fits = fits_preload(&library);
    // Root's program may switch user and exec, and the loader then opens the path as that user.
    if fits && (!geteuid().is_root() || everyone_can_read(&library)) {
        return Ok(library);
    }
    let bytes = std::fs::read(&library).with_context(|| format!("cannot read {library:?}"))?;
    match copy_for_all(&library, &bytes) {
        Some(copy) => Ok(copy),
        None if fits => Ok(library.clone()),
        None => copy_in_home(&library, &bytes).with_context(|| {
            format!("LD_PRELOAD cannot carry the space, colon or dollar sign in {library:?}")
        }),
    }
}

/// The file that has the library. Unlike [`library_path`], it makes no copy.
pub fn library_origin() -> Result<PathBuf> {
    let executable = std::env::current_exe().context("cannot find the accel executable")?;
    match EMBEDDED {
        [] => find_installed(&executable),
        _ => Ok(executable),
    }
}

/// A build has it beside the executable, and a package in the `lib` beside its `bin`.
fn find_installed(executable: &Path) -> Result<PathBuf> {
    let beside = executable.with_file_name(LIBRARY);
    let bin = executable.parent().filter(|bin| bin.ends_with("bin"));
    let packaged = bin.map(|bin| bin.with_file_name("lib").join(LIBRARY));
    let mut candidates = [beside.clone()].into_iter().chain(packaged);
    candidates.find(|path| path.is_file()).with_context(|| {
        format!(
            "{beside:?} is missing: `cargo build --release` puts it beside accel, and \
             `cargo install --path` needs SOCKACCEL_EMBED_LIBRARY=1"
        )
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
fn copy_in_home(origin: &Path, bytes: &[u8]) -> Result<PathBuf> {
    let user = geteuid().as_raw();
    let cache = std::env::home_dir()
        .filter(|home| home.is_absolute() && fits_preload(home))
        .filter(|home| home.metadata().is_ok_and(|home| home.uid() == user))
        .context("a copy of it needs a home directory of your own with a plain name")?
        .join(".cache");
    let copy = copy_under(&cache, origin, bytes)
        .with_context(|| format!("cannot use a copy under {cache:?}"))?;
    ensure!(fits_preload(&copy), "LD_PRELOAD cannot carry {copy:?}");
    Ok(copy)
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
