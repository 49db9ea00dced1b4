//! The steward's own modules, which belong to a binary crate.

#![allow(dead_code)]

#[path = "../../../tools/src/guardian/attachments.rs"]
mod attachments;
#[path = "../../../tools/src/guardian/grant.rs"]
pub mod grant;
#[path = "../../../tools/src/guardian/handoff.rs"]
mod handoff;
#[path = "../../../tools/src/guardian/quota.rs"]
mod quota;
#[path = "../../../tools/src/guardian/rdma.rs"]
mod rdma;
#[path = "../../../tools/src/guardian/reset_peer.rs"]
pub mod reset_peer;
#[path = "../../../tools/src/guardian/rings.rs"]
mod rings;
#[path = "../../../tools/src/guardian/session.rs"]
pub mod session;
#[path = "../../../tools/src/guardian/shared.rs"]
pub mod shared;
#[path = "../../../tools/src/guardian/sockets.rs"]
mod sockets;
