//! The program's `msghdr`: its address and its control messages.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::{iter, mem, ptr, slice};

use libc::{cmsghdr, mmsghdr, msghdr};
use rustix::net::SocketAddrAny;
use rustix::net::addr::{SocketAddrArg, SocketAddrStorage};
use smallvec::SmallVec;

use super::Result;
use super::buffers::{Buffers, BuffersMut};
use super::kernel_socket::{KernelSocket, OptionName};
use super::raw::{input, output, syscall};
use super::span::Span;

const HEADER: usize = size_of::<cmsghdr>();

/// Reads an IPv4 or IPv6 socket address.
///
/// # Safety
/// `address` must be null or have `len` readable bytes.
#[inline]
pub unsafe fn read_address(
    address: *const libc::sockaddr,
    len: libc::socklen_t,
) -> Option<SocketAddr> {
    let len = len as usize;
    if !(size_of::<libc::sockaddr_in>()..=size_of::<SocketAddrStorage>()).contains(&len)
        || !super::fault_guard::can_read(address.cast::<u8>(), len)
    {
        return None;
    }
    // SAFETY: the caller vouches for the bytes, and each arm has checked that there are enough.
    unsafe {
        match c_int::from(address.cast::<libc::sa_family_t>().read_unaligned()) {
            libc::AF_INET => {
                let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 if len >= size_of::<libc::sockaddr_in6>() => {
                SocketAddrAny::read(address.cast(), len as u32)
                    .try_into()
                    .ok()
            }
            _ => None,
        }
    }
}

pub fn parse_address(bytes: &[u8]) -> Option<SocketAddr> {
    // SAFETY: it is a slice.
    unsafe { read_address(bytes.as_ptr().cast(), bytes.len().try_into().ok()?) }
}

/// Cuts the address to fit, and reports its whole length, as Linux does.
///
/// # Safety
/// `target` must have `room` writable bytes.
#[inline]
pub unsafe fn write_address(
    address: SocketAddr,
    target: *mut libc::sockaddr,
    room: &mut libc::socklen_t,
) {
    // SAFETY: the source has `len` bytes, and the caller vouches for the room.
    unsafe {
        address.with_sockaddr(|source, len| {
            ptr::copy_nonoverlapping(source.cast::<u8>(), target.cast(), len.min(*room) as usize);
            *room = len;
        });
    }
}

/// The control messages of a send, up to the first that is malformed, which is given as `None`.
///
/// # Safety
/// The message's control data must be readable.
pub unsafe fn controls(message: &msghdr) -> impl Iterator<Item = Option<(OptionName, &[u8])>> {
    let mut rest: &[u8] = match message.msg_control.is_null() {
        true => &[],
        // SAFETY: the caller vouches for it.
        false => unsafe {
            slice::from_raw_parts(message.msg_control.cast(), message.msg_controllen)
        },
    };
    iter::from_fn(move || {
        // SAFETY: there are enough bytes, and any make a header.
        let header = unsafe { ptr::read_unaligned(rest.get(..HEADER)?.as_ptr().cast::<cmsghdr>()) };
        let all = mem::take(&mut rest);
        Some(all.get(HEADER..header.cmsg_len).map(|data| {
            let padded = header.cmsg_len.next_multiple_of(size_of::<usize>());
            rest = all.get(padded..).unwrap_or(&[]);
            ((header.cmsg_level, header.cmsg_type), data)
        }))
    })
}

/// Sends `payload` without blocking. An IPv6 socket takes an IPv4 address too.
pub fn send_datagram(
    socket: KernelSocket,
    payload: Span<'_>,
    to: SocketAddr,
    controls: &[(OptionName, &[u8])],
) -> Result<usize> {
    let mut buffer = super::buffers::entry(payload.as_ptr());
    let (mut address, mut control) = ([0u64; 4], [0u64; 16]);
    let mut header = msghdr {
        msg_name: address.as_mut_ptr().cast(),
        msg_namelen: size_of_val(&address) as u32,
        msg_iov: &mut buffer,
        msg_iovlen: 1,
        msg_control: control.as_mut_ptr().cast(),
        msg_controllen: size_of_val(&control),
        msg_flags: 0,
    };
    let mut message = Message(&mut header);
    message.set_address(|| to)?;
    let mut description = message.describe(0);
    controls
        .iter()
        .for_each(|(name, data)| description.add(*name, data));
    message.send_to(socket, 0)
}

/// Where a socket's next datagram was sent to, and from where. It can use up a pending error. A
/// receive of another thread's would meanwhile get a control message that it has not asked for.
pub fn peek_ends(socket: KernelSocket) -> Result<Option<[SocketAddr; 2]>> {
    const DESTINATION: [OptionName; 2] = [
        (libc::IPPROTO_IP, libc::IP_ORIGDSTADDR),
        (libc::IPPROTO_IPV6, libc::IPV6_ORIGDSTADDR),
    ];
    let switch = |on: c_int| DESTINATION.map(|option| socket.set_option(option, on));
    let mut control = [0u64; 64];
    let mut header = msghdr {
        msg_name: ptr::null_mut(),
        msg_namelen: 0,
        msg_iov: ptr::null_mut(),
        msg_iovlen: 0,
        msg_control: control.as_mut_ptr().cast(),
        msg_controllen: size_of_val(&control),
        msg_flags: 0,
    };
    let (mut message, _) = (Message(&mut header), switch(1));
    let (peeked, _) = (message.receive_from(socket, libc::MSG_PEEK), switch(0));
    let (_, source) = peeked?;
    let found = (message.controls().flatten()).find(|(name, _)| DESTINATION.contains(name));
    let destination = found.and_then(|(_, address)| parse_address(address));
    Ok(destination.zip(source).map(Into::into))
}

/// The messages of a sendmmsg or a recvmmsg, and how many have been dealt with.
pub struct Batch<'a> {
    entries: *mut [mmsghdr],
    buffers: std::marker::PhantomData<Buffers<'a>>,
    done: usize,
}

