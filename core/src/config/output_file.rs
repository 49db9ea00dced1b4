//! The files that settings name for output, with `%d` for the pid.

use std::ffi::CStr;
use std::io::{Cursor, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::process::getpid;

use crate::sys::private_fd::PrivateFd;
use crate::sys::signal::write_without_signal;
use crate::sys::{Errno, Result};

/// Adds to the file that `template` names for this process, in one write.
pub(crate) fn append(template: &Path, line: &[u8]) -> Result<usize> {
    let mut buffer = [0; libc::PATH_MAX as usize];
    let path = with_pid(template, &mut buffer).ok_or(Errno::NAMETOOLONG)?;
    // Without NONBLOCK, a FIFO that nobody reads would hang the program.
    let flags = OFlags::WRONLY
        | OFlags::APPEND
        | OFlags::CREATE
        | OFlags::CLOEXEC
        | OFlags::NOCTTY
        | OFlags::NONBLOCK;
    PrivateFd::open(|| rustix::fs::open(path, flags, Mode::from_raw_mode(0o644)))?
        .with(|file| write_without_signal(file, line))
}

/// `template` with the pid for each `%d`, if that fits in the zeroed `buffer`.
fn with_pid<'a>(template: &Path, buffer: &'a mut [u8]) -> Option<&'a CStr> {
    let mut path = Cursor::new(&mut *buffer);
    let mut rest = template.as_os_str().as_bytes();
    while let Some(at) = rest.windows(2).position(|pair| pair == b"%d") {
        path.write_all(&rest[..at]).ok()?;
        write!(path, "{}", getpid().as_raw_nonzero()).ok()?;
        rest = &rest[at + 2..];
    }
    path.write_all(rest).ok()?;
    CStr::from_bytes_until_nul(buffer).ok()
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    use super::*;

    #[test]
    fn lines_are_appended_to_the_file_named_for_the_pid() {
        let directory = tempfile::tempdir().unwrap();
        let template = directory.path().join("%d-%d.log");
        append(&template, b"one\n").unwrap();
        append(&template, b"two\n").unwrap();
        let pid = std::process::id();
        let file = directory.path().join(format!("{pid}-{pid}.log"));
        assert_eq!(std::fs::read(file).unwrap(), b"one\ntwo\n");
    }

    #[test]
    fn an_overlong_name_is_refused() {
        let template = PathBuf::from("%d".repeat(5000));
        assert_eq!(append(&template, b"line\n"), Err(Errno::NAMETOOLONG));
    }
}
