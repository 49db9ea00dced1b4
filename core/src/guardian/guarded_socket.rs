//! A connection that may be borrowed, seen from the process that borrows it.

use std::sync::Mutex;
use std::time::Duration;

use super::Tuple;
use super::line::{self, GuardianId, NO_GUARDIAN};
use super::message::{Failure, LARGEST_PACKET, Order, Request};
use super::repair::{Connection, NO_PRIVILEGE, Repair, is_in_repair};
use crate::handover::Refusal;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::per_process::Incarnation;
use crate::sys::private_fd::{Passed, PrivateFd};
use crate::sys::{self, Errno, lock};

/// How long a socket that a guardian has left half rebuilt waits for the next.
const SUCCESSION_LIMIT: Duration = Duration::from_millis(250);

/// Hands the kernel a TCP segment, in its IP packet, for a guarded socket or for one that has just
/// ended. The guardian drops any other.
pub fn inject(packet: &[u8]) -> sys::Result<()> {
    let packet = packet.get(..LARGEST_PACKET).unwrap_or(packet);
    Tuple::receiving(packet).ok_or(Errno::INVAL)?;
    line::latest().post(Request::new(Order::Inject, Tuple::default()), packet)
}

/// Whether this process may borrow a connection, by its own privileges or by its guardian's.
pub fn check_means(socket: KernelSocket) -> Result<GuardianId, Refusal> {
    let has_privilege = Connection::of(socket)?.is_within_privilege(socket);
    match line::reach(has_privilege) {
        Ok(contact) if has_privilege || contact.offer.lends => Ok(contact.tenure),
        Err(refusal) if has_privilege || refusal != NO_GUARDIAN => Err(refusal),
        _ => Err(NO_PRIVILEGE),
    }
}

/// While it lasts, the guardian holds the socket too, and finishes the stream if the process dies.
/// If the process releases this with the socket in repair mode, the guardian resets the connection.
#[derive(Debug)]
pub struct GuardedSocket {
    pub connection: Connection,
    /// The guardian that has the socket, or may yet get it.
    keeper: Mutex<Option<GuardianId>>,
    owner: Incarnation,
}

impl GuardedSocket {
    /// For the guardian itself.
    pub fn by_own_privilege(connection: Connection) -> Self {
        Self {
            connection,
            keeper: Mutex::default(),
            owner: Incarnation::current(),
        }
    }

    pub async fn enrol(socket: KernelSocket, ledger: &PrivateFd) -> Result<Self, Refusal> {
        let (tenure, guarded) = (
            check_means(socket)?,
            Self::by_own_privilege(Connection::of(socket)?),
        );
        let request = Request::new(Order::Enrol, guarded.connection.tuple());
        (tenure.submit(request, &[], &[socket.into(), ledger.into()])).map_err(|_| NO_GUARDIAN)?;
        *lock(&guarded.keeper) = Some(tenure);
        match guarded.answers().await {
            Ok(()) => Ok(guarded),
            // Its release follows, in case the guardian is only late.
            Err(Failure::Error(Errno::TIMEDOUT | Errno::PIPE)) => Err(NO_GUARDIAN),
            Err(failure) => {
                *lock(&guarded.keeper) = None;
                Err(failure.into())
            }
        }
    }

    pub fn keeper(&self) -> Option<GuardianId> {
        *lock(&self.keeper)
    }

    /// Awaits whatever has been asked for this connection, such as its steering rule.
    pub async fn answers(&self) -> Result<(), Failure> {
        let keeper = self.keeper().ok_or(Errno::PIPE)?;
        keeper.outcome(self.connection.tuple()).await.map(drop)
    }

    pub async fn set_repair(&self, socket: KernelSocket, repair: Repair) -> sys::Result<()> {
        let order = match repair {
            Repair::On => Order::RepairOn,
            _ if !is_in_repair(socket) => return Ok(()),
            Repair::Off => Order::RepairOff,
            Repair::OffWithoutProbe => Order::RepairOffWithoutProbe,
        };
        self.or_ask(repair.apply(socket), order, socket).await
    }

