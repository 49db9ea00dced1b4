//! A veth pair from `near`, in the test's namespace, to `far`, in another.

use std::fs::File;
use std::io::Write;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::proto::{FlowKey, Protocol};
use crate::ring::FlowTag;
use crate::ring::bpf::FileArray;
use crate::ring::nic::Obstacle;
use crate::ring::nic::device::{Frames, Nic};
use crate::ring::xdp::nic::Holder;
use crate::ring::xdp::setup::drive;
use crate::ring::xdp::{Attachment, Seat, Token, Uplink};
use crate::stats::{Reason, RingStats};
use crate::sys::network::{Interface, interfaces};
use crate::sys::{Errno, await_condition};

pub const TEST_TIMEOUT: Duration = Duration::from_secs(10);
pub const NEAR_MAC: [u8; 6] = [2, 0, 0, 0x80, 0, 1];
pub const FAR_MAC: [u8; 6] = [2, 0, 0, 0x80, 0, 2];
pub const NEAR: &str = "10.0.0.1:7000";
pub const FAR: &str = "10.0.0.2:9000";
pub const NEAR_V6: &str = "[fd00::1]:7000";
pub const FAR_V6: &str = "[fd00::2]:9000";

pub struct Wire {
    original: File,
    near: File,
    far: File,
    pub stats: RingStats,
}

fn current_namespace() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

fn new_namespace() -> Result<File, Errno> {
    // SAFETY: only the descriptor table is unsafe to unshare.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.map(|()| current_namespace())
}

fn enter(namespace: &File) {
    move_into_link_name_space(namespace.as_fd(), None).unwrap();
}

pub fn ip(arguments: &str) -> String {
    let output = Command::new("ip").args(arguments.split(' ')).output();
    let output = output.expect("ip, of iproute2, is needed");
    assert!(output.status.success(), "ip {arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn skip(why: &str) {
    assert!(env::var_os("CI").is_none(), "{why}");
    // The test harness hides what eprintln prints.
    writeln!(std::io::stderr(), "skipped: {why}").unwrap();
}

impl Wire {
    /// Runs the calling test again in a process of its own, and gives the wire only there. A child that
    /// another test starts would otherwise keep this one's sockets and links open until its exec.
    pub fn isolated(queues: u32) -> Option<Self> {
        const INSIDE: &str = "SOCKACCEL_TEST_ISOLATED";
        if env::var_os(INSIDE).is_some() {
            return Self::new(queues);
        }
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap()])
            .env(INSIDE, "1")
            .stderr(Stdio::inherit())
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        assert!(said.contains("ok. 1 passed"), "{said}\n{}", output.status);
        None
    }

    /// Moves this thread to the near namespace, or says why the test is skipped.
    pub fn new(queues: u32) -> Option<Self> {
        let original = current_namespace();
        let Ok(far) = FileArray::of_sockets(1).and_then(|_| new_namespace()) else {
            skip("XDP tests need root, and a kernel with AF_XDP");
            return None;
        };
        let wire = Self {
            original,
            near: new_namespace().unwrap(),
            far,
            stats: RingStats::unpublished(),
        };
        let queues = format!("numrxqueues {queues} numtxqueues {queues}");
        let far = format!("/proc/{}/fd/{}", std::process::id(), wire.far.as_raw_fd());
        ip(&format!(
            "link add near {queues} type veth peer name far {queues} netns {far}"
        ));
        configure("near", 1, 2);
        wire.at_far_end(|| configure("far", 2, 1));
        await_running("near");
        wire.at_far_end(|| await_running("far"));
        Some(wire)
    }

    pub fn at_far_end<T>(&self, act: impl FnOnce() -> T) -> T {
        enter(&self.far);
        let outcome = act();
        enter(&self.near);
        outcome
    }

    pub fn try_open(&self) -> Result<Box<dyn Nic>, Reason> {
        Ok(open_alone(&interface("near"), self.stats.clone())?)
    }

    /// As a guardian has it, for several processes.
    pub fn attach(&self) -> Arc<Attachment> {
        Arc::new(Attachment::new(&interface("near"), true).unwrap())
    }

    pub fn join(&self, attachment: &Arc<Attachment>) -> Box<dyn Nic> {
        take_seat(attachment, &interface("near"), self.stats.clone()).unwrap()
    }

    pub fn open(&self) -> Box<dyn Nic> {
        self.try_open().unwrap()
    }

    /// Moves the near end's addresses to `upper`, which is no veth, and opens that.
    pub fn open_macvlan(&self) -> Box<dyn Nic> {
        ip("address flush dev near");
        ip("link set near address 02:00:00:00:00:07");
        ip("link add upper link near type macvlan");
        configure("upper", 1, 2);
        await_running("upper");
        // It stands in for a NIC whose driver has no XDP of its own.
        let mut upper = interface("upper");
        upper.kind = crate::sys::network::InterfaceKind::Ethernet;
        open_alone(&upper, self.stats.clone()).unwrap()
    }

    /// A kernel socket at the far end.
    pub fn peer(&self, from: &str, to: &str) -> UdpSocket {
        let socket = self.at_far_end(|| listen(from));
        socket.connect(to).unwrap();
        socket
    }
}

pub fn open_alone(interface: &Interface, stats: RingStats) -> Result<Box<dyn Nic>, Obstacle> {
    let attachment = Attachment::new(&Uplink::of(interface)?.device, true)?;
    take_seat(&Arc::new(attachment), interface, stats)
}

