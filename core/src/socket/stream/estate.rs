//! What the guardian does for a connection whose borrower has died: Linux gets it back as it stood.

use std::os::fd::BorrowedFd;

use super::blueprint::{Blueprint, NO_QUEUE, QUEUE};
use super::take_back::{self, DeathResets};
use crate::guardian::{Connection, GuardedSocket, Repair, block_on, is_in_repair};
use crate::shm::ledger::{self, Phase};
use crate::socket::holders::Holders;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::{Errno, Result};

/// A guarded socket, as it was before it was parked.
pub struct Estate {
    blueprint: Blueprint,
    linger: DeathResets,
    /// Who has the truth after the rebuild. The bytes of many sockets would be too much to keep.
    phase: Result<Phase>,
}

impl Estate {
    /// Other holders wait for us from now until our close.
    pub fn survey(kernel: KernelSocket) -> Result<Self> {
        Holders(kernel).lock_as_guardian()?;
        Ok(Self {
            blueprint: Blueprint::of(kernel, &kernel.tcp_info()?, false),
            linger: DeathResets::unarmed(kernel),
            phase: Err(Errno::NODATA),
        })
    }

    /// Makes the connection anew if the ledger has the truth. The socket stays parked.
    pub fn rebuild(
        &mut self,
        connection: Connection,
        kernel: KernelSocket,
        ledger: BorrowedFd<'_>,
    ) {
        let (guarded, blueprint) = (
            GuardedSocket::by_own_privilege(connection),
            &mut self.blueprint,
        );
        self.phase = ledger::read(ledger).and_then(|mut entry| {
            if entry.phase == Phase::Ledger && is_in_repair(kernel) {
                blueprint.mss_clamp = entry.mss_clamp;
                entry.state.timestamp = blueprint.read_clock(kernel)?;
                block_on(blueprint.rebuild(&guarded, kernel, &entry.state))?;
                entry.phase = Phase::Rebuilt;
            }
            Ok(entry.phase)
        });
    }

    /// Whether closing the settled socket would reset a peer that may lack its last segments. That
    /// peer would answer the reset, had it not just answered our window probe: Linux answers once in 500 ms.
    pub fn ends_in_inexact_reset(kernel: KernelSocket) -> bool {
        kernel.outgoing().is_ok_and(|len| len > 0)
            && (kernel.unread().is_ok_and(|len| len > 0) || take_back::resets_on_close(kernel))
    }

    /// Then leaves a working socket, whichever step the death has cut short. Closing that ends the
    /// stream as the death would have. After a failure it has to be reset.
    pub fn settle(
        &self,
        connection: Connection,
        kernel: KernelSocket,
        ledger: BorrowedFd<'_>,
    ) -> Result<()> {
        let phase = self.phase?;
        let (guarded, is_parked) = (
            GuardedSocket::by_own_privilege(connection),
            is_in_repair(kernel),
        );
        match phase {
            // It has been reset, or was never ours to rebuild.
            Phase::Ledger => return Ok(()),
            // Its borrower has reset it in repair mode, and the peer has yet to be told.
            _ if is_parked && kernel.peer_address().is_none() => return Ok(()),
            Phase::Kernel if is_parked => kernel.set_option(QUEUE, NO_QUEUE)?,
            Phase::Kernel | Phase::Rebuilt => {}
        }
        if kernel.remove_filter().is_ok() || phase != Phase::Kernel || is_parked {
            block_on(self.blueprint.leave_repair(&guarded, kernel, Repair::Off))?;
        }
        if phase != Phase::Kernel {
            let state = ledger::read(ledger)?.state;
            let unsent =
                (state.outgoing.get(kernel.total_written()? as usize..)).unwrap_or_default();
            match take_back::write(kernel, unsent.into()) {
                Ok(written) if written < unsent.len() => return Err(Errno::NOBUFS),
                Ok(_) | Err(Errno::PIPE) => self.linger.end(kernel),
                Err(error) => return Err(error),
            }
        }
        Holders(kernel).take_borrow_mark();
        // A process that dies does not linger either, and our other closes would have to wait.
        if !take_back::resets_on_close(kernel) {
            take_back::close_gently(kernel);
        }
        Ok(())
    }
}