    /// Attaches a filter that drops every segment, which recent kernels count as a privilege.
    pub async fn drop_input(&self, socket: KernelSocket) -> sys::Result<()> {
        self.or_ask(socket.drop_all_input(), Order::DropInput, socket)
            .await
    }

    /// Binds the disconnected socket, in repair mode, to the address that it had when enrolled.
    pub async fn rebind(&self, socket: KernelSocket) -> sys::Result<()> {
        (self.or_ask(self.connection.rebind(socket), Order::Rebind, socket)).await
    }

    pub async fn reconnect(&self, socket: KernelSocket) -> sys::Result<()> {
        (self.or_ask(self.connection.reconnect(socket), Order::Reconnect, socket)).await
    }

    /// Has the guardian hold what keeps the steering rule in force, until it has rebuilt the socket.
    pub fn anchor(&self, fd: Passed) -> sys::Result<()> {
        let keeper = self.keeper().ok_or(Errno::PIPE)?;
        keeper.post_with(self.request(Order::Anchor), &[], &[fd])
    }

    /// Whether the process has the privilege, or a guardian that is alive and has the socket.
    pub async fn can_leave_repair(&self, socket: KernelSocket) -> bool {
        let Some(keeper) = self.keeper().filter(|_| !Repair::is_allowed(socket)) else {
            return true;
        };
        // One that has just been killed still has its end of the channel.
        let answer = keeper.ask(self.request(Order::Watch), &[], &[]).await;
        let has_died = matches!(answer, Err(Failure::Error(Errno::PIPE)));
        !has_died || self.resume(socket, Duration::ZERO).await.is_ok()
    }

    /// Whether its guardian has died and left it in repair mode, from which the process cannot take it.
    pub fn is_deserted(&self, socket: KernelSocket) -> bool {
        is_in_repair(socket)
            && !Repair::is_allowed(socket)
            && self.keeper().is_some_and(GuardianId::is_cut)
    }

    /// Afterwards the program's close is the last, so its port and epoll registrations go with it.
    pub async fn release(&self) {
        let keeper = lock(&self.keeper).take();
        if let Some(keeper) = keeper {
            let _ = keeper.ask(self.request(Order::Release), &[], &[]).await;
        }
    }

    fn request(&self, order: Order) -> Request {
        Request::new(order, self.connection.tuple())
    }

    async fn or_ask(
        &self,
        own_attempt: sys::Result<()>,
        order: Order,
        socket: KernelSocket,
    ) -> sys::Result<()> {
        let (Err(Errno::PERM | Errno::ACCESS), Some(mut keeper)) = (own_attempt, self.keeper())
        else {
            return own_attempt;
        };
        loop {
            match keeper.ask(self.request(order), &[], &[]).await {
                // It has died between the step and its reply.
                Err(Failure::Error(Errno::PIPE))
                    if order.repair_mode() == Some(is_in_repair(socket)) =>
                {
                    return Ok(());
                }
                Err(Failure::Error(Errno::PIPE)) if order.is_vital() => {
                    keeper = self.resume(socket, SUCCESSION_LIMIT).await?
                }
                outcome => return Ok(outcome.map(drop)?),
            }
        }
    }

    /// Puts the parked socket in the care of the guardian that follows a dead one.
    async fn resume(&self, socket: KernelSocket, limit: Duration) -> sys::Result<GuardianId> {
        loop {
            let tenure = line::reached(limit).await.map_err(|_| Errno::PIPE)?.tenure;
            let last = lock(&self.keeper).replace(tenure);
            match tenure
                .ask(self.request(Order::Resume), &[], &[socket.into()])
                .await
            {
                Err(Failure::Error(Errno::AGAIN | Errno::PIPE)) => line::yield_once().await,
                Ok(_) => return Ok(tenure),
                Err(failure) => {
                    *lock(&self.keeper) = last;
                    return Err(failure.into());
                }
            }
        }
    }
}

impl Drop for GuardedSocket {
    fn drop(&mut self) {
        if let Some(keeper) = self.owner.is_current().then(|| self.keeper()).flatten() {
            keeper.forget(self.connection.tuple());
            let _ = keeper.post(self.request(Order::Release), &[]);
        }
    }
}
