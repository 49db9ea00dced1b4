//! The key of the rdma ring. It is read at start-up, before a server drops its privileges.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags};

use super::error::ConfigError;
use super::names::RDMA_KEY_FILE;
use crate::sys::private_fd::close_quietly;

const LENGTHS: RangeInclusive<usize> = 16..=4096;

#[derive(Clone, PartialEq, Eq)]
pub struct Key(Vec<u8>);

impl Key {
    pub(super) fn read(path: &Path) -> Result<Self, ConfigError> {
        let refuse = |cause: &dyn fmt::Display| {
            let path = path.to_string_lossy();
            ConfigError::new(
                RDMA_KEY_FILE,
                format_args!("{}: {cause}", path.escape_debug()),
            )
        };
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = rustix::fs::open(path, flags, Mode::empty()).map_err(|error| refuse(&error))?;
        let mut bytes = vec![0; LENGTHS.end() + 1];
        let found = rustix::fs::fstat(&file).and_then(|status| {
            match FileType::from_raw_mode(status.st_mode) {
                FileType::RegularFile => Ok(Some((status, rustix::io::read(&file, &mut bytes)?))),
                _ => Ok(None),
            }
        });
        close_quietly(file);
        let (status, len) = (found.map_err(|error| refuse(&error))?)
            .ok_or_else(|| refuse(&"it is not a regular file"))?;
        let (mode, owner) = (status.st_mode, status.st_uid);
        if ![0, rustix::process::geteuid().as_raw()].contains(&owner) {
            return Err(refuse(&format_args!(
                "the key belongs to uid {owner}, who could replace it; run chown on it"
            )));
        }
        if mode & 0o077 != 0 {
            return Err(refuse(&format_args!(
                "others have access to the key (mode {:03o}); run chmod 600 on it",
                mode & 0o777
            )));
        }
        // Editors differ over the last newline.
        let key = bytes[..len].trim_ascii_end();
        if !LENGTHS.contains(&len) || !LENGTHS.contains(&key.len()) {
            return Err(refuse(&format_args!(
                "a key has {} to {} bytes",
                LENGTHS.start(),
                LENGTHS.end()
            )));
        }
        Ok(Self(key.to_vec()))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Key(..)")
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn read(text: &str, mode: u32) -> Result<Key, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
        Key::read(file.path()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_key_is_private_and_long_enough() {
        let text = "0123456789abcdef\n";
        assert_eq!(read(text, 0o600).unwrap().bytes(), b"0123456789abcdef");
        for mode in [0o640, 0o604, 0o620] {
            assert!(read(text, mode).unwrap_err().contains("others have access"));
        }
        for bad in ["", &text[1..], &"k".repeat(4097)] {
            assert!(read(bad, 0o400).unwrap_err().contains("16 to 4096 bytes"));
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        // Only root can give a file away.
        if std::os::unix::fs::chown(&file, Some(4321), None).is_ok() {
            let error = Key::read(file.path()).unwrap_err().to_string();
            assert!(error.contains("belongs to uid 4321"), "{error}");
        }
        let error = Key::read(Path::new("/")).unwrap_err().to_string();
        assert_eq!(error, "ACCEL_RDMA_KEY_FILE: /: it is not a regular file");
    }
}
