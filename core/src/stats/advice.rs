//! What would change each reason. `accel run --report` and docs/troubleshooting.md come from here.

use super::Reason::{self, *};

/// Each starts with a capital and ends with a full stop. Code is between backticks.
#[rustfmt::skip]
const ADVICE: &[(Reason, &str)] = &[
    (Disabled, "Unset `ACCEL_ENABLE`, or set it to 1."),
    (BadSettings, "Correct the setting or rule that the program's log names. `accel run` checks them before it starts the program."),
    (LocalRingOff, "Unset `ACCEL_LOCAL`, or set it to 1."),
    (ExcludedByRule, "Change the `use os` or `use kernel` rule that matches it, in `ACCEL_RULES` or in the file that `ACCEL_CONFIG_FILE` names. `accel config` shows which file is read, and `ACCEL_UNMATCHED`."),
    (Udp, "No setting changes this. Unicast and multicast can be accelerated."),
    (Listening, "Nothing is wrong: each accepted connection is judged by itself."),
    (NotConnected, "Nothing is wrong, unless the program's connect failed."),
    (NotBusy, "Keep connections open for longer, or lower `ACCEL_BORROW_AFTER`. A flow this short usually gains nothing from a ring."),
    (PeerNotLocal, "For a peer in another container, run `accel guardian --listen /run/sockaccel` on the host and mount that directory in both. For another host, name the interface in `ACCEL_XDP`, or use a NIC with verbs."),
    (PeerNotAccelerated, "Start the peer with `accel run` too, from the same version. If it is, `accel stats` shows its own reason."),
    (Pairing, "Pairing takes a few more sends and receives at both ends. If it never ends, check that the peer runs under `accel run`. A lower `ACCEL_BORROW_AFTER` starts it sooner."),
    (PartnerRefused, "Run both ends in one user namespace, each as the user that owns its socket. `ACCEL_LOG=debug` at the peer shows its side."),
    (UnseenBytes, "No setting changes this: the program has to send and receive through libc, which Go and static programs do not."),
    (SharedWithProcess, "Close the socket in the processes that do not use it. It is borrowed again once one process holds it."),
    (HandedOver, "Open sockets with `SOCK_CLOEXEC`, so that other programs do not inherit them. One that is passed on purpose stays on the kernel."),
    (Stdio, "Use read and write in place of fdopen and dprintf, on a descriptor above 2."),
    (SocketOption, "Leave the option unset, if the program has a setting for it. `strace -e setsockopt` shows which it sets."),
    (UnservedCall, "Turn off the program's use of splice, urgent data or zero-copy sends, if it has a setting for that."),
    (EpollUse, "Give the socket a plain epoll set that this process made, without `EPOLLEXCLUSIVE`, and do not nest or poll that set."),
    (IoUring, "Switch the program to epoll. For libuv and Node.js, set `UV_USE_IO_URING=0`."),
    (SlowReader, "Have the peer read sooner. A ring's queue holds up to 256 KiB, and less under a small `SO_RCVBUF` or `net.core.wmem_max`."),
    (PeerGaveBack, "This is usual when the peer closes. Otherwise `accel stats` shows the peer's own reason."),
    (PeerDied, "Find out why the peer ended. Its next connection is accelerated again."),
    (Closing, "Nothing is wrong: Linux closes every connection."),
    (OutOfResources, "Raise the limits on open files (`ulimit -n`), processes (`ulimit -u`), file size (`ulimit -f`) or memory."),
    (ProcessChange, "Nothing is wrong: flows go back to the kernel before an exit or an exec."),
    (NoSocketDiagnostics, "Run `modprobe -a tcp_diag udp_diag`, and allow `AF_NETLINK` in the program's sandbox."),
    (KernelBytes, "Look for another process that writes to either end of the connection, or for a reset from the peer."),
    (NoNicRing, "Name the interface in `ACCEL_XDP`, or use a NIC with verbs and leave `ACCEL_VERBS` at auto."),
    (RingStarting, "Keep the flow going for longer: a ring opens in the background, which can take a fraction of a second."),
    (NoPrivilege, "Start `accel run` as root or with those capabilities. TCP on verbs also needs CAP_NET_ADMIN. For a server that drops them, set `ACCEL_TRUST_UNPRIVILEGED=1`, which covers all but the receiving of UDP."),
    (MemlockLimit, "Raise `ulimit -l` (`LimitMEMLOCK=infinity` under systemd), or grant CAP_IPC_LOCK."),
    (RuleRefused, "Steer fewer flows, with `use kernel` rules in `ACCEL_RULES`. `ACCEL_LOG=debug` shows the device's error."),
    (ForeignXdpProgram, "Stop whatever attached it (`ip link show` gives its id), or use a verbs ring. Accelerated programs share an interface if they share a guardian."),
    (LinkDown, "Bring the interface up with `ip link set INTERFACE up`, and check its cable."),
    (NoVerbsLibrary, "Install libibverbs and its providers (`libibverbs1` and `ibverbs-providers` on Debian), or name the interface in `ACCEL_XDP`."),
    (NoRawPackets, "Name the interface in `ACCEL_XDP`, which works with any Ethernet NIC. For IPoIB, use the rdma ring."),
    (DeviceFailed, "Look for the device's error in `dmesg`, and in the log under `ACCEL_LOG=info`."),
    (InterfaceUnsuitable, "Use a NIC, a VLAN, or an active-backup or 802.3ad bond, and no bridge, macvlan or MACsec device, or try an MTU of 1500. Verbs refuses a NIC that has VLANs on it, and most bonds. `ACCEL_LOG=info` names the step that failed."),
    (SharedPort, "Give the socket a port of its own, without `SO_REUSEPORT` or `SO_REUSEADDR`, or use an XDP ring. `ss -uap` shows the others."),
    (NoNextHop, "Check `ip route get PEER` and `ip neighbour`: the route has to be plain unicast, and its next hop has to answer."),
    (Tracked, "Run `modprobe nf_conntrack_netlink`, keep the flow in the default zone, or exempt it with a `notrack` rule."),
    (Translated, "Reach the peer without NAT or such a rule on this host, for example with a container's host network."),
    (Bulk, "Set `ACCEL_BORROW_BULK=1` to keep it on the ring all the same, and measure both."),
    (Idle, "Nothing is wrong: it is borrowed again when it is busy."),
    (TcpFeature, "Turn the feature off. For ECN that is `sysctl net.ipv4.tcp_ecn=0`."),
    (PathTrouble, "Look for loss, or for a changing route or MTU, on the way to the peer."),
    (RepairRefused, "Start the program with `accel run` as root or with CAP_NET_ADMIN in its network namespace, and let its sandbox allow `TCP_REPAIR`."),
    (Encapsulated, "No setting changes this: only the kernel can encrypt or wrap the packets. `ip xfrm policy` shows what applies."),
    (AsymmetricRoute, "Make the peer's segments arrive through the interface that `ip route get PEER` names."),
    (InternalError, "Restart the program, and report the message that `ACCEL_LOG=info` shows."),
    (NoRdmaLibrary, "Install librdmacm and the verbs providers (`librdmacm1` and `ibverbs-providers` on Debian)."),
    (RdmaLibraryInUse, "Turn off the program's own RDMA transport, or leave its flows to that transport."),
    (NoRdmaDevice, "Connect between addresses of interfaces that `rdma link` lists, at both ends."),
    (RdmaUnanswered, "Start the peer with `accel run` and `ACCEL_RDMA_KEY_FILE`. If it has both, `accel stats` there shows its own reason."),
    (RdmaKeyMismatch, "Give both hosts the same key file and the same version, and connect them without NAT."),
    (RdmaNoControl, "Let the firewall pass new TCP connections between the two addresses, on ephemeral ports."),
    (RdmaFailed, "Check the link and `dmesg`. `accel stats` names the completion error under the process's rings."),
    (ConnectedMode, "Run `ip link set INTERFACE type ipoib mode datagram`, or use the rdma ring with `ACCEL_RDMA_KEY_FILE`."),
    (NoSubnetPath, "Run `modprobe rdma_ucm`, and check with `sminfo` that a subnet manager runs."),
    (UnseenWait, "No setting changes this: the program has to wait through libc's poll, select or epoll, which smol and async-std do not."),
    (Unread, "If the program only pauses, raise `ACCEL_UNREAD_MS`. The flow is borrowed again when it is busy."),
    (Wrapped, "If the library need not see borrowed flows, name it in `LD_PRELOAD` too."),
    (Sandboxed, "Allow the calls that docs/compatibility.md lists under Sandboxes."),
    (NotAdmitted, "This passes once the kernel has carried more of the flow. If it stays, a rule drops, rewrites or reroutes it: see `nft list ruleset`, `iptables-save`, `ip xfrm policy` and `tc filter show`."),
    (NoGuardian, "Start the program with `accel run`, install `accel` beside the library, or run `accel guardian --listen /run/sockaccel`."),
    (RulesChanged, "Keep the flow going: its turn comes after a number of calls, which doubles with each give-back. A flow that has stalled may be one that the new rules drop."),
    (NotIntroduced, "Start the peer with `accel run`, and give it the same guardian's directory. A peer on another host needs `ACCEL_XDP` or a NIC with verbs."),
];

impl Reason {
    /// The setting or the fix that would change it. A test checks that every reason has one.
    pub fn advice(self) -> Option<&'static str> {
        let entry = ADVICE.iter().find(|(reason, _)| *reason == self);
        entry.map(|&(_, advice)| advice)
    }
}
