//! How much waits on each borrowed socket's ring, for `accel stats`. The service thread looks once
//! a second, which costs a send or a receive nothing and also shows a program that has stalled.

use super::table::SOCKETS;
use crate::proto::tcp::Engine;

pub(super) fn publish() {
    for socket in SOCKETS.each_at_rest() {
        let (Some(link), Some(stats)) = (socket.any_link(), &socket.stats) else {
            continue;
        };
        let outgoing = match socket.link() {
            Some(local) => Some(local.channel.undelivered()),
            None => (socket.connection()).and_then(|nic| nic.inspect(Engine::outgoing_len)),
        };
        if socket.is_on_ring() {
            stats.set_queues(link.channel.unread(), outgoing.unwrap_or(0));
        }
        socket.count_feed_drops();
    }
}
