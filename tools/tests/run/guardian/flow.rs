//! A connection to the peer, and just enough of a borrow to need a guardian.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;

use etherparse::PacketBuilder;
use sockaccel_core::guardian::{self, AWAITING_GUARDIAN, GuardedSocket, Repair, Tuple, block_on};
use sockaccel_core::handover::Refusal;
use sockaccel_core::proto::Protocol;
use sockaccel_core::proto::tcp::Snapshot;
use sockaccel_core::shm::ledger::{self, Ledger, Phase};
use sockaccel_core::sys::kernel_socket::{KernelSocket, OptionName};
use sockaccel_core::sys::private_fd::PrivateFd;

use super::hosts::{TEST_TIMEOUT, eventually, on_peer};

const REPAIR: OptionName = (libc::IPPROTO_TCP, libc::TCP_REPAIR);
const QUEUE: OptionName = (libc::IPPROTO_TCP, libc::TCP_REPAIR_QUEUE);
const SEQUENCE: OptionName = (libc::IPPROTO_TCP, libc::TCP_QUEUE_SEQ);
const WINDOW: OptionName = (libc::IPPROTO_TCP, libc::TCP_REPAIR_WINDOW);
const LARGEST_SEGMENT: OptionName = (libc::IPPROTO_TCP, libc::TCP_MAXSEG);
const RECEIVING: i32 = 1;
const SENDING: i32 = 2;

pub struct Flow {
    pub ours: TcpStream,
    pub theirs: TcpStream,
    pub _listener: TcpListener,
}

