//! What the service thread does for all sockets.

use super::io_uring;
use crate::fd::Tenant;
use crate::handover::{Release, Unread};
use crate::host;
use crate::service::Duties;
use crate::socket::{SOCKETS, Socket, Supervisor};
use crate::stats::Reason;
use crate::sys::{mapping, proc};

pub static DUTIES: Duties = Duties {
    prepare: || {
        proc::provide_mappings();
        mapping::read_most_mappings();
        crate::capture::start_if_requested();
    },
    on_request,
    scan: io_uring::look_for_unseen_use,
    on_wake: || {
        crate::capture::start_if_requested();
        crate::socket::datagram::follow_network();
    },
    each_period: tend_sockets,
    standing: || Box::<Supervisor>::default(),
    on_idle: || {
        drop_idle_routes();
        host::stop();
        host::close_taps(false);
    },
};

fn on_request(number: usize) {
    if let Some(mut socket) = SOCKETS.by_number(number) {
        socket.on_event();
    }
}

/// Their rings have closed, and nobody would answer another holder that asks for a give-back.
fn drop_idle_routes() {
    for mut socket in SOCKETS.each() {
        if socket.base().is_driven() && !socket.base().is_borrowed() {
            socket.give_back(Release::for_now(Reason::NotBusy, Unread::Keep));
        }
    }
}

/// Frees idle flows' pages, and publishes queue depths for `accel stats`. This costs a send or a
/// receive nothing, and also shows a stalled program.
fn tend_sockets() {
    for mut socket in SOCKETS.each_at_rest() {
        let outgoing = match &mut *socket {
            Socket::Listener(_) => continue,
            Socket::Stream(stream) => {
                stream.shrink_if_idle();
                stream.look_for_kill();
                stream.undelivered()
            }
            Socket::Datagram(datagram) => {
                datagram.count_drops();
                datagram.shrink_if_idle();
                0
            }
        };
        let base = socket.base();
        if let (true, Some(link), Some(stats)) =
            (base.is_on_ring(), base.link(), &base.status.stats)
        {
            stats.set_queues(link.channel.unread(), outgoing);
            stats.age();
        }
    }
}
