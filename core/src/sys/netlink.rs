//! Questions to the kernel over netlink. It answers within the call, so nothing here waits.

use std::iter;
use std::net::IpAddr;
use std::os::fd::RawFd;

use linux_raw_sys::netlink::{nlattr, nlmsghdr};
use rustix::buffer::spare_capacity;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketType};
use smallvec::SmallVec;
use zerocopy::FromBytes;

use super::plain::Plain;
use super::private_fd::PrivateFd;
use super::spare::{self, Kind};
use super::{Errno, Result, address};

/// The most that the kernel puts in one part of a dump.
const LARGEST_REPLY: usize = 32 * 1024;
const ALIGNMENT: usize = libc::NLA_ALIGNTO as usize;

/// `None` is the routing protocol.
pub fn open_socket(protocol: Option<Protocol>) -> Result<PrivateFd> {
    PrivateFd::socket(AddressFamily::NETLINK, SocketType::RAW, protocol)
}

pub struct Request {
    kind: u16,
    body: SmallVec<[u8; 128]>,
}

impl Request {
    pub fn new(kind: u16, fixed_part: &impl Plain) -> Self {
        let body = SmallVec::from_slice(fixed_part.bytes());
        Self { kind, body }
    }

    pub fn with(mut self, attribute: u16, value: &[u8]) -> Self {
        let header = nlattr {
            nla_len: (size_of::<nlattr>() + value.len()) as u16,
            nla_type: attribute,
        };
        self.body.extend_from_slice(header.bytes());
        self.body.extend_from_slice(value);
        let padded = self.body.len().next_multiple_of(ALIGNMENT);
        self.body.resize(padded, 0);
        self
    }

    /// An attribute that holds those which `fill` adds.
    pub fn with_nested(self, attribute: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        let inner = fill(Self::new(self.kind, &()));
        self.with(attribute | libc::NLA_F_NESTED as u16, &inner.body)
    }

    pub fn with_ip(self, attribute: u16, ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(v4) => self.with(attribute, &v4.octets()),
            IpAddr::V6(v6) => self.with(attribute, &v6.octets()),
        }
    }
}

pub struct Netlink {
    protocol: Option<Protocol>,
    socket: Option<PrivateFd>,
    /// No part of an answer is left to read.
    is_drained: bool,
    is_spare: bool,
    buffer: Vec<u8>,
}

impl Drop for Netlink {
    fn drop(&mut self) {
        if let Some(socket) = self
            .socket
            .take()
            .filter(|_| self.is_drained && self.is_spare)
        {
            spare::put_back(Kind::Netlink(self.protocol), socket);
        }
    }
}

/// Opens the socket that the service thread will ask through.
pub fn provide(protocol: Option<Protocol>) {
    spare::provide(Kind::Netlink(protocol), || open_socket(protocol));
}

impl Netlink {
    pub fn open(protocol: Option<Protocol>) -> Result<Self> {
        let socket = spare::take(Kind::Netlink(protocol), || open_socket(protocol))?;
        Ok(Self::new(protocol, socket, true))
    }

    /// One that is closed at its end, even on the service thread.
    pub fn open_apart(protocol: Option<Protocol>) -> Result<Self> {
        Ok(Self::new(protocol, open_socket(protocol)?, false))
    }

    fn new(protocol: Option<Protocol>, socket: PrivateFd, is_spare: bool) -> Self {
        Self {
            protocol,
            socket: Some(socket),
            is_drained: true,
            is_spare,
            buffer: Vec::with_capacity(LARGEST_REPLY),
        }
    }

    pub fn namespace(&self) -> Option<u64> {
        (self.socket.as_ref()?.with_socket(|it| Ok(it.namespace()))).ok()?
    }

    /// Asks for one object.
    pub fn get<T: Plain>(&mut self, request: &Request) -> Result<(T, Attributes<'_>)> {
        self.send(request, 0)?;
        let (object, _) = split_message(self.receive()?)?;
        split_object(object.ok_or(Errno::PROTO)?)
    }

    /// Has the kernel change something.
    pub fn order(&mut self, request: &Request) -> Result<()> {
        self.send(request, libc::NLM_F_ACK)?;
        split_message(self.receive()?).map(drop)
    }

    /// The same for something that may not exist yet.
    pub fn create(&mut self, request: &Request) -> Result<()> {
        self.send(request, libc::NLM_F_ACK | libc::NLM_F_CREATE)?;
        split_message(self.receive()?).map(drop)
    }

    /// Asks for all objects of a kind.
    pub fn dump<T: Plain>(
        &mut self,
        request: &Request,
        mut visit: impl FnMut(T, Attributes<'_>),
    ) -> Result<()> {
        self.send(request, libc::NLM_F_DUMP)?;
        self.is_drained = false;
        loop {
            let mut messages = self.receive()?;
            while !messages.is_empty() {
                let (Some(object), rest) = split_message(messages)? else {
                    self.is_drained = true;
                    return Ok(());
                };
                let (fixed_part, attributes) = split_object(object)?;
                visit(fixed_part, attributes);
                messages = rest;
            }
        }
    }

    fn send(&mut self, request: &Request, flags: i32) -> Result<()> {
        let header = nlmsghdr {
            nlmsg_len: (size_of::<nlmsghdr>() + request.body.len()) as u32,
            nlmsg_type: request.kind,
            nlmsg_flags: (libc::NLM_F_REQUEST | flags) as u16,
            ..Plain::zeroed()
        };
        self.buffer.clear();
        self.buffer.extend_from_slice(header.bytes());
        self.buffer.extend_from_slice(&request.body);
        (self.socket.as_ref().ok_or(Errno::BADF)?)
            .with(|fd| rustix::net::send(fd, &self.buffer, SendFlags::DONTWAIT).map(drop))
    }

    fn receive(&mut self) -> Result<&[u8]> {
        self.buffer.clear();
        let room = spare_capacity(&mut self.buffer);
        (self.socket.as_ref().ok_or(Errno::BADF)?)
            .with(|fd| rustix::net::recv(fd, room, RecvFlags::DONTWAIT))?;
        Ok(&self.buffer)
    }
}

/// A socket that hears of changes.
#[derive(Debug)]
pub struct Notices(PrivateFd);

impl From<PrivateFd> for Notices {
    fn from(socket: PrivateFd) -> Self {
        Self(socket)
    }
}

impl Notices {
    /// Its holder gets each message's header, and can never get more.
    pub fn into_headers_only(self) -> Result<PrivateFd> {
        self.0.with_socket(|socket| {
            socket.cut_input(size_of::<nlmsghdr>() as u32)?;
            socket.set_option((libc::SOL_SOCKET, libc::SO_LOCK_FILTER), 1)
        })?;
        Ok(self.0)
    }

