//! The tables of iptables-legacy. They give no notice of a change, so they are read and compared.

use std::hash::Hasher;

use rustc_hash::FxHasher;
use rustix::net::{AddressFamily, SocketType};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::fickle::Dependence;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result, proc};

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const NAME_LEN: usize = 32;
/// The entries follow the name and their size, at this offset.
const ENTRIES: usize = 40;
/// From an entry's length to its counters, and theirs.
const COUNTERS: usize = 6;
const COUNTERS_LEN: usize = 16;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Info {
    name: [u8; NAME_LEN],
    _hooks_and_count: [u32; 12],
    size: u32,
}

struct Family {
    list: &'static str,
    family: AddressFamily,
    level: i32,
    /// Where an entry has its length.
    length_at: usize,
}

const FAMILIES: [Family; 2] = [
    Family {
        list: "/proc/thread-self/net/ip_tables_names",
        family: AddressFamily::INET,
        level: libc::IPPROTO_IP,
        length_at: 90,
    },
    Family {
        list: "/proc/thread-self/net/ip6_tables_names",
        family: AddressFamily::INET6,
        level: libc::IPPROTO_IPV6,
        length_at: 142,
    },
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Digest {
    hash: u64,
    pub dependence: Dependence,
}

/// For each family, its list of tables and a socket to ask through, once they are needed.
#[derive(Default)]
pub struct Tables([[Option<PrivateFd>; 2]; 2]);

impl Tables {
    /// A digest of every rule, or `None` if there is no table.
    pub fn digest(&mut self) -> Result<Option<Digest>> {
        let (mut hasher, mut dependence) = (None, Dependence::default());
        for (family, [list, socket]) in FAMILIES.iter().zip(&mut self.0) {
            let list = match list {
                Some(list) => list,
                // The list comes with the kernel's module.
                None if rustix::fs::stat(family.list).err() == Some(Errno::NOENT) => continue,
                none => none.insert(proc::open(family.list)?),
            };
            // Asking for a table that is not listed would make it.
            for name in proc::read_whole(list)
                .ok_or(Errno::IO)?
                .split(|&byte| byte == b'\n')
            {
                let socket = match &mut *socket {
                    _ if name.is_empty() => continue,
                    Some(socket) => socket,
                    none => none.insert(PrivateFd::socket(family.family, SocketType::DGRAM, None)?),
                };
                let hasher = hasher.get_or_insert_with(FxHasher::default);
                match family.rules(socket, name) {
                    Ok(rules) => {
                        hasher.write(&rules);
                        dependence.add_extension(|name| has_extension(&rules, name));
                    }
                    // It is being replaced, and so will differ.
                    Err(Errno::AGAIN) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(hasher.map(|hasher| Digest {
            hash: hasher.finish(),
            dependence,
        }))
    }
}

/// Each match or target starts on a multiple of 8, with two bytes of length and then its name. Other
/// bytes that look like one only cost further proofs.
fn has_extension(table: &[u8], name: &[u8]) -> bool {
    let is_named = |text: &[u8]| text.starts_with(name) && text.get(name.len()) == Some(&0);
    (2..table.len()).step_by(8).any(|at| is_named(&table[at..]))
}

impl Family {
    /// A table, without its counters.
    fn rules(&self, socket: &PrivateFd, name: &[u8]) -> Result<Vec<u8>> {
        let mut info = Info::new_zeroed();
        (info.name.get_mut(..name.len()).ok_or(Errno::PROTO)?).copy_from_slice(name);
        socket.with_socket(|socket| socket.ask((self.level, GET_INFO), &mut info))?;
        let mut table = [&info.name[..], info.size.as_bytes()].concat();
        table.resize(ENTRIES + info.size as usize, 0);
        socket.with_socket(|socket| socket.ask((self.level, GET_ENTRIES), &mut table[..]))?;
        let mut at = ENTRIES + self.length_at;
        while let Some(entry) = table.get_mut(at..at + COUNTERS + COUNTERS_LEN) {
            entry[COUNTERS..].fill(0);
            at += usize::from(u16::from_ne_bytes([entry[0], entry[1]]).max(1));
        }
        Ok(table)
    }
}
