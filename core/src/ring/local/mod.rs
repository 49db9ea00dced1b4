//! The local ring: flows between two accelerated processes on one machine, through shared memory.
//! Whatever the partner can write is checked before it is used.

mod channel;
mod foreign;
mod handshake;
mod identity;
mod inherited;
mod introduction;
pub mod meetings;
mod message;
mod offer;
mod pairing;
mod partner;
mod redirect_target;
mod redirection;
mod registry;
mod turns;

pub use channel::{LocalChannel, SharedMemory};
pub use identity::peer_owner;
pub use inherited::InheritedChannel;
pub use offer::{Candidate, Offer, Offers};
pub use pairing::{Pairing, Progress};
pub use partner::LocalRing;
pub use redirect_target::leads_to;
pub use registry::{close_all, deliver_stirs, set_polled};