    pub fn open(protocol: Option<Protocol>, groups: &[u32]) -> Result<Self> {
        Self::join(open_socket(protocol)?, groups)
    }

    pub(super) fn join(socket: PrivateFd, groups: &[u32]) -> Result<Self> {
        let (low, high): (Vec<u32>, _) = groups.iter().partition(|&&group| group <= u32::BITS);
        let mask = low.iter().map(|group| 1 << (group - 1)).sum();
        socket.with(|fd| rustix::net::bind(fd, &SocketAddrNetlink::new(0, mask)))?;
        for group in high {
            let join = (libc::SOL_NETLINK, libc::NETLINK_ADD_MEMBERSHIP);
            socket.with_socket(|socket| socket.set_option(join, group))?;
        }
        Ok(Self(socket))
    }

    pub fn socket(&self) -> &PrivateFd {
        &self.0
    }

    /// Readable while there is news. The number can change, as [`PrivateFd::number`] says.
    pub fn fd(&self) -> RawFd {
        self.0.number()
    }

    /// The kind of each datagram's first message. ENOBUFS stands for some that were lost.
    pub fn drain(&self) -> impl Iterator<Item = Result<u16>> {
        /// A storm must not hold the caller. What is left keeps the descriptor readable.
        const MOST: usize = 1024;
        let next = |_| {
            let mut header = nlmsghdr::zeroed();
            (self.0).with(|fd| rustix::net::recv(fd, header.bytes_mut(), RecvFlags::DONTWAIT))?;
            Ok(header.nlmsg_type)
        };
        (0..MOST)
            .map(next)
            .take_while(|kind| *kind != Err(Errno::AGAIN))
    }
}

/// The first message's body, or `None` at the end of a dump; and the other messages.
fn split_message(messages: &[u8]) -> Result<(Option<&[u8]>, &[u8])> {
    let (header, _) = nlmsghdr::split(messages).ok_or(Errno::PROTO)?;
    let (body, rest) = split_record(messages, size_of::<nlmsghdr>(), header.nlmsg_len as usize)
        .ok_or(Errno::MSGSIZE)?;
    if ![libc::NLMSG_ERROR, libc::NLMSG_DONE].contains(&header.nlmsg_type.into()) {
        return Ok((Some(body), rest));
    }
    match i32::read_from_prefix(body) {
        Ok((code @ -4095..0, _)) => Err(Errno::from_raw_os_error(-code)),
        _ => Ok((None, rest)),
    }
}

fn split_object<T: Plain>(object: &[u8]) -> Result<(T, Attributes<'_>)> {
    let (fixed_part, rest) = T::split(object).ok_or(Errno::PROTO)?;
    Ok((fixed_part, Attributes(rest)))
}

/// What follows the header of a message or an attribute of `len` bytes, and the next ones.
fn split_record(bytes: &[u8], header_len: usize, len: usize) -> Option<(&[u8], &[u8])> {
    let body = bytes.get(header_len..len)?;
    let rest = bytes.get(len.next_multiple_of(ALIGNMENT)..);
    Some((body, rest.unwrap_or_default()))
}

#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub(super) &'a [u8]);

impl<'a> Attributes<'a> {
    fn all(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        let mut rest = self.0;
        iter::from_fn(move || {
            let (header, _) = nlattr::split(rest)?;
            let value;
            (value, rest) = split_record(rest, size_of::<nlattr>(), header.nla_len.into())?;
            Some((header.nla_type & libc::NLA_TYPE_MASK as u16, value))
        })
    }

    pub fn bytes(self, wanted: u16) -> Option<&'a [u8]> {
        (self.all()).find_map(|(kind, value)| (kind == wanted).then_some(value))
    }

    /// Those of a list, each of which is nested.
    pub fn elements(self) -> impl Iterator<Item = Self> {
        self.all().map(|(_, value)| Self(value))
    }

    pub fn has(self, wanted: u16) -> bool {
        self.bytes(wanted).is_some()
    }

    /// `None` also if its size is not that of `T`.
    pub fn value<T: FromBytes>(self, wanted: u16) -> Option<T> {
        T::read_from_bytes(self.bytes(wanted)?).ok()
    }

    pub fn text(self, wanted: u16) -> Option<&'a [u8]> {
        self.bytes(wanted)?.split(|&byte| byte == 0).next()
    }

    pub fn ip(self, wanted: u16) -> Option<IpAddr> {
        ip_from(self.bytes(wanted)?)
    }

    /// Empty if it is absent.
    pub fn nested(self, wanted: u16) -> Self {
        Self(self.bytes(wanted).unwrap_or_default())
    }
}

pub fn ip_from(octets: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from))
        .ok()
}

pub fn family_of(ip: IpAddr) -> u8 {
    address::family(ip).as_raw() as u8
}
