//! The model NIC on an InfiniBand subnet. No interface that a test can make has 20-byte addresses,
//! so these describe one, and its neighbours, as the kernel would.

use std::ffi::{c_int, c_void};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::model::*;
use crate::proto::ipoib::Address;
use crate::proto::{Framing, parse_frame};
use crate::ring::nic::device::Nic;
use crate::ring::verbs::device::{Verbs, can_steer, open_with};
use crate::ring::verbs::ipoib::Directory;
use crate::stats::Reason;
use crate::sys::clock::Moment;
use crate::sys::network::subnet::Manager;
use crate::sys::network::{Interface, InterfaceKind, IpoibLink};
use crate::sys::{Errno, await_condition};

/// What the model refuses in order to be like each of these.
pub const MLX5: &str = "";
pub const MLX4: &str = "source-qpn,flow-tags,ipv6-rules";

const FRAMING: Framing = Framing {
    mac: [0; 6],
    vlan: None,
    accepts_unfinished_checksum: false,
};

pub fn on_subnet(refuse: &str, inject: &str, body: impl FnOnce(&Wire)) -> Option<Report> {
    on_model_with(&[("MODEL_NIC_LINK", "infiniband")], refuse, inject, body)
}

/// The address that the model gives the host with this MAC address.
pub fn host([a, b, c, d, e, f]: [u8; 6]) -> Address {
    let port = u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
    Address {
        qpn: 0x20400 + u32::from(f),
        gid: (0xfe80 << 112 | u128::from(port)).to_be_bytes(),
    }
}

pub fn as_ipoib(name: &str, own: Address, partition: u16) -> Interface {
    let address = [&(0x8000_0000 | own.qpn).to_be_bytes()[..], &own.gid].concat();
    let start = [0, 0xff, 0xff, 0xff, 0xff, 0x12, 0x40, 0x1b];
    let broadcast = [&start[..], &partition.to_be_bytes(), &[0; 6], &[0xff; 4]].concat();
    Interface {
        kind: InterfaceKind::Ipoib(IpoibLink {
            address: address.try_into().unwrap(),
            broadcast: broadcast.try_into().unwrap(),
            is_in_connected_mode: false,
        }),
        mac: FRAMING.mac,
        ..interface(name)
    }
}

pub fn near_as_ipoib() -> Interface {
    as_ipoib("near", host(NEAR_MAC), 0x8001)
}

pub fn open_described(wire: &Wire, interface: &Interface) -> Result<Verbs, Reason> {
    open_with(interface, wire.stats.clone(), open_model_manager, can_steer).map_err(Reason::from)
}

pub fn open_ipoib(wire: &Wire) -> Verbs {
    open_described(wire, &near_as_ipoib()).unwrap()
}

fn open_model_manager() -> crate::sys::Result<Manager> {
    type Open = unsafe extern "C" fn(libc::pid_t) -> *mut c_void;
    type Write = unsafe extern "C" fn(*mut c_void, *const u8, usize) -> c_int;
    // SAFETY: these are the model's types for them. Its files are small, and are left open.
    unsafe {
        let model = libloading::Library::new("libibverbs.so.1").unwrap();
        let open = model.get::<Open>("model_open_manager").unwrap();
        let file = open(libc::getpid()).expose_provenance();
        let write = *model.get::<Write>("model_write_manager").unwrap();
        Ok(Box::new(move |command| {
            match write(file as *mut c_void, command.as_ptr(), command.len()) {
                0 => Ok(()),
                code => Err(Errno::from_raw_os_error(-code)),
            }
        }))
    }
}

pub fn directory(nic: &Verbs) -> Arc<Directory> {
    Arc::clone(&nic.ipoib.as_ref().unwrap().directory)
}

/// Does the service thread's work, as of `now`.
pub fn settle(nic: &Verbs, now: Moment) {
    assert!(await_condition(TEST_TIMEOUT, || !directory(nic).tick(now)));
}

/// The first call for a next hop only asks.
pub fn number_of(nic: &Verbs, ip: IpAddr, neighbour: Option<Address>) -> Result<[u8; 6], Reason> {
    let ask = || {
        directory(nic)
            .number_of((ip, neighbour))
            .map_err(|refusal| refusal.reason)
    };
    assert_eq!(ask(), Err(Reason::RingStarting));
    settle(nic, Moment::now());
    ask()
}

pub fn ip_of(address: &str) -> IpAddr {
    address.parse::<SocketAddr>().unwrap().ip()
}

pub fn far_number(nic: &Verbs, far: &str) -> [u8; 6] {
    number_of(nic, ip_of(far), Some(host(FAR_MAC))).unwrap()
}

pub fn send(nic: &mut Verbs, number: [u8; 6], ends: (&str, &str), payload: &[u8]) {
    assert!(queue_framed(nic, (&FRAMING, number), ends, payload));
    nic.flush();
}

/// Takes a frame as the ring does.
pub fn next_payload(nic: &mut Verbs) -> Vec<u8> {
    let (frame, bytes) = next_frame(nic);
    nic.refill(&[frame.buffer]);
    bytes[parse_frame(&bytes, &FRAMING, false).unwrap().payload].to_vec()
}
