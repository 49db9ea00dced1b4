//! What the rings on network interfaces have in common: UDP and TCP frames in and out of a
//! [`Nic`](device::Nic).

mod arbiter;
mod arrival;
mod connection;
mod connection_rule;
mod departure;
pub mod device;
mod inbox;
pub(super) mod listeners;
mod obstacle;
mod port;
mod published;
mod registry;
mod ring;
mod sink;
mod slow_rules;
mod stamp_logs;
mod subscribing;
mod timer_queue;
mod transmitter;

pub use super::bpf::diverter::LateOriginals;
pub use arbiter::Arbiter;
pub use arrival::{Arrived, Stamp};
pub use connection::{Connection, LARGEST_BURST};
pub use connection_rule::ConnectionRule;
pub use departure::{Milestones, SendStamp};
pub use inbox::{DirectReceive, Diversion, Inbox, Subscription, Taken};
pub use listeners::Unheard;
pub use obstacle::Obstacle;
pub use registry::{
    TICK, are_all_closed, check_possible, choose_path, find, has_verbs_devices, hold_devices,
    interfaces, is_possible, is_possible_under, is_verbs_possible_under, network_revision,
    open_verbs_rings, remove_overdue_rules, shut_down_all, shut_down_unlent,
};
pub use ring::NicRing;
pub use subscribing::{IN_FLIGHT, Steering, diverter_of, evict};
pub use transmitter::LONGEST_REHEARSAL;
