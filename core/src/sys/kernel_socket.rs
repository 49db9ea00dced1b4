//! Questions and orders for one of the program's sockets.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use linux_raw_sys::net::tcp_info;
use rustix::net::RecvFlags;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::fault::{self, Step};
use super::plain::Plain;
use super::poll::{self, Events};
use super::raw::{input, output, syscall};
use super::tcp_info::TcpInfo;
use super::{Errno, Result};

/// A socket option's level and name.
pub type OptionName = (c_int, c_int);

pub const PEEK_OFFSET: OptionName = (libc::SOL_SOCKET, libc::SO_PEEK_OFF);

/// SO_MEMINFO, in bytes of the kernel's own reckoning.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Memory {
    pub received: u32,
    pub receive_buffer: u32,
    _sending: u32,
    pub send_buffer: u32,
    _reserved: u32,
    pub queued: u32,
    _other: [u32; 2],
    /// In packets, its filter's included.
    pub drops: u32,
}

/// The number of a descriptor that the program owns. Using a stale one fails, and is never unsound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelSocket(pub RawFd);

impl KernelSocket {
    pub(crate) fn with<T>(self, call: impl FnOnce(BorrowedFd<'_>) -> Result<T>) -> Result<T> {
        if self.0 < 0 {
            return Err(Errno::BADF);
        }
        // SAFETY: the calls made through this neither close the descriptor nor keep it.
        call(unsafe { BorrowedFd::borrow_raw(self.0) })
    }

    /// Whatever the kernel leaves unwritten is zero.
    pub fn option<T: FromBytes + IntoBytes>(self, option: OptionName) -> Result<T> {
        let mut value = T::new_zeroed();
        self.ask(option, &mut value).map(|()| value)
    }

    /// Reads an option whose value also holds the question.
    pub fn ask<T: FromBytes + IntoBytes + ?Sized>(
        self,
        (level, name): OptionName,
        value: &mut T,
    ) -> Result<()> {
        fault::check(Step::Socket)?;
        let mut len = size_of_val(value) as libc::socklen_t;
        let (fd, level, name) = (self.0 as usize, level as usize, name as usize);
        let arguments = [fd, level, name, output(value), output(&mut len)];
        // SAFETY: the kernel writes at most `len` bytes, and any bytes make a `T`.
        unsafe { syscall(libc::SYS_getsockopt, arguments) }.map(drop)
    }

    pub fn set_option<T: IntoBytes + Immutable>(self, option: OptionName, value: T) -> Result<()> {
        fault::check(Step::Socket)?;
        let (level, name) = (option.0 as usize, option.1 as usize);
        let arguments = [self.0 as usize, level, name, input(&value), size_of::<T>()];
        // SAFETY: the kernel only reads `value`.
        unsafe { syscall(libc::SYS_setsockopt, arguments) }.map(drop)
    }

    /// Makes the BPF `program` the socket's filter, in place of any other.
    pub fn attach_filter(self, program: BorrowedFd<'_>) -> Result<()> {
        self.set_option((libc::SOL_SOCKET, libc::SO_ATTACH_BPF), program.as_raw_fd())
    }

    /// For an option that a null value removes.
    pub fn clear_option(self, (level, name): OptionName) -> Result<()> {
        // SAFETY: there is nothing to read.
        unsafe {
            syscall(
                libc::SYS_setsockopt,
                [self.0 as usize, level as usize, name as usize],
            )
        }
        .map(drop)
    }

    pub fn has_filter(self) -> bool {
        let mut instructions: libc::socklen_t = 0;
        let (level, name) = (libc::SOL_SOCKET as usize, libc::SO_GET_FILTER as usize);
        let arguments = [self.0 as usize, level, name, 0, output(&mut instructions)];
        // SAFETY: given a length of 0, the kernel writes only the length.
        let result = unsafe { syscall(libc::SYS_getsockopt, arguments) };
        // An eBPF filter cannot be read back.
        instructions > 0 || result == Err(Errno::ACCESS)
    }

    /// Attaches a filter that lets nothing through.
    pub fn drop_all_input(self) -> Result<()> {
        self.cut_input(0)
    }

    /// Attaches a filter that lets through this many bytes of each packet.
    pub fn cut_input(self, len: u32) -> Result<()> {
        let return_len = u64::from(libc::BPF_RET | libc::BPF_K) | u64::from(len) << 32;
        let program = [1, input(&return_len)];
        self.set_option((libc::SOL_SOCKET, libc::SO_ATTACH_FILTER), program)
    }

    pub fn remove_filter(self) -> Result<()> {
        self.set_option((libc::SOL_SOCKET, libc::SO_DETACH_FILTER), 0)
    }

    /// SO_RCVTIMEO or SO_SNDTIMEO.
    pub fn timeout(self, name: c_int) -> Option<Duration> {
        let [seconds, micros]: [u64; 2] = self.option((libc::SOL_SOCKET, name)).ok()?;
        let timeout = Duration::from_secs(seconds) + Duration::from_micros(micros);
        (!timeout.is_zero()).then_some(timeout)
    }

    pub fn status_flags(self) -> Result<rustix::fs::OFlags> {
        self.with(|fd| rustix::fs::fcntl_getfl(fd))
    }

    pub fn is_open(self) -> bool {
        self.with(|fd| rustix::io::fcntl_getfd(fd)).is_ok()
    }

    pub fn survives_exec(self) -> bool {
        (self.with(|fd| rustix::io::fcntl_getfd(fd))).is_ok_and(|flags| flags.is_empty())
    }

    pub fn inode(self) -> Result<u64> {
        self.with(|fd| Ok(rustix::fs::fstat(fd)?.st_ino))
    }

    /// The user whose routing rules apply to it.
    pub fn owner(self) -> Result<u32> {
        Ok(self.status()?.st_uid)
    }

    /// It makes the call as the loader does.
    pub fn status(self) -> Result<rustix::fs::Stat> {
        self.with(|fd| rustix::fs::statat(fd, c"", rustix::fs::AtFlags::EMPTY_PATH))
    }

    /// `None` for any other kind of file.
    pub fn socket_inode(self) -> Option<u32> {
        let status = self.status().ok()?;
        (status.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(status.st_ino as u32)
    }

    pub fn local_address(self) -> Option<SocketAddr> {
        let address = self.with(|fd| rustix::net::getsockname(fd));
        address.ok()?.try_into().ok()
    }

    pub fn peer_address(self) -> Option<SocketAddr> {
        let address = self.with(|fd| rustix::net::getpeername(fd));
        address.ok()??.try_into().ok()
    }

    /// The pid and the uid at the other end of a Unix socket. The pid is 0 if it is of a namespace
    /// that we cannot see, which rustix takes for an error.
    pub fn peer_credentials(self) -> Result<(u32, u32)> {
        let [pid, uid, _gid]: [u32; 3] = self.option((libc::SOL_SOCKET, libc::SO_PEERCRED))?;
        Ok((pid, uid))
    }

    /// Where the connecting end sent its SYN, if connection tracking follows the flow.
    pub fn original_destination(self, is_ipv4: bool) -> Option<SocketAddr> {
        let level = if is_ipv4 {
            libc::IPPROTO_IP
        } else {
            libc::IPPROTO_IPV6
        };
        let address: [u8; size_of::<libc::sockaddr_in6>()] =
            self.option((level, libc::SO_ORIGINAL_DST)).ok()?;
        let ip = super::netlink::ip_from(&address[if is_ipv4 { 4..8 } else { 8..24 }])?;
        Some((ip, u16::from_be_bytes([address[2], address[3]])).into())
    }

    pub fn duplicate_privately(self) -> Result<super::private_fd::PrivateFd> {
        self.with(|fd| super::private_fd::Registry::lock().duplicate(fd))
    }

    /// Those of `wanted` that hold now, and any of [`poll::BROKEN`].
    pub fn events(self, wanted: Events) -> Events {
        let mut entries = [poll::entry(self.0, wanted)];
        let _ = poll::check(&mut entries);
        entries[0].revents as Events
    }

    pub fn tcp_info(self) -> Result<TcpInfo> {
        let mut info = tcp_info::zeroed();
        self.ask((libc::IPPROTO_TCP, libc::TCP_INFO), info.bytes_mut())?;
        Ok(TcpInfo::new(info))
    }

    fn queue_length(self, request: libc::Ioctl) -> Result<u64> {
        fault::check(Step::Socket)?;
        let mut len: c_int = 0;
        let arguments = [self.0 as usize, request as usize, output(&mut len)];
        // SAFETY: each request used here writes one int.
        unsafe { syscall(libc::SYS_ioctl, arguments) }?;
        Ok(len as u64)
    }

    pub fn unread(self) -> Result<u64> {
        self.queue_length(libc::FIONREAD)
    }

    /// The bytes that the peer has not acknowledged, sent or not.
    pub fn outgoing(self) -> Result<u64> {
        self.queue_length(libc::TIOCOUTQ)
    }

    /// For unicast in the family of `like`: its own, or else the default.
    pub fn ttl(self, like: IpAddr) -> Result<u8> {
        let name = match like {
            IpAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_TTL),
            IpAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS),
        };
        self.option::<c_int>(name).map(|ttl| ttl as u8)
    }

