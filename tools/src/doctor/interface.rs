//! The rings of a network interface.

use std::ffi::OsStr;
use std::fs;
use std::net::{IpAddr, SocketAddr};

use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;
use sockaccel_core::config::Settings;
use sockaccel_core::probe::{self, XdpRing};
use sockaccel_core::ring::nic::{choose_path, has_verbs_devices};
use sockaccel_core::stats::{Path, Reason};
use sockaccel_core::sys::network::{Interface, InterfaceKind};
use sockaccel_core::sys::privilege;

use super::check::Verdict::{No, Off, Partly, Yes};
use super::check::{Check, Role, Section, Topic, quoted};
use super::{machine, privileges};
use crate::page::counted;

const XDP: Topic = Topic("xdp", Role::Ring);
const VERBS: Topic = Topic("verbs", Role::Ring);
const RDMA: Topic = Topic("rdma", Role::Ring);

/// A section for each, and one for what TCP needs on any of them.
pub fn examine(interfaces: &[Interface], settings: &Settings) -> Vec<Section> {
    let each = interfaces.iter().map(|interface| {
        let mut checks = xdp(interface);
        checks.extend([verbs(interface), rdma(interface, settings)]);
        Section {
            kind: "interface",
            name: Some(interface.name.clone()),
            title: title(interface),
            checks,
        }
    });
    let tcp = interfaces
        .first()
        .map(|_| machine::examine_nic_tcp(settings));
    each.chain(tcp).collect()
}

/// Stands for them all.
pub fn untried(why: &str) -> Section {
    let check = Topic("nic", Role::Ring).is(No, why);
    Section {
        kind: "interfaces",
        name: None,
        title: "Interfaces".into(),
        checks: vec![check.fix("If the program needs their rings, allow what `sandbox` names.")],
    }
}

/// It needs no netlink.
pub fn exists(name: &OsStr) -> bool {
    procfs::net::dev_status()
        .is_ok_and(|all| name.to_str().is_some_and(|name| all.contains_key(name)))
}

fn title(interface: &Interface) -> String {
    let kind = match interface.kind {
        InterfaceKind::Ethernet => "Ethernet, ",
        InterfaceKind::Veth => "veth, ",
        InterfaceKind::Vlan { .. } => "VLAN, ",
        InterfaceKind::Bond(_) => "bond, ",
        InterfaceKind::Ipoib(_) => "IPoIB, ",
        InterfaceKind::Loopback | InterfaceKind::Other => "",
    };
    format!("Interface {} ({kind}MTU {})", interface.name, interface.mtu)
}

/// The ring's check, and one for each thing that would hold the ring back.
fn xdp(interface: &Interface) -> Vec<Check> {
    let name = quoted(&interface.name);
    if let Some(id) = probe::foreign_xdp_program(interface) {
        let finding =
            format!("the XDP program with id {id} is attached, and there can be only one");
        let fix = format!(
            "If `accel stats` shows an xdp ring here, that process has another \
             `ACCEL_GUARDIAN_DIR` or no guardian. Otherwise stop whatever attached it, or run \
             `ip link set dev {name} xdp off`."
        );
        let check = XDP.is(No, finding).because(Reason::ForeignXdpProgram);
        return vec![check.fix(fix)];
    }
    let ring = match probe::xdp(interface) {
        Ok(ring) => ring,
        Err(reason) => return vec![xdp_refused(interface, reason)],
    };
    if ring.always_merges {
        let finding = "the device merges packets and cannot stop, which XDP does not allow";
        let fix = "Let the hypervisor offer `ctrl_guest_offloads`, or no receive offloads.";
        let check = XDP.is(No, finding).because(Reason::InterfaceUnsuitable);
        return vec![check.fix(fix)];
    }
    let finding = match ring.zero_copy {
        Ok((queues, _)) => {
            let queues = counted(queues.into(), "queue");
            format!("zero-copy on {queues} for one process, and shared mode for the others")
        }
        Err(why) => format!("shared mode, since {why}"),
    };
    let check = match choose_path(interface) {
        Ok(Path::Xdp) => XDP.is(Yes, finding),
        _ => (XDP.is(Off, format!("it can have {finding}")))
            .because(Reason::NoNicRing)
            .fix(format!("Start the program with `accel run --xdp {name}`.")),
    };
    let details = [
        memlock(&ring),
        hook(interface, &ring),
        mtu(interface, &ring),
    ];
    [check]
        .into_iter()
        .chain(details.into_iter().flatten())
        .collect()
}