pub fn take_seat(
    attachment: &Arc<Attachment>,
    interface: &Interface,
    stats: RingStats,
) -> Result<Box<dyn Nic>, Obstacle> {
    let token = Token::new().map_err(|_| Obstacle::NoPrivilege)?;
    let place = (interface, &Uplink::of(interface)?);
    let (seat, access) = Seat::take(Arc::clone(attachment), place, Some(&token), true)?;
    let parts = (Holder::Process(seat), access, Some(token));
    Ok(Box::new(drive(parts, place, false, stats).unwrap()))
}

impl Drop for Wire {
    fn drop(&mut self) {
        enter(&self.original);
    }
}

/// Neighbours are fixed, so that no datagram waits for one.
pub fn configure(name: &str, host: u8, peer: u8) {
    ip(&format!(
        "link set {name} address 02:00:00:80:00:0{host} up"
    ));
    ip(&format!("address add 10.0.0.{host}/24 dev {name}"));
    ip(&format!("address add fd00::{host}/64 dev {name} nodad"));
    for prefix in ["10.0.0.", "fd00::"] {
        ip(&format!(
            "neighbour add {prefix}{peer} lladdr 02:00:00:80:00:0{peer} dev {name}"
        ));
    }
}

pub fn await_running(name: &str) {
    let is_running = || ip(&format!("link show {name}")).contains("state UP");
    assert!(await_condition(TEST_TIMEOUT, is_running));
}

pub fn interface(name: &str) -> Interface {
    let mut all = interfaces().unwrap().into_iter();
    all.find(|found| found.name == name).unwrap()
}

pub fn listen(address: &str) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket
}

pub fn from_kernel(socket: &UdpSocket) -> Vec<u8> {
    let mut datagram = vec![0; 1 << 16];
    let len = socket.recv(&mut datagram).unwrap();
    datagram[..len].to_vec()
}

pub fn bound(local: &str) -> FlowKey {
    FlowKey::bound(Protocol::Udp, local.parse().unwrap())
}

pub fn install(nic: &mut dyn Nic, key: FlowKey) -> FlowKey {
    nic.install(&key, any_tag()).unwrap();
    key
}

pub fn any_tag() -> FlowTag {
    FlowTag::of(0).unwrap()
}

/// Receives and refills one batch, and returns each frame's buffer and UDP payload.
pub fn take_batch(nic: &mut dyn Nic) -> Vec<(u64, Vec<u8>)> {
    let mut frames = Frames::new();
    nic.receive(&mut frames);
    let copies = frames.iter().map(|frame| {
        // SAFETY: the buffer has not been refilled.
        let bytes = unsafe { &*frame.bytes };
        let headers = if bytes[14] == 0x45 { 42 } else { 62 };
        (frame.buffer, bytes[headers..].to_vec())
    });
    let copies: Vec<_> = copies.collect();
    nic.refill(&copies.iter().map(|copy| copy.0).collect::<Vec<_>>());
    copies
}

/// Waits for at least `count` payloads.
pub fn from_ring(nic: &mut dyn Nic, count: usize) -> Vec<Vec<u8>> {
    let mut payloads = Vec::new();
    await_condition(TEST_TIMEOUT, || {
        loop {
            let batch = take_batch(nic);
            if batch.is_empty() {
                return payloads.len() >= count;
            }
            payloads.extend(batch.into_iter().map(|(_, payload)| payload));
        }
    });
    payloads
}

/// A frame with no UDP checksum, which only IPv4 receivers accept.
pub fn frame(to_mac: [u8; 6], from: &str, to: &str, payload: &[u8]) -> Vec<u8> {
    let (from, to): (SocketAddr, SocketAddr) = (from.parse().unwrap(), to.parse().unwrap());
    let udp_len = payload.len() as u16 + 8;
    let bytes = |words: &[u16]| -> Vec<u8> { words.iter().flat_map(|w| w.to_be_bytes()).collect() };
    let ethertype_and_ip = match (from, to) {
        (SocketAddr::V4(from), SocketAddr::V4(to)) => {
            let addresses = [from, to].map(|end| end.ip().to_bits());
            let mut header = vec![0x4500, udp_len + 20, 0, 0, 0x4011, 0];
            header.extend(
                addresses
                    .iter()
                    .flat_map(|&bits| [(bits >> 16) as u16, bits as u16]),
            );
            header[5] = !((header.iter().copied().map(u32::from).sum::<u32>() % 0xffff) as u16);
            [&[0x0800], &header[..]].concat()
        }
        (SocketAddr::V6(from), SocketAddr::V6(to)) => {
            let front = [0x86dd, 0x6000, 0, udp_len, 0x1140];
            [&front[..], &from.ip().segments(), &to.ip().segments()].concat()
        }
        _ => panic!("the families differ"),
    };
    let udp = bytes(&[from.port(), to.port(), udp_len, 0]);
    [
        &to_mac[..],
        &[2, 0, 0, 0, 0, 9],
        &bytes(&ethertype_and_ip),
        &udp,
        payload,
    ]
    .concat()
}

pub fn queue(nic: &mut dyn Nic, frame: &[u8]) -> bool {
    nic.queue(frame.len(), &mut |buffer| buffer.copy_from_slice(frame))
}
