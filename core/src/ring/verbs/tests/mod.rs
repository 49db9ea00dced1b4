//! The device on the model NIC, against a kernel peer.

mod failures;
mod host;
mod model;
mod soft_roce;
mod tcp;
mod traffic;
