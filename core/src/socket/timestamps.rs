//! The timestamps that a socket has asked for.

use libc::SOL_SOCKET;
use zerocopy::IntoBytes;

use crate::ring::nic::{Arrived, Milestones};
use crate::sys::kernel_socket::{KernelSocket, OptionName};
use crate::sys::message::Description;

const OF_RECEIVES: u32 = libc::SOF_TIMESTAMPING_RX_HARDWARE
    | libc::SOF_TIMESTAMPING_RX_SOFTWARE
    | libc::SOF_TIMESTAMPING_SOFTWARE
    | libc::SOF_TIMESTAMPING_SYS_HARDWARE
    | libc::SOF_TIMESTAMPING_RAW_HARDWARE;
const OF_SENDS: u32 = libc::SOF_TIMESTAMPING_TX_SCHED
    | libc::SOF_TIMESTAMPING_TX_SOFTWARE
    | libc::SOF_TIMESTAMPING_TX_ACK;
const OF_REPORTS: u32 = libc::SOF_TIMESTAMPING_OPT_ID
    | libc::SOF_TIMESTAMPING_OPT_ID_TCP
    | libc::SOF_TIMESTAMPING_OPT_CMSG
    | libc::SOF_TIMESTAMPING_OPT_TSONLY;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Timestamps {
    in_microseconds: bool,
    in_nanoseconds: bool,
    /// SO_TIMESTAMPING's.
    flags: u32,
}

impl Timestamps {
    pub const OPTIONS: [OptionName; 3] = [
        (SOL_SOCKET, libc::SO_TIMESTAMP),
        (SOL_SOCKET, libc::SO_TIMESTAMPNS),
        (SOL_SOCKET, libc::SO_TIMESTAMPING),
    ];

    pub(super) fn of(kernel: KernelSocket) -> Self {
        let [micro, nano, flags] =
            Self::OPTIONS.map(|option| kernel.option::<u32>(option).unwrap_or(0));
        Self {
            in_microseconds: micro != 0,
            in_nanoseconds: nano != 0,
            flags,
        }
    }

    #[inline]
    pub(super) fn are_wanted(self) -> bool {
        self.in_microseconds || self.in_nanoseconds || self.flags != 0
    }

    #[inline]
    fn have(self, flags: u32) -> bool {
        self.flags & flags != 0
    }

    /// By a NIC ring. It has no hardware's stamps of sends, and keeps no acknowledged packet.
    pub(super) fn are_served(self) -> bool {
        !self.have(!(OF_RECEIVES | OF_SENDS | OF_REPORTS))
            && !(self.of_sends()).is_some_and(|it| it.acknowledged && it.with_frames)
    }

    #[inline]
    pub(super) fn of_sends(self) -> Option<Milestones> {
        self.have(OF_SENDS).then(|| Milestones {
            scheduled: self.have(libc::SOF_TIMESTAMPING_TX_SCHED),
            sent: self.have(libc::SOF_TIMESTAMPING_TX_SOFTWARE),
            acknowledged: self.have(libc::SOF_TIMESTAMPING_TX_ACK),
            with_frames: !self.have(libc::SOF_TIMESTAMPING_OPT_TSONLY),
        })
    }

    /// Whether the kernel socket has stamps that are unread or yet to come.
    pub(super) fn owe_reports(self, kernel: KernelSocket) -> bool {
        self.have(OF_SENDS) && (kernel.outgoing() != Ok(0) || kernel.has_error())
    }

    pub(super) fn concern_sends(self) -> bool {
        self.have(OF_SENDS | libc::SOF_TIMESTAMPING_OPT_ID)
    }

    pub(super) fn are_numbered(self) -> bool {
        self.have(libc::SOF_TIMESTAMPING_OPT_ID)
    }

    /// A stream's numbers otherwise start with the next byte that is written.
    pub(super) fn number_from_oldest_byte(self) -> bool {
        !self.have(libc::SOF_TIMESTAMPING_OPT_ID_TCP)
    }

    /// Whether an IPv4 socket is told the source of a stamped packet.
    pub(super) fn name_source(self) -> bool {
        self.have(libc::SOF_TIMESTAMPING_OPT_CMSG)
    }

    /// As Linux does.
    pub fn write(
        self,
        description: &mut Description<'_>,
        Arrived {
            time,
            hardware_time,
        }: Arrived,
    ) {
        const SECOND: u64 = 1_000_000_000;
        let timespec = |time: u64| [time / SECOND, time % SECOND];
        let mut add = |name, value: &[u8]| description.add((SOL_SOCKET, name), value);
        if self.in_nanoseconds {
            add(libc::SCM_TIMESTAMPNS, timespec(time).as_bytes());
        } else if self.in_microseconds {
            add(
                libc::SCM_TIMESTAMP,
                [time / SECOND, time % SECOND / 1000].as_bytes(),
            );
        }
        let if_asked = |flag: u32, time: u64| time * u64::from(self.have(flag));
        let times = [
            if_asked(libc::SOF_TIMESTAMPING_SOFTWARE, time),
            0,
            if_asked(libc::SOF_TIMESTAMPING_RAW_HARDWARE, hardware_time),
        ];
        if times != [0; 3] {
            add(libc::SCM_TIMESTAMPING, times.map(timespec).as_bytes());
        }
    }
}
