//! A connection over loopback, its ledger, and what a client can do to them by itself.

use std::fs::File;
use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use etherparse::PacketBuilder;
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use rustix::net::sockopt::set_socket_linger;
use sockaccel_core::guardian::{Connection, Repair, Tuple, is_in_repair};
use sockaccel_core::proto::tcp::Snapshot;
use sockaccel_core::shm::ledger::{self, Ledger, Phase};
use sockaccel_core::sys::kernel_socket::KernelSocket;
use sockaccel_core::sys::private_fd::PrivateFd;

pub struct Flow {
    pub ours: TcpStream,
    theirs: TcpStream,
    pub tuple: Tuple,
    pub ledger: File,
    /// The same file, as the library holds it.
    private_ledger: PrivateFd,
    /// By the client's own privilege.
    parked_itself: bool,
}

impl Flow {
    pub fn open(listener: &TcpListener, input: &mut Unstructured<'_>) -> Result<Self> {
        let host = *input.choose(&["127.0.0.1", "::1", "::ffff:127.0.0.1"])?;
        let caller = TcpStream::connect((host, listener.local_addr().unwrap().port())).unwrap();
        let mut ends = [caller, listener.accept().unwrap().0];
        ends.rotate_left(input.int_in_range(0..=1)?);
        let [ours, theirs] = ends;
        ours.set_nonblocking(true).unwrap();
        theirs.set_nonblocking(true).unwrap();
        let private_ledger = ledger::create().unwrap();
        let ledger = private_ledger.with(|fd| rustix::io::dup(fd)).unwrap();
        Ok(Self {
            tuple: (Connection::of(KernelSocket(ours.as_raw_fd())).unwrap()).tuple(),
            ours,
            theirs,
            ledger: ledger.into(),
            private_ledger,
            parked_itself: false,
        })
    }

    pub fn socket(&self) -> KernelSocket {
        KernelSocket(self.ours.as_raw_fd())
    }

    pub fn is_parked_by_guardian(&mut self) -> bool {
        let is_parked = is_in_repair(self.socket());
        self.parked_itself &= is_parked;
        is_parked && !self.parked_itself
    }

    pub fn disturb(&mut self, input: &mut Unstructured<'_>) -> Result<()> {
        match input.int_in_range(0..=7)? {
            0 => self.parked_itself |= Repair::On.apply(self.socket()).is_ok(),
            1 => _ = self.socket().disconnect(),
            2 => _ = (&self.theirs).write(input.arbitrary()?),
            3 => _ = self.socket().send(input.arbitrary::<&[u8]>()?),
            4 => _ = rustix::net::shutdown(&self.ours, rustix::net::Shutdown::Write),
            5 => (self.ledger.set_len(input.arbitrary::<u16>()?.into())).unwrap(),
            6 => {
                let offset = input.arbitrary::<u8>()?.into();
                (self.ledger.write_all_at(input.arbitrary()?, offset)).unwrap();
            }
            _ => self.record(input)?,
        }
        Ok(())
    }

    /// Writes a ledger of the right form, which few scribbles would hit.
    fn record(&self, input: &mut Unstructured<'_>) -> Result<()> {
        const LONGEST: usize = 8192;
        let mut state = Snapshot {
            outgoing: vec![1; input.int_in_range(0..=LONGEST)?],
            unread: vec![2; input.int_in_range(0..=LONGEST)?],
            send_unacknowledged: input.arbitrary()?,
            receive_next: input.arbitrary()?,
            ..Snapshot::default()
        };
        state.sent = input.int_in_range(0..=state.outgoing.len())?;
        let window = &mut state.window;
        [window.snd_wnd, window.max_window, window.rcv_wnd] = input.arbitrary()?;
        window.rcv_wup = state.receive_next;
        let (file, mss_clamp) = (&self.private_ledger, input.arbitrary()?);
        let ledger = Ledger::open(file, [LONGEST; 2], mss_clamp, &state.standing()).unwrap();
        ledger.set_phase(*input.choose(&[Phase::Ledger, Phase::Rebuilt, Phase::Kernel])?);
        Ok(())
    }

    /// An IP packet as the peer would send it.
    pub fn packet(&self, input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
        let [local, peer] = self.tuple.ends();
        let ip = match (peer, local) {
            (SocketAddr::V4(from), SocketAddr::V4(to)) => {
                PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), 64)
            }
            (SocketAddr::V6(from), SocketAddr::V6(to)) => {
                PacketBuilder::ipv6(from.ip().octets(), to.ip().octets(), 64)
            }
            _ => unreachable!(),
        };
        let mut packet = Vec::new();
        let segment = ip.tcp(peer.port(), local.port(), input.arbitrary()?, 1000);
        segment.write(&mut packet, b"data").unwrap();
        Ok(packet)
    }
}

impl Drop for Flow {
    /// Connections in TIME_WAIT would use the ports up.
    fn drop(&mut self) {
        for end in [&self.ours, &self.theirs] {
            set_socket_linger(end, Some(Duration::ZERO)).unwrap();
        }
    }
}
