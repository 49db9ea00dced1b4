//! What the ring asks of a network device's driver.

use std::ffi::c_ulong;
use std::os::fd::AsRawFd;

use zerocopy::IntoBytes;

use crate::sys::netlink::{self, Netlink, Request};
use crate::sys::private_fd::PrivateFd;
use crate::sys::raw::{output, syscall};
use crate::sys::{Errno, Result};

/// The longest of the fixed ethtool structures that are used here. Each begins with its command.
type Words = [u32; 9];

const GET_FLAGS: u32 = 0x25;
const SET_FLAGS: u32 = 0x26;
const STRIPS_TAGS: u32 = 1 << 8;

pub struct Netdev {
    socket: PrivateFd,
    index: u32,
}

/// What a driver can do with XDP. Linux 6.3 and later tell.
#[derive(Clone, Copy)]
pub struct Features {
    pub has_native_hook: bool,
    pub has_zero_copy: bool,
}

impl Netdev {
    pub fn open(index: u32) -> Result<Self> {
        let socket = netlink::open_socket(None)?;
        Ok(Self { socket, index })
    }

    /// Goes by the index, since the name can change.
    fn ask(&self, command: c_ulong, data: &mut [u32]) -> Result<libc::ifreq> {
        self.socket.with(|fd| {
            let fd = fd.as_raw_fd() as usize;
            // SAFETY: zeros make an `ifreq`, both commands take one, and each caller's data has
            // room for its command.
            unsafe {
                let ioctl = |command, request: &mut libc::ifreq| {
                    syscall(libc::SYS_ioctl, [fd, command as usize, output(request)])
                };
                let mut request: libc::ifreq = std::mem::zeroed();
                request.ifr_ifru.ifru_ifindex = self.index.cast_signed();
                ioctl(libc::SIOCGIFNAME, &mut request)?;
                request.ifr_ifru.ifru_data = data.as_mut_ptr().cast();
                ioctl(command, &mut request)?;
                Ok(request)
            }
        })
    }

    fn ethtool(&self, command: u32, value: u32) -> Result<Words> {
        let mut words = Words::default();
        (words[0], words[1]) = (command, value);
        self.ask(libc::SIOCETHTOOL, &mut words).map(|_| words)
    }

    /// The `IFF_` flags.
    pub fn flags(&self) -> Result<i32> {
        let answer = self.ask(libc::SIOCGIFFLAGS, &mut Words::default())?;
        // SAFETY: the command has filled them in.
        Ok(unsafe { answer.ifr_ifru.ifru_flags }.cast_unsigned().into())
    }

    /// How many receive queues are in use.
    pub fn receive_queues(&self) -> Result<u32> {
        const GET_CHANNELS: u32 = 0x3c;
        match self.ethtool(GET_CHANNELS, 0) {
            Ok([.., receive, _, _, combined]) => Ok((receive + combined).max(1)),
            // Drivers with one queue do not bother to answer.
            Err(Errno::OPNOTSUPP) => Ok(1),
            Err(error) => Err(error),
        }
    }

    /// How many buffers the device holds for each receive queue.
    pub fn receive_depth(&self) -> Result<u32> {
        const GET_RING_PARAMETERS: u32 = 0x10;
        let [.., receive, _, _, _] = self.ethtool(GET_RING_PARAMETERS, 0)?;
        Ok(receive)
    }

    /// Says whether it stripped VLAN tags until now.
    pub fn strip_tags(&self, strips: bool) -> Result<bool> {
        let [_, flags, ..] = self.ethtool(GET_FLAGS, 0)?;
        if (flags & STRIPS_TAGS != 0) != strips {
            self.ethtool(SET_FLAGS, flags ^ STRIPS_TAGS)?;
        }
        Ok(flags & STRIPS_TAGS != 0)
    }

    /// One that cannot be asked is taken to.
    pub fn may_always_merge(&self) -> bool {
        self.always_merges() != Ok(false)
    }

    /// Whether it merges the packets that it receives, and cannot be told to stop.
    fn always_merges(&self) -> Result<bool> {
        const GET_OFFLOADS: u32 = 0x3a;
        const GET_NAMES: u32 = 0x1b;
        const OF_OFFLOADS: u32 = 4;
        const NAME_WORDS: usize = 8;
        // Each block has four words, with a bit in each for 32 offloads.
        let [_, blocks, ..] = self.ethtool(GET_OFFLOADS, 0)?;
        let mut states = vec![GET_OFFLOADS, blocks];
        states.resize(2 + 4 * blocks as usize, 0);
        self.ask(libc::SIOCETHTOOL, &mut states)?;
        let mut names = vec![GET_NAMES, OF_OFFLOADS, 0];
        names.resize(3 + 32 * NAME_WORDS * blocks as usize, 0);
        self.ask(libc::SIOCETHTOOL, &mut names)?;
        let is_stuck_on = |bit: usize| {
            let [changeable, _, active, _] = states[2..].as_chunks().0[bit / 32];
            (active & !changeable) >> (bit % 32) & 1 != 0
        };
        let merges =
            |name: &[u8]| name.starts_with(b"rx-gro-hw\0") || name.starts_with(b"rx-lro\0");
        let mut offloads = names[3..].chunks(NAME_WORDS).enumerate();
        Ok(offloads.any(|(bit, name)| merges(name.as_bytes()) && is_stuck_on(bit)))
    }

    pub fn features(&self) -> Option<Features> {
        const GET_DEVICE: [u8; 4] = [1, 1, 0, 0];
        const INDEX: u16 = 1;
        const XDP_FEATURES: u16 = 3;
        const BASIC: u64 = 1;
        const ZERO_COPY: u64 = 1 << 3;
        let mut netlink = Netlink::open(Some(rustix::net::netlink::GENERIC)).ok()?;
        let get_family = [libc::CTRL_CMD_GETFAMILY as u8, 1, 0, 0];
        let request = Request::new(libc::GENL_ID_CTRL as u16, &get_family)
            .with(libc::CTRL_ATTR_FAMILY_NAME as u16, b"netdev\0");
        let (_, family) = netlink.get::<u32>(&request).ok()?;
        let request = Request::new(family.value(libc::CTRL_ATTR_FAMILY_ID as u16)?, &GET_DEVICE)
            .with(INDEX, &self.index.to_ne_bytes());
        let features: u64 = netlink.get::<u32>(&request).ok()?.1.value(XDP_FEATURES)?;
        Some(Features {
            has_native_hook: features & BASIC != 0,
            has_zero_copy: features & ZERO_COPY != 0,
        })
    }
}