impl<'a> Batch<'a> {
    /// # Safety
    /// The entries must be fit, throughout `'a`, for the call that they are used for.
    #[inline]
    pub unsafe fn new(entries: *mut [mmsghdr]) -> Self {
        Self {
            entries,
            buffers: std::marker::PhantomData,
            done: 0,
        }
    }

    #[inline]
    pub fn done(&self) -> usize {
        self.done
    }

    #[inline]
    pub fn left(&self) -> usize {
        self.entries.len() - self.done
    }

    #[inline]
    fn entry(&mut self) -> Option<&mut mmsghdr> {
        // SAFETY: the caller of `new` vouched for them.
        unsafe { &mut *self.entries }.get_mut(self.done)
    }

    #[inline]
    pub fn current(&mut self) -> Option<Message<'_>> {
        Some(Message(&mut self.entry()?.msg_hdr))
    }

    /// The current message's.
    #[inline]
    pub fn buffers(&mut self) -> Option<Buffers<'a>> {
        let header = &self.entry()?.msg_hdr;
        // SAFETY: as above.
        unsafe { Buffers::new(header.msg_iov, header.msg_iovlen) }
    }

    /// Records the current message's length, and moves on.
    #[inline]
    pub fn complete(&mut self, len: usize) {
        if let Some(entry) = self.entry() {
            entry.msg_len = len as u32;
            self.done += 1;
        }
    }
}

/// A message whose pointers are valid.
pub struct Message<'a>(&'a mut msghdr);

impl<'a> Message<'a> {
    /// # Safety
    /// Its pointers must be fit for the methods that are called.
    #[inline]
    pub unsafe fn new(header: &'a mut msghdr) -> Self {
        Self(header)
    }

