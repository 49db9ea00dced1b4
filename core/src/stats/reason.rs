//! Why a socket is on the kernel.

macro_rules! reasons {
    ($($code:literal $name:ident $text:literal,)*) => {
        /// Why a socket is on the kernel. The codes are part of the stats format: never reuse one.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u16)]
        pub enum Reason {
            $(#[doc = $text] $name = $code,)*
        }

        impl Reason {
            pub fn from_code(code: u16) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }

            pub fn text(self) -> &'static str {
                match self {
                    $(Self::$name => $text,)*
                }
            }
        }
    };
}

reasons! {
    1 Disabled "acceleration is disabled by ACCEL_ENABLE=0",
    2 BadSettings "a setting or a rule is invalid",
    3 LocalRingOff "the local ring is turned off by ACCEL_LOCAL=0",
    4 ExcludedByRule "a rule keeps this flow on the kernel",
    5 Udp "no ring carries UDP",
    6 Listening "a listening socket carries no data",
    7 NotConnected "the socket is not connected",
    8 NotBusy "the flow has made too few data calls to be borrowed (ACCEL_BORROW_AFTER)",
    9 PeerNotLocal "the peer is not in this network namespace",
    10 PeerNotAccelerated "the peer is not accelerated: it lacks the shim, runs another version or keeps the flow on the kernel",
    11 Pairing "pairing with the peer is under way",
    12 PartnerRefused "the process that answered does not own the peer's socket, or broke the pairing protocol",
    13 UnseenBytes "the program moved bytes on this socket without the shim seeing them",
    14 SharedWithProcess "another process uses this socket",
    15 HandedOver "the socket was passed to another program",
    16 Stdio "the socket is used through stdio or is descriptor 0, 1 or 2",
    17 SocketOption "a socket option that changes delivery is set",
    18 UnservedCall "the program made a call that only the kernel serves, such as splice or urgent data",
    19 EpollUse "the socket is in an epoll set that is nested, exclusive or of unknown origin, or under a closed descriptor",
    20 IoUring "the program uses io_uring or kernel AIO, which the shim cannot see",
    21 SlowReader "the peer stopped reading, so the kernel's larger buffers took over",
    22 PeerGaveBack "the peer gave the flow back",
    23 PeerDied "the peer's process ended",
    24 Closing "the connection is closing",
    25 OutOfResources "descriptors, memory or threads ran out",
    26 ProcessChange "the process was about to exit or to start another program",
    27 NoSocketDiagnostics "the kernel offers no socket diagnostics (sock_diag) to check the peer with",
    28 KernelBytes "bytes or an error arrived on the kernel socket while the flow was borrowed",
}
