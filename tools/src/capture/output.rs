//! Where a capture goes. It holds payloads, so no other user may be able to read it.

use std::fs::{self, File, Permissions};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};

const PRIVATE: u32 = 0o600;

pub fn standard() -> Result<File> {
    let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    refuse_terminal(&file)?;
    if file.metadata()?.is_file() {
        (file.set_permissions(Permissions::from_mode(PRIVATE)))
            .context("cannot make the file on standard output private")?;
    }
    Ok(file)
}

pub fn create(path: &Path) -> Result<File> {
    match fs::symlink_metadata(path) {
        Ok(existing) if !existing.is_file() => open_special(path),
        existing => {
            // Someone else may own the old file, or have it open.
            let removed = existing.map_or(Ok(()), |_| fs::remove_file(path));
            let mut options = File::options();
            options.write(true).create_new(true).mode(PRIVATE);
            Ok(removed.and_then(|()| options.open(path))?)
        }
    }
    .with_context(|| format!("cannot write to {path:?}"))
}

fn open_special(path: &Path) -> Result<File> {
    // Opening a FIFO waits for its reader, so it is checked before as well.
    check_special(&fs::metadata(path)?)?;
    let file = (File::options().write(true).custom_flags(libc::O_NOCTTY)).open(path)?;
    check_special(&file.metadata()?)?;
    refuse_terminal(&file)?;
    Ok(file)
}

fn check_special(metadata: &fs::Metadata) -> Result<()> {
    let kind = metadata.file_type();
    ensure!(!kind.is_file(), "it is a link; name the file itself");
    ensure!(
        kind.is_fifo() || kind.is_char_device(),
        "it is not a file or a pipe"
    );
    let is_own = metadata.uid() == rustix::process::geteuid().as_raw();
    ensure!(
        !kind.is_fifo() || is_own && metadata.mode() & 0o044 == 0,
        "another user could read it; make it with `mkfifo -m 600`"
    );
    Ok(())
}

fn refuse_terminal(file: &File) -> Result<()> {
    ensure!(
        !file.is_terminal(),
        "pcapng is not for a terminal: use --write FILE, or pipe it into `tcpdump -r -` or \
         `tshark -r -`"
    );
    Ok(())
}

/// Waits for `limit` or a signal, and says whether `output` is a pipe that has lost its reader.
pub fn closes_within(output: &File, limit: Duration) -> bool {
    let mut entries = [PollFd::new(output, PollFlags::empty())];
    poll(&mut entries, limit.try_into().ok().as_ref()) == Ok(1)
}
