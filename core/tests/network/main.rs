//! Frames and the kernel's network tables, checked against etherparse and against Linux itself.

mod frame_cases;
mod frame_properties;
mod frames;
mod hostile_pairing;
mod namespace;
mod pairing;
#[path = "../../../tests/src/skipping.rs"]
mod skipping;
mod tables;
mod udp_sockets;
