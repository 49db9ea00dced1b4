//! Why a socket is on the kernel.

use super::codes::codes;
use super::format::header::KERNEL_BYTES_BY_REASON;

macro_rules! reasons {
    ($($code:literal $variant:ident $name:literal $text:literal,)*) => {
        codes! {
            /// Why a socket is on the kernel. Codes and names are public: never change or reuse one.
            Reason { $($code $variant $name $text,)* }
        }

        $(const _: () = assert!($code < KERNEL_BYTES_BY_REASON.end - KERNEL_BYTES_BY_REASON.start);)*

        impl Reason {
            pub fn text(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }
    };
}

reasons! {
    1 Disabled "disabled" "acceleration is disabled by ACCEL_ENABLE=0",
    2 BadSettings "bad_settings" "a setting or a rule is invalid",
    3 LocalRingOff "local_ring_off" "the local ring is turned off by ACCEL_LOCAL=0",
    4 ExcludedByRule "excluded_by_rule" "a rule keeps this flow on the kernel",
    5 Udp "udp" "no ring carries this kind of datagram, such as a broadcast",
    6 Listening "listening" "a listening socket carries no data",
    7 NotConnected "not_connected" "the socket is not connected",
    8 NotBusy "not_busy" "the flow has made too few data calls to be borrowed (ACCEL_BORROW_AFTER)",
    9 PeerNotLocal "peer_not_local" "the peer is not in this network namespace",
    10 PeerNotAccelerated "peer_not_accelerated" "the peer is not accelerated: it lacks the shim, runs another version or keeps the flow on the kernel",
    11 Pairing "pairing" "pairing with the peer is under way",
    12 PartnerRefused "partner_refused" "the process that answered does not own the peer's socket, or broke the pairing protocol",
    13 UnseenBytes "unseen_bytes" "the program moved bytes on this socket without the shim seeing them",
    14 SharedWithProcess "shared_with_process" "another process uses this socket",
    15 HandedOver "handed_over" "the socket was passed to another program",
    16 Stdio "stdio" "the socket is used through stdio or is descriptor 0, 1 or 2",
    17 SocketOption "socket_option" "a socket option that changes delivery is set",
    18 UnservedCall "unserved_call" "the program made a call that only the kernel serves, such as splice or urgent data",
    19 EpollUse "epoll_use" "the socket is in an epoll set that is shared with another process, passed on or of unknown origin, or under a closed descriptor",
    20 IoUring "io_uring" "io_uring or kernel AIO may reach the socket, where the shim cannot see",
    21 SlowReader "slow_reader" "the peer stopped reading, so the kernel's larger buffers took over",
    22 PeerGaveBack "peer_gave_back" "the peer gave the flow back",
    23 PeerDied "peer_died" "the peer's process ended",
    24 Closing "closing" "the connection is closing",
    25 OutOfResources "out_of_resources" "descriptors, memory or threads ran out",
    26 ProcessChange "process_change" "the process was about to exit or to start another program",
    27 NoSocketDiagnostics "no_socket_diagnostics" "the kernel offers no socket diagnostics (sock_diag) to check the peer with",
    28 KernelBytes "kernel_bytes" "bytes or an error arrived on the kernel socket while the flow was borrowed",
    29 NoNicRing "no_nic_ring" "no ring serves the interface: it is not named in ACCEL_XDP and has no verbs device",
    30 RingStarting "ring_starting" "the interface's ring or the steering rule is being set up",
    31 NoPrivilege "no_privilege" "the process lacks a capability: verbs needs CAP_NET_RAW (for a group CAP_BPF too), and XDP also CAP_NET_ADMIN and CAP_BPF, unless ACCEL_TRUST_UNPRIVILEGED=1 lends them",
    32 MemlockLimit "memlock_limit" "RLIMIT_MEMLOCK is too low for the ring's buffers",
    34 RuleRefused "rule_refused" "the device refused the steering rule, or its rule table is full",
    35 ForeignXdpProgram "foreign_xdp_program" "the interface already has an XDP program",
    36 LinkDown "link_down" "the interface or its port is down",
    37 NoVerbsLibrary "no_verbs_library" "libibverbs is not installed",
    38 NoRawPackets "no_raw_packets" "the interface's verbs device has no raw packet queue pairs or, for IPoIB, no steering rules",
    39 DeviceFailed "device_failed" "the device reported an error, or was removed",
    40 InterfaceUnsuitable "interface_unsuitable" "the interface's type, MTU, driver or kernel does not allow a ring",
    41 SharedPort "shared_port" "another socket could also receive these datagrams",
    42 NoNextHop "no_next_hop" "the kernel has no plain route to the peer, or has not resolved its neighbour",
    43 Tracked "tracked" "connection tracking follows this flow, and its entry cannot be renewed, has been deleted or is outside the default zone",
    44 Translated "translated" "this host translates the flow's addresses (NAT), or rewrites its TTL or TOS",
    45 Bulk "bulk" "the flow moves bulk data, which the kernel does faster with segmentation offload",
    46 Idle "idle" "the connection is idle",
    47 TcpFeature "tcp_feature" "the connection uses what only the kernel's TCP does, such as ECN, urgent data or an unknown option",
    48 PathTrouble "path_trouble" "retransmissions kept timing out, or the route or its MTU changed",
    49 RepairRefused "repair_refused" "the kernel refused to hand over the connection's state (TCP_REPAIR)",
    50 Encapsulated "encapsulated" "the kernel wraps the flow's packets or holds them back, as for IPsec",
    51 AsymmetricRoute "asymmetric_route" "the peer's segments arrive through another interface than ours leave by",
    57 InternalError "internal_error" "sockaccel met a fault of its own, and borrows nothing more in this process (ACCEL_LOG=info shows it)",
    63 NoRdmaLibrary "no_rdma_library" "librdmacm is not installed",
    64 RdmaLibraryInUse "rdma_library_in_use" "the program has loaded librdmacm itself",
    65 NoRdmaDevice "no_rdma_device" "no RDMA device serves this address, or reaches the peer's",
    66 RdmaUnanswered "rdma_unanswered" "the peer does not answer over RDMA: it lacks the shim, ACCEL_RDMA_KEY_FILE or a device, or keeps the flow on the kernel",
    67 RdmaKeyMismatch "rdma_key_mismatch" "the peer has another key or version, or sees other addresses for this flow (NAT)",
    68 RdmaNoControl "rdma_no_control" "the peer answered over RDMA, but the control connection between the two processes failed (a firewall?)",
    69 RdmaFailed "rdma_failed" "the RDMA queue pair failed, or its device was removed",
    76 ConnectedMode "connected_mode" "the IPoIB interface is in connected mode",
    77 NoSubnetPath "no_subnet_path" "the InfiniBand subnet's administrator gave no usable path to the peer or group, or could not be asked (rdma_ucm)",
    80 UnseenWait "unseen_wait" "the socket is non-blocking, and the program has not been seen to wait for it or to poll it in a loop",
    81 Unread "unread" "input lay unread on the ring, so the program may wait or read where the shim cannot see",
    82 Wrapped "wrapped" "a library that the program is linked with has its own read or write, which a ring would skip",
    83 Sandboxed "sandboxed" "a seccomp filter forbids a system call that the rings need",
    84 NotAdmitted "not_admitted" "the kernel has yet to show that the host's rules (firewall, NAT, IPsec, tc, rp_filter) let this flow through unchanged",
    85 NoGuardian "no_guardian" "no guardian can be reached or started, so a death of the process would lose the connection's last bytes",
    86 RulesChanged "rules_changed" "the host's rules have changed, or may have, and the flow waits for its next turn to be borrowed",
    87 NotIntroduced "not_introduced" "the peer is in another network namespace or on another host, and has not come to the guardian's service",
    88 NoLoopback "no_loopback" "the process cannot connect to its own host, which is how it would pass on a dead peer's bytes",
    95 PartlyBorrowed "partly_borrowed" "a ring carries only one direction or some of the peers, and the rest takes the kernel",
}
