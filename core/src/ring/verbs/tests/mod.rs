//! The device on the model NIC, against a kernel peer.

mod bonds;
mod discovery;
mod failures;
mod host;
mod ipoib;
mod ipoib_paths;
mod model;
mod soft_roce;
mod soft_roce_stacked;
mod soft_roce_ud;
mod soft_roce_with_doctor;
mod subnet;
mod tcp;
mod traffic;
