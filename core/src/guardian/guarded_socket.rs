//! A connection that may be borrowed, seen from the process that borrows it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::message::{Failure, LARGEST_PACKET, Order, Request};
use super::repair::{Connection, NO_PRIVILEGE, Repair};
use super::{Tuple, channel};
use crate::handover::Refusal;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::{Incarnation, PerProcess};
use crate::sys::raw_ip::Injector;
use crate::sys::{self, Errno};

/// How many guarded sockets depend on the process's own privileges.
static UNGUARDED: PerProcess<AtomicUsize> = PerProcess::new();

/// Whether a guardian answers and holds all of this process's guarded sockets, so that they can
/// still be given back once the process has dropped its privileges.
pub fn is_present() -> bool {
    channel::is_answering() && UNGUARDED.get().load(Relaxed) == 0
}

/// Hands the kernel a TCP segment, in its IP packet, for a guarded socket or for one that has just
/// ended.
pub fn inject(packet: &[u8]) -> sys::Result<()> {
    let packet = packet.get(..LARGEST_PACKET).unwrap_or(packet);
    Tuple::receiving(packet).ok_or(Errno::INVAL)?;
    match channel::ask(Request::new(Order::Inject, Tuple::default()), packet, None) {
        Err(Failure::Error(Errno::NOTCONN | Errno::PIPE)) => Injector::open(0).inject(packet),
        outcome => Ok(outcome.map(drop)?),
    }
}

/// While it lasts, the guardian holds the socket too. If the process dies or drops this with
/// the socket in repair mode, the guardian resets the connection.
#[derive(Debug)]
pub struct GuardedSocket {
    connection: Connection,
    is_guarded: bool,
    owner: Incarnation,
}

impl GuardedSocket {
    pub fn enrol(socket: KernelSocket) -> Result<Self, Refusal> {
        let connection = Connection::of(socket)?;
        let request = |order| Request::new(order, connection.tuple());
        let is_guarded = match channel::ask(request(Order::Enrol), &[], Some(socket)) {
            Ok(_) => true,
            Err(Failure::Refused(refusal)) => return Err(refusal),
            Err(Failure::Error(Errno::TIMEDOUT)) => {
                let _ = channel::ask(request(Order::Release), &[], None);
                return Err(NO_PRIVILEGE);
            }
            // A release that is still on its way would reset the connection if it were borrowed.
            Err(Failure::Error(Errno::AGAIN)) => return Err(NO_PRIVILEGE),
            Err(_) if !connection.is_within_privilege(socket) => return Err(NO_PRIVILEGE),
            Err(_) => {
                connection.check_tracking()?;
                UNGUARDED.get().fetch_add(1, Relaxed);
                false
            }
        };
        Ok(Self {
            connection,
            is_guarded,
            owner: Incarnation::current(),
        })
    }

    pub fn set_repair(&self, socket: KernelSocket, repair: Repair) -> sys::Result<()> {
        let order = match repair {
            Repair::On => Order::RepairOn,
            Repair::Off => Order::RepairOff,
            Repair::OffWithoutProbe => Order::RepairOffWithoutProbe,
        };
        self.or_ask(repair.apply(socket), order)
    }

    /// Attaches a filter that drops every segment, which recent kernels count as a privilege.
    pub fn drop_input(&self, socket: KernelSocket) -> sys::Result<()> {
        self.or_ask(socket.drop_all_input(), Order::DropInput)
    }

    /// Binds the disconnected socket, in repair mode, to the address that it had when enrolled.
    pub fn rebind(&self, socket: KernelSocket) -> sys::Result<()> {
        self.or_ask(self.connection.rebind(socket), Order::Rebind)
    }

    fn or_ask(&self, own_attempt: sys::Result<()>, order: Order) -> sys::Result<()> {
        match own_attempt {
            Err(Errno::PERM | Errno::ACCESS) if self.is_guarded => self.ask(order),
            outcome => outcome,
        }
    }

    fn ask(&self, order: Order) -> sys::Result<()> {
        let request = Request::new(order, self.connection.tuple());
        Ok(channel::ask(request, &[], None).map(drop)?)
    }
}

impl Drop for GuardedSocket {
    fn drop(&mut self) {
        if !self.owner.is_current() {
            return;
        }
        if self.is_guarded {
            let _ = self.ask(Order::Release);
        } else {
            UNGUARDED.get().fetch_sub(1, Relaxed);
        }
    }
}
