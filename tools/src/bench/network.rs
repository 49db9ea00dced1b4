//! The network that the benchmark runs in, and the kernel's count of what it has sent there.

use std::fs;
use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SocketType, socket};
use rustix::process::{Pid, WaitOptions, getegid, geteuid, waitpid};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Network {
    /// A network namespace of our own, with only `lo`.
    Namespace,
    /// The same, inside a user namespace.
    UserNamespace,
    /// The loopback interface that we were started with.
    Shared,
}

impl Network {
    /// Moves this process, which must have one thread, to the most private network it may have.
    pub fn enter() -> Result<Self> {
        if succeeds_in_child(enter_namespace) {
            enter_namespace().context("cannot make a network namespace")?;
            Ok(Self::Namespace)
        } else if succeeds_in_child(enter_user_namespace) {
            enter_user_namespace().context("cannot make a user namespace")?;
            Ok(Self::UserNamespace)
        } else {
            Ok(Self::Shared)
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Namespace | Self::UserNamespace => {
                "Over loopback, in a network namespace of its own."
            }
            Self::Shared => {
                "This system forbids namespaces, so traffic goes over 127.0.0.1 with ephemeral ports,\n\
                 and the segment counts include other programs' traffic."
            }
        }
    }
}

/// Some systems allow `unshare` and then refuse the set-up, and there is no way back out.
fn succeeds_in_child(attempt: fn() -> io::Result<()>) -> bool {
    // SAFETY: the process has one thread, so the child may run any code.
    match unsafe { libc::fork() } {
        -1 => false,
        0 => {
            let failed = attempt().is_err();
            // SAFETY: ends the child without running the parent's exit handlers.
            unsafe { libc::_exit(failed.into()) }
        }
        child => matches!(
            waitpid(Pid::from_raw(child), WaitOptions::empty()),
            Ok(Some((_, status))) if status.exit_status() == Some(0)
        ),
    }
}

fn enter_namespace() -> io::Result<()> {
    // SAFETY: the descriptor table stays as it is.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
    raise_loopback()
}

/// The ids map to themselves, so that the workloads run as the same user, without privilege.
fn enter_user_namespace() -> io::Result<()> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    // SAFETY: the descriptor table stays as it is.
    unsafe { unshare_unsafe(UnshareFlags::NEWUSER) }?;
    fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    enter_namespace()
}

fn raise_loopback() -> io::Result<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru {
            ifru_flags: libc::IFF_UP as _,
        },
    };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as _));
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, whose name ends in a NUL.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The TCP segments and UDP datagrams that the kernel has sent in this network namespace.
pub fn segments_sent() -> Result<u64> {
    let snmp = fs::read_to_string("/proc/net/snmp").context("cannot read /proc/net/snmp")?;
    let counts = counter(&snmp, "Tcp:", "OutSegs").zip(counter(&snmp, "Udp:", "OutDatagrams"));
    let (segments, datagrams) = counts.context("/proc/net/snmp has no count of what was sent")?;
    Ok(segments + datagrams)
}

fn counter(snmp: &str, protocol: &str, heading: &str) -> Option<u64> {
    let mut lines = snmp.lines().filter(|line| line.starts_with(protocol));
    let index = lines.next()?.split(' ').position(|name| name == heading)?;
    lines.next()?.split(' ').nth(index)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_is_found_by_its_heading() {
        let snmp = "Ip: OutSegs\nIp: 1\nTcp: MaxConn InSegs OutSegs\nTcp: -1 7 42\n";
        assert_eq!(counter(snmp, "Tcp:", "OutSegs"), Some(42));
        assert_eq!(counter("Tcp: InSegs\nTcp: 7\n", "Tcp:", "OutSegs"), None);
    }
}