    pub fn unsent(self) -> Result<u64> {
        self.queue_length(libc::SIOCOUTQNSD as libc::Ioctl)
    }

    /// Whether the next byte to read is in the place of an urgent one.
    pub fn is_at_mark(self) -> bool {
        const SIOCATMARK: libc::Ioctl = 0x8905;
        self.queue_length(SIOCATMARK) == Ok(1)
    }

    pub fn memory(self) -> Result<Memory> {
        self.option((libc::SOL_SOCKET, libc::SO_MEMINFO))
    }

    pub fn peek(self, bytes: &mut [u8]) -> Result<usize> {
        fault::check(Step::Socket)?;
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        self.with(|fd| rustix::net::recv(fd, bytes, flags).map(|(len, _)| len))
    }

    /// How many bytes have ever been read from the socket.
    pub fn total_read(self) -> Result<u64> {
        let received =
            |info: TcpInfo| (info.bytes_received).wrapping_sub(info.received_fin().into());
        let (received, unread) = self.at_one_moment(received, libc::FIONREAD)?;
        Ok(received.wrapping_sub(unread))
    }

    /// How many bytes have ever been written to it, plus one for the SYN on the connecting side.
    pub fn total_written(self) -> Result<u64> {
        let (acked, queued) = self.at_one_moment(|info| info.bytes_acked, libc::TIOCOUTQ)?;
        Ok(acked + queued)
    }