fn xdp_refused(interface: &Interface, reason: Reason) -> Check {
    let (finding, fix) = match (reason, interface.kind) {
        (Reason::NoPrivilege, _) => {
            let needed = CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN | CapabilitySet::BPF;
            let fix = "Let seccomp and the security policy allow `bpf`, `AF_PACKET` and `AF_XDP`.";
            return privileges::refused(XDP, needed, fix);
        }
        (Reason::InterfaceUnsuitable, InterfaceKind::Ethernet | InterfaceKind::Veth) => (
            "the kernel or the driver refused a step",
            "Use Linux 5.11 or later with `CONFIG_XDP_SOCKETS` and `CONFIG_PACKET`.",
        ),
        (Reason::InterfaceUnsuitable, _) => (
            "it takes an Ethernet NIC, a veth, an active-backup or 802.3ad bond, or a VLAN on one \
             of those, and no bridge, macvlan or port of a bond or bridge",
            "Send the flows through such an interface.",
        ),
        _ => return refused(XDP, interface, reason),
    };
    XDP.is(No, finding).because(reason).fix(fix)
}

fn memlock(ring: &XdpRing) -> Option<Check> {
    let (_, bytes) = ring.zero_copy.ok()?;
    let limit = getrlimit(Resource::Memlock).current?;
    if limit >= bytes as u64 || privilege::has(CapabilitySet::IPC_LOCK) {
        return None;
    }
    let wanted = bytes.div_ceil(1024);
    let finding = format!(
        "the limit on locked memory ({}) is too low for zero-copy on every queue",
        privileges::memlock_limit()
    );
    let fix = format!(
        "Raise it with `ulimit -l {wanted}`, which can take root, or `LimitMEMLOCK={wanted}K` under \
         systemd; or grant CAP_IPC_LOCK. All of a user's rings share the limit."
    );
    Some(Topic("memlock", Role::Detail).is(Partly, finding).fix(fix))
}

/// Only attaching would tell whether a driver takes the native hook as it is set up.
fn hook(interface: &Interface, ring: &XdpRing) -> Option<Check> {
    let name = quoted(&interface.name);
    let finding = "the driver offers no native hook as it is set up, and the generic one is slower";
    let fix = format!(
        "Some drivers need half of their queues free (`ethtool -L {name} combined {}`), LRO off \
         (`ethtool -K {name} lro off`) or an MTU of at most 3000. Others have no native hook.",
        ring.queues.div_ceil(2)
    );
    (interface.kind == InterfaceKind::Ethernet && ring.has_native_hook == Some(false))
        .then(|| Topic("hook", Role::Detail).is(Partly, finding).fix(fix))
}

fn mtu(interface: &Interface, ring: &XdpRing) -> Option<Check> {
    let (name, largest) = (quoted(&interface.name), ring.largest_mtu);
    let finding = format!(
        "the xdp ring holds packets of up to {largest} bytes, so TCP and longer datagrams stay on \
         the kernel"
    );
    (interface.mtu > largest).then(|| {
        (Topic("mtu", Role::Detail).is(Partly, finding))
            .because(Reason::InterfaceUnsuitable)
            .fix(format!("Run `ip link set dev {name} mtu {largest}`."))
    })
}

