//! What the servers of all workloads do.

use std::io::{self, ErrorKind, Read, Write};

use anyhow::Result;
use serde::Serialize;

use crate::bench::plan::MESSAGE_BYTES;

pub fn echo(link: &mut (impl Read + Write)) -> io::Result<()> {
    let mut message = [0; MESSAGE_BYTES];
    link.read_exact(&mut message)?;
    link.write_all(&message)
}

/// A server works until its first error, which should be the client hanging up.
pub fn until_hang_up(error: io::Error) -> Result<()> {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Ok(()),
        _ => Err(error.into()),
    }
}

pub fn reply(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?)
}
