//! Reading a connection's first sequence numbers, which are all that its two ends share across NAT.
//!
//! TCP_REPAIR would show them too. But in repair mode a socket refuses its program's calls, and lets
//! every holder forge segments.

use std::mem::offset_of;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::assembler::{Assembler, Helper, Label, Register::*, Test, Width};
use super::{ProgramKind, load, run_once};
use crate::sys::{Errno, Result};

/// The sizes of `struct bpf_sock_tuple` for IPv4 and IPv6.
const TUPLE_BYTES: [i32; 2] = [12, 36];
/// In `struct __sk_buff`.
const DATA: i16 = 76;
const DATA_END: i16 = 80;
/// In `struct bpf_tcp_sock`, in the order of [`Frame::state`].
const STATE: [(Width, i16); 4] = [
    (Width::U32, 24),
    (Width::U64, 88),
    (Width::U32, 16),
    (Width::U64, 80),
];
const MOST_READINGS: usize = 8;

/// The question and the answer.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Frame {
    ethernet: [u8; 16],
    /// As an arriving segment has it.
    tuple: [u8; 36],
    is_found: u32,
    /// `snd_una`, `bytes_acked`, `rcv_nxt` and `bytes_received`.
    state: [u32; 4],
}

/// Where the kernel began to count each direction of a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FirstNumbers {
    sent: u32,
    received: u32,
}

impl FirstNumbers {
    /// Those of the other end, if this one connected and if it accepted. Only the connecting end
    /// counts its SYN as sent.
    pub fn of_other_end(self) -> [Self; 2] {
        [(0, 1), (1, 0)].map(|(theirs, ours)| Self {
            sent: self.received.wrapping_sub(theirs),
            received: self.sent.wrapping_add(ours),
        })
    }
}

/// A program for each family. Loading them takes CAP_BPF and CAP_NET_ADMIN.
pub struct SequenceReader([OwnedFd; 2]);

impl SequenceReader {
    pub fn load() -> Result<Self> {
        let [v4, v6] = TUPLE_BYTES.map(|len| load(ProgramKind::Classifier, &program(len).finish()));
        Ok(Self([v4?, v6?]))
    }

    /// For the socket with these addresses, which are not mapped, in the calling thread's network
    /// namespace. With none, its listener may answer.
    pub fn read(&self, [local, peer]: [SocketAddr; 2]) -> Result<FirstNumbers> {
        let ports = [peer.port(), local.port()].map(u16::to_be_bytes).concat();
        let (program, tuple) = match (peer.ip(), local.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                (0, [&from.octets()[..], &to.octets(), &ports].concat())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                (1, [&from.octets()[..], &to.octets(), &ports].concat())
            }
            _ => return Err(Errno::INVAL),
        };
        let read = || {
            let mut frame = Frame::new_zeroed();
            frame.tuple[..tuple.len()].copy_from_slice(&tuple);
            run_once(self.0[program].as_fd(), frame.as_mut_bytes())?;
            let [unacknowledged, acknowledged, next, arrived] = frame.state;
            let numbers = FirstNumbers {
                sent: unacknowledged.wrapping_sub(acknowledged),
                received: next.wrapping_sub(arrived),
            };
            (frame.is_found != 0)
                .then_some(numbers)
                .ok_or(Errno::NOTCONN)
        };
        // The socket is not locked, so a segment can come between a number and its count.
        let mut before = read()?;
        for _ in 0..MOST_READINGS {
            if std::mem::replace(&mut before, read()?) == before {
                return Ok(before);
            }
        }
        Err(Errno::AGAIN)
    }
}

fn program(tuple_bytes: i32) -> Assembler {
    const OWN_NAMESPACE: i32 = -1;
    let (mut code, mut done, mut release) =
        (Assembler::default(), Label::default(), Label::default());
    code.load(Width::U32, R6, (R1, DATA));
    code.load(Width::U32, R2, (R1, DATA_END));
    code.set_sum(R3, R6, size_of::<Frame>() as i32);
    code.jump_if(R3, Test::Above, R2, &mut done);

    code.set_sum(R2, R6, offset_of!(Frame, tuple) as i32);
    code.set(R3, tuple_bytes);
    code.set(R4, OWN_NAMESPACE);
    code.set(R5, 0);
    code.call(Helper::FindTcpSocket);
    code.jump_if(R0, Test::Equal, 0, &mut done);
    code.set(R7, R0);
    code.set(R1, R0);
    code.call(Helper::TcpState);
    code.jump_if(R0, Test::Equal, 0, &mut release);

    for (index, (width, field)) in STATE.into_iter().enumerate() {
        let place = offset_of!(Frame, state) + index * size_of::<u32>();
        code.load(width, R1, (R0, field));
        code.store(Width::U32, (R6, place as i16), R1);
    }
    code.store_constant(Width::U32, (R6, offset_of!(Frame, is_found) as i16), 1);
    code.place(release);
    code.set(R1, R7);
    code.call(Helper::ReleaseSocket);
    code.place(done);
    code.exit(0);
    code
}
