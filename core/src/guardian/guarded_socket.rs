//! A connection that may be borrowed, seen from the process that borrows it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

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

pub(super) fn are_all_guarded() -> bool {
    UNGUARDED.get().load(Relaxed) == 0
}

/// Hands the kernel a TCP segment, in its IP packet, for a guarded socket or for one that has just
/// ended. The guardian drops any other.
pub fn inject(packet: &[u8]) -> sys::Result<()> {
    let packet = packet.get(..LARGEST_PACKET).unwrap_or(packet);
    Tuple::receiving(packet).ok_or(Errno::INVAL)?;
    match channel::post(Request::new(Order::Inject, Tuple::default()), packet) {
        Err(Errno::NOTCONN | Errno::PIPE) => Injector::open(0).inject(packet),
        outcome => outcome,
    }
}

/// While it lasts, the guardian holds the socket too. If the process dies or releases this with
/// the socket in repair mode, the guardian resets the connection.
#[derive(Debug)]
pub struct GuardedSocket {
    connection: Connection,
    /// The guardian has the socket, or may yet get it.
    is_held: AtomicBool,
    needs_own_privilege: bool,
    owner: Incarnation,
}

impl GuardedSocket {
    pub async fn enrol(socket: KernelSocket) -> Result<Self, Refusal> {
        let connection = Connection::of(socket)?;
        let request = Request::new(Order::Enrol, connection.tuple());
        let submitted = channel::submit(request, &[], Some(socket));
        let mut guarded = Self {
            connection,
            is_held: AtomicBool::new(submitted.is_ok()),
            needs_own_privilege: false,
            owner: Incarnation::current(),
        };
        let failure = match submitted {
            Err(error) => error.into(),
            Ok(()) => match guarded.answers().await {
                Ok(()) => return Ok(guarded),
                Err(Failure::Error(Errno::TIMEDOUT)) => return Err(NO_PRIVILEGE),
                Err(failure) => failure,
            },
        };
        guarded.is_held = AtomicBool::new(false);
        match failure {
            Failure::Refused(refusal) => return Err(refusal),
            // A release that is still on its way would reset the connection if it were borrowed.
            Failure::Error(Errno::AGAIN) => return Err(NO_PRIVILEGE),
            _ if !connection.is_within_privilege(socket) => return Err(NO_PRIVILEGE),
            _ => connection.check_tracking()?,
        }
        UNGUARDED.get().fetch_add(1, Relaxed);
        guarded.needs_own_privilege = true;
        Ok(guarded)
    }

    /// Awaits whatever has been asked for this connection, such as its steering rule.
    pub async fn answers(&self) -> Result<(), Failure> {
        channel::outcome(self.connection.tuple()).await.map(drop)
    }

    pub async fn set_repair(&self, socket: KernelSocket, repair: Repair) -> sys::Result<()> {
        let order = match repair {
            Repair::On => Order::RepairOn,
            Repair::Off => Order::RepairOff,
            Repair::OffWithoutProbe => Order::RepairOffWithoutProbe,
        };
        self.or_ask(repair.apply(socket), order).await
    }

    /// Attaches a filter that drops every segment, which recent kernels count as a privilege.
    pub async fn drop_input(&self, socket: KernelSocket) -> sys::Result<()> {
        self.or_ask(socket.drop_all_input(), Order::DropInput).await
    }

    /// Binds the disconnected socket, in repair mode, to the address that it had when enrolled.
    pub async fn rebind(&self, socket: KernelSocket) -> sys::Result<()> {
        (self.or_ask(self.connection.rebind(socket), Order::Rebind)).await
    }

    /// Afterwards the program's close is the last, so its port and epoll registrations go with it.
    pub async fn release(&self) {
        if self.is_held.swap(false, Relaxed) {
            let _ = self.ask(Order::Release).await;
        }
    }

    async fn or_ask(&self, own_attempt: sys::Result<()>, order: Order) -> sys::Result<()> {
        match own_attempt {
            Err(Errno::PERM | Errno::ACCESS) if self.is_held.load(Relaxed) => self.ask(order).await,
            outcome => outcome,
        }
    }

    async fn ask(&self, order: Order) -> sys::Result<()> {
        channel::submit(Request::new(order, self.connection.tuple()), &[], None)?;
        Ok(self.answers().await?)
    }
}

impl Drop for GuardedSocket {
    fn drop(&mut self) {
        if !self.owner.is_current() {
            return;
        }
        if *self.is_held.get_mut() {
            channel::forget(self.connection.tuple());
            let _ = channel::post(Request::new(Order::Release, self.connection.tuple()), &[]);
        }
        (UNGUARDED.get()).fetch_sub(self.needs_own_privilege.into(), Relaxed);
    }
}
