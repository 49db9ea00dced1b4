//! `accel capture`, judged by tshark and tcpdump.

mod contents;
mod hazards;
mod stage;
