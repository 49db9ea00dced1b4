//! Answers a real pairing with a message and descriptors made from arbitrary bytes. The pairing has
//! to succeed exactly if they are right. The fuzz target shares this, and needs loopback.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};
use sockaccel_core::proto::{FlowKey, Protocol};
use sockaccel_core::ring::FlowOwner;
use sockaccel_core::ring::local::{Pairing, Progress};
use sockaccel_core::service;
use sockaccel_core::shm::datagram;
use sockaccel_core::stats::Reason;
use sockaccel_core::sys::await_condition;
use sockaccel_core::sys::hook_guard::HookGuard;
use sockaccel_core::sys::kernel_socket::KernelSocket;

const VERSION: u64 = 3;
const PAGE: u64 = 4096;
const CAPACITY: u64 = 16 * PAGE;
const RING_BYTES: u64 = 16 * PAGE;
const MESSAGE_BYTES: usize = 48;

struct Nobody;

impl FlowOwner for Nobody {
    fn on_activity(&self) {}
    fn on_event(&self) {}
}

/// The victim's end comes first.
struct Flow {
    protocol: Protocol,
    sockets: [OwnedFd; 2],
    addresses: [SocketAddr; 2],
}

pub struct Flows {
    flows: [Flow; 2],
    /// A token that is new each time keeps one input's ring from the next.
    token: u64,
}

fn unix_socket() -> OwnedFd {
    net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap()
}

fn memory(len: u64, seals: SealFlags) -> OwnedFd {
    let file = fs::memfd_create("hostile", MemfdFlags::ALLOW_SEALING).unwrap();
    fs::ftruncate(&file, len).unwrap();
    fs::fcntl_add_seals(&file, seals).unwrap();
    file
}

fn socket_end(kind: SocketType) -> OwnedFd {
    let ends = net::socketpair(AddressFamily::UNIX, kind, SocketFlags::empty(), None);
    ends.unwrap().0
}

fn await_service() {
    let guard = HookGuard::enter().unwrap();
    assert!(await_condition(Duration::from_secs(20), || {
        service::start_if_wanted(&guard, &sockaccel_core::call::duties::DUTIES);
        service::require() == Ok(true)
    }));
}

impl Flow {
    fn name(&self) -> SocketAddrUnix {
        let mut ends = self.addresses.map(|address| address.to_string());
        ends.sort();
        let name = format!(
            "sockaccel/{VERSION}/{}/{}",
            self.protocol.name(),
            ends.join("-")
        );
        SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()
    }

    /// Gives the victim's pairing, and our connection to it.
    fn meet(&self, victim_listens: bool) -> (Pairing, OwnedFd) {
        let start = || {
            let key = FlowKey::connected(self.protocol, self.addresses[0], self.addresses[1]);
            let socket = KernelSocket(self.sockets[0].as_raw_fd());
            Pairing::start(
                socket,
                (key, CAPACITY as usize),
                Arc::new(Nobody),
                false,
                || false,
            )
            .unwrap()
        };
        let ours = unix_socket();
        if victim_listens {
            let pairing = start();
            net::connect(&ours, &self.name()).unwrap();
            return (pairing, ours);
        }
        net::bind(&ours, &self.name()).unwrap();
        net::listen(&ours, 1).unwrap();
        (start(), net::accept(&ours).unwrap())
    }

    /// The size of the flow's memory, if an offer may name this capacity.
    fn memory_bytes(&self, capacity: u64) -> Option<u64> {
        let (allowed, slack) = match self.protocol {
            Protocol::Tcp => (PAGE..=CAPACITY, 0),
            Protocol::Udp => (CAPACITY..=64 << 20, datagram::SLACK as u64),
        };
        (allowed.contains(&capacity)).then(|| PAGE + 2 * (capacity + slack))
    }
}