impl Flow {
    /// We listen on `address`, and the peer connects to `host`.
    pub fn accepted(address: &str, host: &str) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let target = format!("{host}:{}", listener.local_addr().unwrap().port());
        let theirs = on_peer(|| TcpStream::connect(target).unwrap());
        Self::new(listener.accept().unwrap().0, theirs, listener)
    }

    pub fn connected(host: &str) -> Self {
        let listener = on_peer(|| TcpListener::bind("[::]:0").unwrap());
        let target = format!("{host}:{}", listener.local_addr().unwrap().port());
        let ours = TcpStream::connect(target).unwrap();
        Self::new(ours, listener.accept().unwrap().0, listener)
    }

    pub fn new(ours: TcpStream, theirs: TcpStream, _listener: TcpListener) -> Self {
        for end in [&ours, &theirs] {
            end.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        }
        Self {
            ours,
            theirs,
            _listener,
        }
    }

    pub fn plain() -> Self {
        Self::accepted("0.0.0.0:0", "10.0.0.1")
    }

    /// The accepted ones have ports that take a privilege to bind.
    pub fn of_every_kind() -> [Self; 7] {
        [
            Self::accepted("0.0.0.0:80", "10.0.0.1"),
            Self::accepted("[::]:81", "[fd00::1]"),
            Self::accepted("[::]:82", "10.0.0.1"),
            Self::accepted("[::]:83", "[fe80::1%12]"),
            Self::connected("10.0.0.2"),
            Self::connected("[fd00::2]"),
            Self::connected("[::ffff:10.0.0.2]"),
        ]
    }

    pub fn socket(&self) -> KernelSocket {
        KernelSocket(self.ours.as_raw_fd())
    }

    /// Our end and the peer's, as the wire has them.
    pub fn ends(&self) -> [SocketAddr; 2] {
        let ends = [self.theirs.peer_addr(), self.theirs.local_addr()].map(Result::unwrap);
        ends.map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()))
    }

    pub fn is_in_repair(&self) -> bool {
        self.socket().option(REPAIR) == Ok(1)
    }

    pub fn tuple(&self) -> Tuple {
        let [local, peer] = self.ends();
        Tuple::new(Protocol::Tcp, local, peer)
    }

    pub fn enrol(&self) -> GuardedSocket {
        enrol(&self.ours, &empty_ledger()).unwrap()
    }

    /// If the process dies, the connection cannot be rebuilt.
    pub fn park(&self) -> GuardedSocket {
        let ledger = empty_ledger();
        (ledger.with(|fd| rustix::io::write(fd, &[0xff; 128]))).unwrap();
        self.park_with(&ledger)
    }

    pub fn park_with(&self, ledger: &PrivateFd) -> GuardedSocket {
        let guarded = enrol(&self.ours, ledger).unwrap();
        block_on(guarded.set_repair(self.socket(), Repair::On)).unwrap();
        guarded
    }

    /// Writes down the parked socket's state, with `unsent` as bytes that the program has written.
    pub fn record(&self, file: &PrivateFd, unsent: &[u8]) {
        let [receive_next, send_unacknowledged] = self.sequences();
        let state = Snapshot {
            send_unacknowledged,
            outgoing: unsent.to_vec(),
            receive_next,
            window: self.socket().option(WINDOW).unwrap(),
            ..Snapshot::default()
        };
        let mss_clamp = self.socket().option(LARGEST_SEGMENT).unwrap();
        let ledger = Ledger::open(file, [unsent.len(); 2], mss_clamp, &state.standing());
        ledger.unwrap().set_phase(Phase::Ledger);
    }

    /// The second time, the socket is bound already.
    pub fn borrow_and_give_back_twice(&self) {
        for off in [Repair::Off, Repair::OffWithoutProbe] {
            self.give_back(&self.park(), off);
        }
    }

    pub fn give_back(&self, guarded: &GuardedSocket, off: Repair) {
        assert!(self.is_in_repair());
        self.reconnect(guarded, self.sequences(), guarded.connection.peer);
        block_on(guarded.set_repair(self.socket(), off)).unwrap();
        block_on(guarded.release());
        self.assert_carries_bytes();
    }

    /// The next numbers to receive and to send, in repair mode.
    pub fn sequences(&self) -> [u32; 2] {
        [RECEIVING, SENDING].map(|queue| {
            self.socket().set_option(QUEUE, queue).unwrap();
            self.socket().option(SEQUENCE).unwrap()
        })
    }

    /// Makes the connection anew in repair mode, as a give-back does.
    pub fn reconnect(&self, guarded: &GuardedSocket, sequences: [u32; 2], peer: SocketAddr) {
        rustix::net::connect_unspec(&self.ours).unwrap();
        self.ours.take_error().unwrap();
        for (queue, sequence) in [RECEIVING, SENDING].into_iter().zip(sequences) {
            self.socket().set_option(QUEUE, queue).unwrap();
            self.socket().set_option(SEQUENCE, sequence).unwrap();
        }
        block_on(guarded.rebind(self.socket())).unwrap();
        rustix::net::connect(&self.ours, &peer).unwrap();
        let [next, size] = [sequences[0], 1000];
        let window = [next, size, size, size, next];
        self.socket().set_option(WINDOW, window).unwrap();
    }

    /// An IP packet as the peer would send it.
    pub fn packet(&self, [sequence, acknowledged]: [u32; 2], payload: &[u8]) -> Vec<u8> {
        let [local, peer] = self.ends();
        let ip = match (peer, local) {
            (SocketAddr::V4(from), SocketAddr::V4(to)) => {
                PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), 64)
            }
            (SocketAddr::V6(from), SocketAddr::V6(to)) => {
                PacketBuilder::ipv6(from.ip().octets(), to.ip().octets(), 64)
            }
            _ => unreachable!(),
        };
        let segment = ip.tcp(peer.port(), local.port(), sequence, 1000);
        let mut packet = Vec::new();
        (segment.ack(acknowledged).write(&mut packet, payload)).unwrap();
        packet
    }

    #[track_caller]
    pub fn assert_carries_bytes(&self) {
        for (mut from, to) in [(&self.ours, &self.theirs), (&self.theirs, &self.ours)] {
            from.write_all(b"ping").unwrap();
            assert_eq!(read(to).unwrap(), b"ping");
        }
    }
}

/// Empty at the end of the stream.
pub fn read(mut stream: &TcpStream) -> Result<Vec<u8>, ErrorKind> {
    let mut bytes = [0; 64];
    let len = stream.read(&mut bytes).map_err(|error| error.kind())?;
    Ok(bytes[..len].to_vec())
}

pub fn empty_ledger() -> PrivateFd {
    ledger::create().unwrap()
}

/// Waits for the welcome, where the library would try again later.
pub fn enrol(socket: &impl AsRawFd, ledger: &PrivateFd) -> Result<GuardedSocket, Refusal> {
    eventually(|| guardian::reach(false) != Err(AWAITING_GUARDIAN));
    block_on(GuardedSocket::enrol(
        KernelSocket(socket.as_raw_fd()),
        ledger,
    ))
}
