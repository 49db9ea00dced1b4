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
pub fn until_hang_up<T>(mut step: impl FnMut() -> io::Result<T>) -> Result<()> {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    loop {
        if let Err(error) = step() {
            let has_hung_up = matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe);
            return has_hung_up.then_some(()).ok_or(error.into());
        }
    }
}

pub fn reply(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?)
}