/// The descriptor that belongs in an offer at `position`, or a wrong one.
fn attachment(position: usize, flow_bytes: u64, choice: u8) -> (OwnedFd, bool) {
    let len = [flow_bytes, RING_BYTES][position % 2];
    let wrong = match choice % 32 {
        1 => memory(len, SealFlags::GROW),
        2 => memory(len - 1, SealFlags::SHRINK),
        3 => memory(len + PAGE, SealFlags::SHRINK),
        4 => memory(len, SealFlags::SHRINK | SealFlags::WRITE),
        5 => socket_end(SocketType::DGRAM),
        6 => std::io::pipe().unwrap().0.into(),
        _ if position == 2 => return (socket_end(SocketType::SEQPACKET), true),
        _ => return (memory(len, SealFlags::SHRINK), true),
    };
    (wrong, false)
}

impl Flows {
    pub fn open() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let tcp = Flow {
            protocol: Protocol::Tcp,
            addresses: [client.local_addr().unwrap(), client.peer_addr().unwrap()],
            sockets: [client.into(), listener.accept().unwrap().0.into()],
        };
        let ends = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let udp = Flow {
            protocol: Protocol::Udp,
            addresses: ends.each_ref().map(|end| end.local_addr().unwrap()),
            sockets: ends.map(OwnedFd::from),
        };
        Self {
            flows: [tcp, udp],
            token: 0,
        }
    }

    /// Returns whether the victim accepted the message.
    pub fn drive(&mut self, mut input: &[u8]) -> bool {
        let mut byte = || input.split_off_first().copied().unwrap_or(0);
        let (flow, is_hello) = (&self.flows[usize::from(byte() % 2)], byte() % 4 == 0);
        self.token += 1;
        let inode = fs::fstat(&flow.sockets[1]).unwrap().st_ino;
        let mut fields = [VERSION, self.token, inode, CAPACITY, 1, 1];
        for _ in 0..byte() % 3 {
            let (field, number) = (&mut fields[[0, 2, 3, 3, 4, 5][byte() as usize % 6]], byte());
            let bit = 1 << (number % 64);
            *field = [bit, bit >> 32, *field ^ bit, !u64::from(number)][byte() as usize % 4];
        }
        let mut message = fields.map(u64::to_ne_bytes).concat();
        if byte() % 8 == 1 {
            message.resize(byte() as usize % 64 + 1, 0);
        }
        let [version, _, claimed_inode, capacity, _, _] = fields;
        let flow_bytes = flow.memory_bytes(capacity);
        let count = if byte() % 4 == 1 { byte() % 8 } else { 3 };
        let (attached, are_right): (Vec<_>, Vec<_>) = (0..if is_hello { 0 } else { count })
            .map(|position| attachment(position.into(), flow_bytes.unwrap_or(PAGE), byte()))
            .unzip();
        let is_right = (version, claimed_inode, message.len()) == (VERSION, inode, MESSAGE_BYTES)
            && capacity.is_power_of_two()
            && capacity >= PAGE
            && (is_hello || flow_bytes.is_some() && are_right == [true; 3]);

        await_service();
        let (mut pairing, connection) = flow.meet(is_hello);
        let attached: Vec<_> = attached.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(attached.is_empty() || control.push(SendAncillaryMessage::ScmRights(&attached)));
        let data = [IoSlice::new(&message)];
        net::sendmsg(&connection, &data, &mut control, SendFlags::empty()).unwrap();

        let outcome = pairing.advance();
        let is_accepted = match outcome {
            Ok(Progress::Paired(_)) => !is_hello,
            Ok(Progress::Waiting(Reason::Pairing)) => is_hello,
            // Rings that nobody joined last for a second, and a fuzzer can make thousands.
            Err(refusal) if refusal.reason == Reason::OutOfResources => return false,
            Ok(Progress::Waiting(_)) | Err(_) => false,
        };
        assert_eq!(is_accepted, is_right, "{fields:?} with {are_right:?}");
        is_accepted
    }
}
