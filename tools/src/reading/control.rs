//! The changes that a reader can make. None writes a word that the process writes, and the
//! process takes no part in any.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::{Context, Result, ensure};
use log::LevelFilter;
use sockaccel_core::stats::Sums;
use sockaccel_core::stats::format::{self, BASELINE_OFFSET, WORD_BYTES, header};
use sockaccel_core::sys::mapping::file_size_allowed;
use zerocopy::IntoBytes;

use super::decode::Image;

pub fn zero(file: &File) -> Result<()> {
    let image = Image::read(file, 0)?.context("damaged: it has lost its header")?;
    let (magic, rest) = image.words.as_bytes().split_at(WORD_BYTES);
    let file = for_writing(file)?;
    // Readers ignore a baseline that has no magic yet.
    write(&file, &[0; WORD_BYTES], BASELINE_OFFSET)?;
    write(&file, rest, BASELINE_OFFSET + WORD_BYTES as u64)?;
    write(&file, magic, BASELINE_OFFSET)
}

pub fn set_log_level(file: &File, level: LevelFilter) -> Result<()> {
    let word = format::encode_log_level(level);
    let offset = header::LOG_LEVEL * WORD_BYTES;
    write(&for_writing(file)?, word.as_bytes(), offset as u64)
}

pub fn note_printed(file: &File, sums: &Sums) -> Result<()> {
    let offset = header::PRINTED.start * WORD_BYTES;
    write(
        &for_writing(file)?,
        sums.get(header::SUMS).as_bytes(),
        offset as u64,
    )
}

/// Goes by the descriptor, since the name may lead to another file by now.
pub fn for_writing(file: &File) -> Result<File> {
    let user = rustix::process::geteuid();
    ensure!(
        user.is_root() || user.as_raw() == file.metadata()?.uid(),
        "only its owner and root may change it"
    );
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    (File::options().read(true).write(true).open(path)).context("cannot open it for writing")
}

fn write(file: &File, bytes: &[u8], offset: u64) -> Result<()> {
    ensure!(
        file_size_allowed(offset + bytes.len() as u64),
        "cannot write to it under this limit on file size (ulimit -f)"
    );
    file.write_all_at(bytes, offset)
        .context("cannot write to it")
}