    /// Reads a total and a queue's length with no segment arriving in between.
    fn at_one_moment(self, total: fn(TcpInfo) -> u64, queue: libc::Ioctl) -> Result<(u64, u64)> {
        let mut before = total(self.tcp_info()?);
        for _ in 0..8 {
            let queued = self.queue_length(queue)?;
            let after = total(self.tcp_info()?);
            if after == before {
                return Ok((after, queued));
            }
            before = after;
        }
        Err(Errno::AGAIN)
    }

    /// Sends what Nagle's algorithm or a cork is holding.
    pub fn push(self) {
        const NO_DELAY: OptionName = (libc::IPPROTO_TCP, libc::TCP_NODELAY);
        if self.unsent() != Ok(0)
            && let Ok(usual) = self.option::<c_int>(NO_DELAY)
        {
            let _ = self.set_option(NO_DELAY, 1);
            let _ = self.set_option(NO_DELAY, usual);
        }
    }

    /// Ends the delay of ACKs, until it next answers what it has received.
    pub fn acknowledge(self) {
        let _ = self.set_option((libc::IPPROTO_TCP, libc::TCP_QUICKACK), 1);
    }

    /// Sends without blocking and without SIGPIPE.
    pub fn send(self, bytes: *const [u8]) -> Result<usize> {
        fault::check(Step::Socket)?;
        let flags = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as usize;
        let start = bytes.expose_provenance();
        let arguments = [self.0 as usize, start, bytes.len(), flags];
        // SAFETY: the kernel only reads `bytes`, and checks the range itself.
        unsafe { syscall(libc::SYS_sendto, arguments) }
    }

    /// See [`super::network::namespace`].
    pub fn namespace(self) -> Option<u64> {
        self.option((libc::SOL_SOCKET, libc::SO_NETNS_COOKIE)).ok()
    }

    /// It takes CAP_NET_ADMIN.
    pub fn open_namespace(self) -> Result<super::private_fd::PrivateFd> {
        const SIOCGSKNS: usize = 0x894c;
        // SAFETY: the request has no argument, and returns a descriptor that nothing else owns.
        super::private_fd::PrivateFd::open(|| unsafe {
            syscall(libc::SYS_ioctl, [self.0 as usize, SIOCGSKNS])
                .map(|fd| OwnedFd::from_raw_fd(fd as RawFd))
        })
    }

    /// How many datagrams wait to be read, counting no further than `most`.
    pub fn count_datagrams(self, most: u32) -> u32 {
        // A receive would use up a pending error.
        if self.events(poll::READABLE) != poll::READABLE || self.set_option(PEEK_OFFSET, 0).is_err()
        {
            return 0;
        }
        let flags = (libc::MSG_PEEK | libc::MSG_TRUNC | libc::MSG_DONTWAIT) as usize;
        let peek = |_: &u32| {
            // SAFETY: there is no buffer to write to.
            unsafe { syscall(libc::SYS_recvfrom, [self.0 as usize, 0, 0, flags]) }.is_ok()
        };
        let count = (0..most).take_while(peek).count();
        let _ = self.set_option(PEEK_OFFSET, -1);
        count as u32
    }

    pub fn connect(self, peer: SocketAddr) -> Result<()> {
        fault::check(Step::Socket)?;
        self.with(|fd| rustix::net::connect(fd, &peer))
    }

    pub fn disconnect(self) -> Result<()> {
        fault::check(Step::Socket)?;
        self.with(|fd| rustix::net::connect_unspec(fd))
    }

    pub fn has_error(self) -> bool {
        self.events(0) & libc::POLLERR as Events != 0
    }

    /// SO_ERROR.
    pub fn take_error(self) -> Option<Errno> {
        let pending = self.with(|fd| rustix::net::sockopt::socket_error(fd));
        pending.ok()?.err()
    }

    /// Makes both ends see ECONNRESET.
    pub fn reset(self) {
        let _ = self.disconnect();
        // After the error, reads then give end of file, as after a peer's reset. A connection that had
        // closed already gets no error, and its reads have to go on failing with ENOTCONN.
        if self.has_error() {
            let _ = self.with(|fd| rustix::net::shutdown(fd, rustix::net::Shutdown::Both));
        }
    }
}
