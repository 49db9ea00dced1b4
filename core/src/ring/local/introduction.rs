//! Meeting the other end of a connection through the guardian's service.

use std::sync::Arc;

use super::foreign::Foreign;
use crate::guardian::Tuple;
use crate::guardian::introduction::{self, Call, Introduction};
use crate::proto::FlowKey;
use crate::shm::neutral::NeutralDoorbells;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::private_fd::PrivateFd;
use crate::sys::{Errno, Result, poll};
use crate::{config, host};

/// A call that the service has yet to answer.
pub(super) struct Caller {
    /// An unread answer holds a connection that the partner can send to.
    line: Foreign,
    /// The service takes it that we still have them.
    _doorbells: Option<Arc<NeutralDoorbells>>,
}

/// What it vouches for, and what a ring to that partner takes.
pub(super) struct Introduced {
    pub introduction: Introduction,
    pub doorbells: Arc<NeutralDoorbells>,
    /// For the end that offers.
    pub control: Option<[PrivateFd; 2]>,
}

impl Caller {
    /// Fails as [`introduction::connect`] does.
    pub fn new(socket: KernelSocket, key: &FlowKey) -> Result<Self> {
        let line = introduction::connect(
            config::current()
                .guardian_dir
                .as_deref()
                .ok_or(Errno::NOENT)?,
        )?;
        let doorbells = NeutralDoorbells::newest();
        let call = Call {
            tuple: Tuple::of(key).ok_or(Errno::NOTCONN)?,
            neutral_namespace: doorbells.as_ref().map_or(0, |it| it.namespace),
            doorbells: doorbells.as_ref().map_or(0, |it| it.shortfall() as u64),
        };
        call.send(&line, socket)?;
        Ok(Self {
            line: Foreign::connection(line),
            _doorbells: doorbells,
        })
    }

    pub fn has_answer(&self) -> bool {
        poll::is_readable(self.line.number())
    }

    /// Also gives the connection to the other end.
    pub fn take_answer(self) -> Result<(Introduced, Foreign)> {
        let (introduction, attached) = Introduction::receive(&self.line)?;
        // The kernel leaves out descriptors for which there is no room.
        let mut attached = attached.into_iter();
        let mut next = || attached.next().ok_or(Errno::MFILE);
        let connection = Foreign::connection(next()?);
        let control = match introduction.offers {
            0 => None,
            _ => Some([next()?, next()?]),
        };
        let doorbells =
            NeutralDoorbells::stocked_with(introduction.neutral_namespace, attached.collect())?;
        host::follow_introducer(self.line.into_trusted());
        Ok((
            Introduced {
                introduction,
                doorbells,
                control,
            },
            connection,
        ))
    }
}
