//! TCP's established state. Linux opens and closes connections; an [`Engine`] runs one in between.
//! A [`Closer`] ends one that Linux cannot have back.
//!
//! Segments, bytes and the time go in; segments, bytes and the next timeout come out.

mod ack_policy;
mod byte_ring;
mod closer;
mod cubic;
mod engine;
mod options;
mod parse;
mod rack;
mod ranges;
mod reassembly;
mod receiver;
mod recovery;
mod rtt;
mod scoreboard;
mod screening;
mod segment;
mod send_buffer;
mod sender;
mod sequence;
mod state;
mod template;
mod time;
mod timers;
mod timestamps;

pub use byte_ring::Wrapped;
pub use closer::{Closer, PeerEnd};
pub use engine::Engine;
pub use parse::{TcpFrame, complete_checksum, is_plainly_tcp, parse_segment};
pub use segment::{Flags, Header, SackBlock, Sacks, Segment, Timestamps, Transmit};
pub use state::{
    Gauges, Options, Patience, Snapshot, Standing, StopCause, Terms, Totals, Verdict, WhenIdle,
    Window,
};
pub use template::SegmentTemplate;
pub use time::Micros;
