//! The timestamps that a socket has asked for with what it receives.

use libc::SOL_SOCKET;
use zerocopy::IntoBytes;

use crate::ring::nic::Arrived;
use crate::sys::kernel_socket::{KernelSocket, OptionName};
use crate::sys::message::Description;

const OF_RECEIVES: u32 = libc::SOF_TIMESTAMPING_RX_HARDWARE
    | libc::SOF_TIMESTAMPING_RX_SOFTWARE
    | libc::SOF_TIMESTAMPING_SOFTWARE
    | libc::SOF_TIMESTAMPING_SYS_HARDWARE
    | libc::SOF_TIMESTAMPING_RAW_HARDWARE;

#[derive(Clone, Copy)]
pub struct Timestamps {
    in_microseconds: bool,
    in_nanoseconds: bool,
    /// SO_TIMESTAMPING's.
    flags: u32,
}

impl Timestamps {
    pub(super) const OPTIONS: [OptionName; 3] = [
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

    /// Only the kernel has those of sends.
    pub(super) fn are_served(self) -> bool {
        self.flags & !OF_RECEIVES == 0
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
        let if_asked = |flag: u32, time: u64| time * u64::from(self.flags & flag != 0);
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
