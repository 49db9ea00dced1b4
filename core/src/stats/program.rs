//! A program is the process that first publishes, and all that are forked from it.

use std::iter::successors;

use rustix::process::geteuid;

use super::directory::{Directory, FileId};
use super::format::{self, WORD_BYTES, header, record};
use super::totals;
use crate::sys::anchor::Anchor;
use crate::sys::atomic_ref::AtomicRef;
use crate::sys::program::exec_name;
use crate::sys::{Result, proc};

/// The newest. Unlike the rest of the stats, a forked child keeps it.
static TOTALS: AtomicRef<Totals> = AtomicRef::none();

#[derive(Clone)]
pub(super) struct Program {
    id: FileId,
    hostname: String,
}

/// There is one for each user that the program forks as, since each has a directory of its own.
struct Totals {
    program: Program,
    id: FileId,
    user: u32,
    /// So the file counts as abandoned once the last of the program's processes has gone.
    anchor: Anchor,
    earlier: Option<&'static Totals>,
}

fn all_totals() -> impl Iterator<Item = &'static Totals> {
    successors(TOTALS.get(), |totals| totals.earlier)
}

/// Those of the user that this process is now.
pub(super) fn current_totals() -> Option<FileId> {
    let totals = all_totals().find(|totals| totals.user == geteuid().as_raw());
    totals.map(|totals| totals.id)
}

/// Takes this process out of its program.
pub(super) fn leave() {
    all_totals().for_each(|totals| totals.anchor.release());
    TOTALS.set(None);
}

impl Program {
    pub fn inherited() -> Option<Self> {
        TOTALS.get().map(|totals| totals.program.clone())
    }

    pub fn new(id: FileId) -> Self {
        let hostname = proc::read("/proc/sys/kernel/hostname").unwrap_or_default();
        Self {
            id,
            hostname: hostname.trim_end().into(),
        }
    }

    /// The words before [`header::SUMS`] for one of its files, but for the magic, which comes last.
    pub fn header(&self, file: FileId, file_bytes: usize) -> Vec<u64> {
        let mut words = vec![0; header::SUMS.start];
        for (position, value) in [
            (header::VERSION, format::VERSION),
            (header::HEADER_BYTES, (header::WORDS * WORD_BYTES) as u64),
            (header::RECORD_BYTES, (record::WORDS * WORD_BYTES) as u64),
            (header::FILE_BYTES, file_bytes as u64),
            (header::PID, file.pid.into()),
            (header::NONCE, file.nonce),
        ] {
            words[position] = value;
        }
        words[header::PROGRAM].copy_from_slice(&self.id.encode());
        for (place, text) in [
            (header::COMMAND, exec_name()),
            (header::HOSTNAME, self.hostname.as_bytes()),
        ] {
            place
                .zip(format::encode_text(text))
                .for_each(|(position, word)| words[position] = word);
        }
        words
    }

    /// Makes the totals for the current user. The caller keeps other forks out.
    pub fn start_totals(self, directory: &Directory) -> Result<FileId> {
        totals::check_size_limit()?;
        let (id, file) = directory.create_locked(FileId::totals_name)?;
        let mut words = self.header(id, header::WORDS * WORD_BYTES);
        words.resize(header::WORDS, 0);
        let anchor = file.with(|file| {
            totals::write(file, 0, &words)?;
            totals::write(file, header::MAGIC, &[format::MAGIC])?;
            Anchor::new(file)
        });
        TOTALS.set(Some(Box::leak(Box::new(Totals {
            program: self,
            id,
            user: geteuid().as_raw(),
            anchor: anchor.inspect_err(|_| directory.remove(&id.totals_name()))?,
            earlier: TOTALS.get(),
        }))));
        Ok(id)
    }
}