    /// For a receive.
    #[inline]
    pub fn buffers(&self) -> Option<BuffersMut<'a>> {
        // SAFETY: the maker of the batch vouched for them.
        unsafe { Buffers::new(self.0.msg_iov, self.0.msg_iovlen).map(|it| BuffersMut::new(it)) }
    }

    #[inline]
    pub fn has_address(&self) -> bool {
        !self.0.msg_name.is_null() && self.0.msg_namelen > 0
    }

    #[inline]
    pub fn address(&self) -> Option<SocketAddr> {
        // SAFETY: as above.
        unsafe { read_address(self.0.msg_name.cast(), self.0.msg_namelen) }
    }

    #[inline]
    pub fn controls(&self) -> impl Iterator<Item = Option<(OptionName, &[u8])>> {
        // SAFETY: as above.
        unsafe { controls(self.0) }
    }

    #[inline]
    pub fn set_address(&mut self, address: impl FnOnce() -> SocketAddr) -> Result<()> {
        let (name, room) = (self.0.msg_name.cast::<u8>(), &mut self.0.msg_namelen);
        if name.is_null() {
            return Ok(());
        }
        let address = address();
        // SAFETY: the room is the receive's to write, and is written only if it can be.
        unsafe {
            let len = address.with_sockaddr(|_, len| len.min(*room));
            let is_good = super::fault_guard::can_write(name, len as usize);
            is_good
                .then(|| write_address(address, name.cast(), room))
                .ok_or(super::Errno::FAULT)
        }
    }

    /// For a send.
    #[inline]
    pub fn has_readable_controls(&self) -> bool {
        let room = self.control_room();
        room == 0 || super::fault_guard::can_read(self.0.msg_control.cast::<u8>(), room)
    }

    pub fn clear_address(&mut self) {
        if !self.0.msg_name.is_null() {
            self.0.msg_namelen = 0;
        }
    }

    /// Whether its room for control messages can be written.
    pub fn can_be_described(&self) -> bool {
        let (start, room) = (self.0.msg_control.cast::<u8>(), self.control_room());
        // SAFETY: the room is the receive's to write.
        room == 0 || unsafe { super::fault_guard::can_write(start, room) }
    }

    /// Lets `edit` change the data of each control message that the kernel has written.
    pub fn edit_controls(&mut self, mut edit: impl FnMut(OptionName, &mut [u8])) {
        let start = self.0.msg_control.cast::<u8>();
        let place =
            |(name, data): (_, &[u8])| (name, data.as_ptr().addr() - start.addr(), data.len());
        let places: SmallVec<[_; 8]> = self.controls().flatten().map(place).collect();
        for (name, offset, len) in places {
            // SAFETY: the kernel has just written there.
            edit(name, unsafe {
                slice::from_raw_parts_mut(start.add(offset), len)
            });
        }
    }

    /// Before a receive.
    #[inline]
    pub fn control_room(&self) -> usize {
        self.0.msg_controllen * usize::from(!self.0.msg_control.is_null())
    }

    /// Replaces a number among the control messages that the kernel has written. One that is absent
    /// is added, unless it is 0.
    pub fn amend(&mut self, room: usize, name: OptionName, number: u32) {
        let start = self.0.msg_control.cast::<u8>();
        let found = (self.controls().flatten()).find(|(known, _)| *known == name);
        match found.map(|(_, data)| (data.as_ptr().addr() - start.addr(), data.len())) {
            // SAFETY: the kernel has just written there.
            Some((offset, 4)) => unsafe { start.add(offset).cast::<u32>().write_unaligned(number) },
            // SAFETY: the room is the receive's to write.
            None if number != 0
                && (room == 0 || unsafe { super::fault_guard::can_write(start, room) }) =>
            {
                let message = &mut *self.0;
                Description { message, room }.add(name, &number.to_ne_bytes());
            }
            _ => {}
        }
    }

    /// Starts to write a received message's flags and control data.
    #[inline]
    pub fn describe(&mut self, flags: c_int) -> Description<'_> {
        let room = self.control_room();
        (self.0.msg_flags, self.0.msg_controllen) = (flags, 0);
        Description {
            message: self.0,
            room,
        }
    }

    /// Receives from the kernel without blocking, and also gives the source.
    pub fn receive_from(
        &mut self,
        socket: KernelSocket,
        flags: c_int,
    ) -> Result<(usize, Option<SocketAddr>)> {
        // SAFETY: zeros are a valid address.
        let mut source: libc::sockaddr_in6 = unsafe { mem::zeroed() };
        let mut ours = msghdr {
            msg_name: (&raw mut source).cast(),
            msg_namelen: size_of_val(&source) as u32,
            ..*self.0
        };
        let flags = (flags | libc::MSG_DONTWAIT) as usize;
        let arguments = [socket.0 as usize, output(&mut ours), flags];
        // SAFETY: the kernel checks the program's pointers itself.
        let len = unsafe { syscall(libc::SYS_recvmsg, arguments) }?;
        (self.0.msg_flags, self.0.msg_controllen) = (ours.msg_flags, ours.msg_controllen);
        // SAFETY: it is the address above.
        let source = unsafe { read_address(ours.msg_name.cast(), ours.msg_namelen) };
        if let Some(source) = source {
            self.set_address(|| source)?;
        }
        Ok((len, source))
    }

    /// Sends through the kernel without blocking.
    pub fn send_to(&self, socket: KernelSocket, flags: c_int) -> Result<usize> {
        let flags = (flags | libc::MSG_DONTWAIT) as usize;
        let arguments = [socket.0 as usize, input(self.0), flags];
        // SAFETY: the kernel only reads, and checks the pointers itself.
        unsafe { syscall(libc::SYS_sendmsg, arguments) }
    }

    /// The same with another payload.
    pub fn send_instead(
        &self,
        payload: &[u8],
        socket: KernelSocket,
        flags: c_int,
    ) -> Result<usize> {
        let mut buffer = super::buffers::entry(payload);
        let mut header = msghdr {
            msg_iov: &mut buffer,
            msg_iovlen: 1,
            ..*self.0
        };
        Message(&mut header).send_to(socket, flags)
    }
}

pub struct Description<'a> {
    message: &'a mut msghdr,
    room: usize,
}

impl Description<'_> {
    /// Appends a control message, or as much of it as fits.
    pub fn add(&mut self, (cmsg_level, cmsg_type): OptionName, data: &[u8]) {
        let (used, whole) = (self.message.msg_controllen, HEADER + data.len());
        let cmsg_len = whole.min(self.room - used);
        if cmsg_len < whole {
            self.message.msg_flags |= libc::MSG_CTRUNC;
        }
        if cmsg_len >= HEADER {
            // SAFETY: `cmsg_len` bytes from `used` are within the room that the program gave.
            unsafe {
                let start = self.message.msg_control.cast::<u8>().add(used);
                start.cast::<cmsghdr>().write_unaligned(cmsghdr {
                    cmsg_len,
                    cmsg_level,
                    cmsg_type,
                });
                ptr::copy_nonoverlapping(data.as_ptr(), start.add(HEADER), cmsg_len - HEADER);
            }
            let padded = whole.next_multiple_of(size_of::<usize>());
            self.message.msg_controllen = self.room.min(used + padded);
        }
    }
}