fn verbs(interface: &Interface) -> Check {
    const FINDING: &str = "its device made a queue pair";
    let name = quoted(&interface.name);
    match (probe::verbs(interface), choose_path(interface)) {
        (Ok(()), Ok(Path::Verbs)) => VERBS.is(Yes, FINDING),
        (Ok(()), Ok(_)) => (VERBS.is(Off, format!("{FINDING}, but XDP was asked for")))
            .fix(format!("Take {name} out of `ACCEL_XDP`.")),
        (Ok(()), Err(obstacle)) => (VERBS.is(Off, FINDING).because(obstacle.into())).fix(format!(
            "Start the program with `accel run --verbs {name}`."
        )),
        (Err(Reason::NoPrivilege), _) => {
            privileges::refused(VERBS, CapabilitySet::NET_RAW, DEVICE_ACCESS)
        }
        (Err(reason), _) => refused(VERBS, interface, reason),
    }
}

const DEVICE_ACCESS: &str = "Give this user read and write access to the files in /dev/infiniband.";

fn rdma(interface: &Interface, settings: &Settings) -> Check {
    let is_routable = |ip: &&IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let Some(&address) = interface.addresses.iter().find(is_routable) else {
        if !has_verbs_devices() {
            return refused(RDMA, interface, Reason::NoRdmaDevice);
        }
        let name = quoted(&interface.name);
        let fix = format!("Run `ip address add ADDRESS dev {name}`.");
        return (RDMA.is(No, "a device is found by its address, and there is none")).fix(fix);
    };
    let finding = format!("the device of {address} made a queue pair");
    match probe::rdma(SocketAddr::new(address, 0)) {
        Ok(()) if settings.rdma_key.is_some() => RDMA.is(Yes, finding),
        Ok(()) => RDMA.is(Off, finding).fix(
            "Make a key with `(umask 077; head -c 32 /dev/urandom | base64 >KEY)`, and name it in \
             `ACCEL_RDMA_KEY_FILE` on both hosts.",
        ),
        Err(reason @ Reason::NoPrivilege) => {
            (RDMA.is(No, "the device refused this user").because(reason)).fix(DEVICE_ACCESS)
        }
        Err(reason @ Reason::NoRdmaDevice)
            if has_verbs_devices() && fs::metadata("/dev/infiniband/rdma_cm").is_err() =>
        {
            let check = RDMA.is(No, "/dev/infiniband/rdma_cm is missing");
            (check.because(reason))
                .fix("Run `modprobe rdma_ucm`, and pass that file to a container.")
        }
        Err(reason) => refused(RDMA, interface, reason),
    }
}

/// What the rings have in common.
fn refused(topic: Topic, interface: &Interface, reason: Reason) -> Check {
    use Reason::{MemlockLimit, NoNicRing, NoRdmaDevice, NoRdmaLibrary, NoVerbsLibrary};
    let lacks_device = matches!(reason, NoNicRing | NoRdmaDevice);
    let lacks_library = matches!(reason, NoVerbsLibrary | NoRdmaLibrary);
    let kernel_has_device =
        || fs::read_dir("/sys/class/infiniband").is_ok_and(|mut all| all.next().is_some());
    let found = |finding: &str| topic.is(No, finding).because(reason);
    match reason {
        // Installing a library would not help.
        _ if (lacks_device || lacks_library) && !has_verbs_devices() => match kernel_has_device() {
            true => found("the machine has an RDMA device, but /dev/infiniband is missing")
                .fix("Run `modprobe ib_uverbs`. A container needs `--device /dev/infiniband`."),
            false => found("the machine has no RDMA device").without_errors()
                .fix("If the NIC can do RDMA, load its driver, as with `modprobe mlx5_ib`."),
        },
        _ if lacks_device => found("no RDMA device that could be opened serves this interface").fix(
            "If `rdma link` lists one for it, install its provider (`ibverbs-providers` on Debian), \
             and check that this user can open the files in /dev/infiniband.",
        ),
        NoVerbsLibrary => topic.refused(reason).fix(
            "Install libibverbs and its providers (`libibverbs1` and `ibverbs-providers` on Debian).",
        ),
        MemlockLimit => found(&format!(
            "the limit on locked memory ({}) is too low for the smallest ring",
            privileges::memlock_limit()
        )),
        _ => {
            let advice = reason.advice().unwrap_or_default();
            (topic.refused(reason)).fix(advice.replace("INTERFACE", &quoted(&interface.name)))
        }
    }
}
