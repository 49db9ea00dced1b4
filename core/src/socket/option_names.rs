//! What `accel stats` calls an option that has sent a socket to the kernel.

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, IPPROTO_UDP, SOL_SOCKET};
use linux_raw_sys::net;

use crate::sys::kernel_socket::OptionName;

macro_rules! names {
    ($($level:ident: $($name:ident)*;)*) => {
        pub fn name_of((level, name): OptionName) -> &'static str {
            match (level, name as u32) {
                (IPPROTO_UDP, _) if name == libc::UDP_CORK => "UDP_CORK",
                (IPPROTO_UDP, _) if name == libc::UDP_ENCAP => "UDP_ENCAP",
                (IPPROTO_UDP, _) if name == libc::UDP_SEGMENT => "UDP_SEGMENT",
                (SOL_SOCKET, net::SO_TIMESTAMP_OLD) => "SO_TIMESTAMP",
                (SOL_SOCKET, net::SO_TIMESTAMPNS_OLD) => "SO_TIMESTAMPNS",
                (SOL_SOCKET, net::SO_TIMESTAMPING_OLD) => "SO_TIMESTAMPING",
                $(
                    $(($level, net::$name) => stringify!($name),)*
                    ($level, _) => concat!("setsockopt at ", stringify!($level)),
                )*
                _ => "setsockopt",
            }
        }
    };
}

names! {
    SOL_SOCKET: SO_ATTACH_BPF SO_ATTACH_FILTER SO_ATTACH_REUSEPORT_EBPF SO_BINDTODEVICE SO_BROADCAST
        SO_DONTROUTE SO_MARK SO_MAX_PACING_RATE SO_NO_CHECK SO_PEEK_OFF SO_PRIORITY SO_RCVBUF
        SO_RCVMARK SO_RXQ_OVFL SO_SNDBUF SO_ZEROCOPY
        SO_RCVLOWAT SO_BINDTOIFINDEX SO_KEEPALIVE SO_LINGER SO_OOBINLINE SO_SELECT_ERR_QUEUE
        SO_TIMESTAMP_NEW SO_TIMESTAMPNS_NEW SO_TIMESTAMPING_NEW;
    IPPROTO_TCP: TCP_CONGESTION TCP_FASTOPEN_CONNECT TCP_KEEPCNT TCP_KEEPIDLE TCP_KEEPINTVL
        TCP_MAXSEG TCP_NOTSENT_LOWAT TCP_REPAIR TCP_ULP TCP_USER_TIMEOUT;
    IPPROTO_IP: IP_ADD_MEMBERSHIP IP_DROP_MEMBERSHIP IP_MTU_DISCOVER IP_MULTICAST_IF IP_MULTICAST_TTL
        IP_OPTIONS IP_RECVFRAGSIZE IP_RECVOPTS IP_RECVORIGDSTADDR IP_RETOPTS IP_TRANSPARENT IP_TTL
        IP_UNICAST_IF IP_MINTTL IP_TOS;
    IPPROTO_IPV6: IPV6_ADD_MEMBERSHIP IPV6_ADDR_PREFERENCES IPV6_AUTOFLOWLABEL IPV6_DROP_MEMBERSHIP
        IPV6_FLOWINFO IPV6_FLOWINFO_SEND IPV6_MTU_DISCOVER IPV6_MULTICAST_IF IPV6_PKTINFO
        IPV6_RECVORIGDSTADDR IPV6_RECVPATHMTU IPV6_TRANSPARENT IPV6_UNICAST_HOPS IPV6_UNICAST_IF
        IPV6_DSTOPTS IPV6_HOPOPTS IPV6_MINHOPCOUNT IPV6_TCLASS;
}
