//! The three messages with which two processes prove to each other that they have the key and
//! mean the same flow.
//!
//! The caller's [`Call`] can be replayed, and earns only an [`Answer`] with a fresh nonce. The
//! answer covers the call's nonce, and each `Join` covers both.

use std::net::SocketAddr;

use hmac::{Hmac, Mac};
use rustix::rand::GetRandomFlags;
use sha2::Sha256;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned, transmute};

use super::flow::JoinProof;
use super::message::{VERSION, Window};
use crate::proto::as_ipv6;
use crate::sys::{Errno, Result};

pub type Nonce = [u8; 16];
type Digest = [u8; 16];

/// What a listener says to a call that it cannot verify.
pub const WRONG_KEY: &[u8] = b"sockaccel: wrong key";

pub fn nonce() -> Result<Nonce> {
    let mut nonce = Nonce::default();
    let len = rustix::rand::getrandom(&mut nonce, GetRandomFlags::NONBLOCK)?;
    (len == nonce.len()).then_some(nonce).ok_or(Errno::AGAIN)
}

/// With its digest, it has to fit the 56 bytes that a connection request has for us.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct Call {
    pub nonce: Nonce,
    pub token: U64,
    /// The largest queue that the caller can take back.
    pub capacity: U32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct Answer {
    pub nonce: Nonce,
    pub token: U64,
    pub capacity: U32,
    /// The ring that is to carry the flow, and the caller's side of it.
    pub ring: U64,
    pub side: u8,
    pub tag: U32,
    /// Of a new ring's control connection.
    pub port: U16,
}

const _: () = assert!(size_of::<Call>() + size_of::<Digest>() <= 56);

#[derive(Clone, Copy)]
pub enum Role {
    /// The end that accepted the TCP connection.
    Caller,
    /// The end that made it. Its port is unique on its host, and so is the rendezvous.
    Listener,
}

/// A MAC that has taken in the key, the flow and the messages so far.
#[derive(Clone)]
pub struct Transcript(Hmac<Sha256>);

impl Transcript {
    pub fn new(key: &[u8], listener: SocketAddr, caller: SocketAddr) -> Option<Self> {
        let mut mac = Hmac::new_from_slice(key).ok()?;
        mac.update(b"sockaccel rdma");
        mac.update(&VERSION.to_le_bytes());
        Some(Self(mac).with_address(listener).with_address(caller))
    }

    /// The address from which the call comes is added too, or someone could pass the messages on
    /// and sit in the middle of the queue pair.
    pub fn with_address(&self, address: SocketAddr) -> Self {
        let ip = as_ipv6(address.ip());
        self.then(&ip.octets()).then(&address.port().to_le_bytes())
    }

    fn then(&self, bytes: &[u8]) -> Self {
        let mac = self.0.clone().chain_update([bytes.len() as u8]);
        Self(mac.chain_update(bytes))
    }

    fn digest(&self) -> Digest {
        let full = self.0.clone().finalize().into_bytes();
        std::array::from_fn(|index| full[index])
    }

    /// In constant time.
    fn matches(&self, digest: &Digest) -> bool {
        self.0.clone().verify_truncated_left(digest).is_ok()
    }

    /// Gives the transcript with `message` added, and the bytes to send.
    pub fn seal(&self, message: &(impl IntoBytes + Immutable)) -> (Self, Vec<u8>) {
        let next = self.then(message.as_bytes());
        let bytes = [message.as_bytes(), &next.digest()].concat();
        (next, bytes)
    }

    /// The connection manager pads what it delivers.
    pub fn open<T: FromBytes + IntoBytes + Immutable>(&self, bytes: &[u8]) -> Option<(Self, T)> {
        let (message, rest) = T::read_from_prefix(bytes).ok()?;
        let next = self.then(message.as_bytes());
        next.matches(rest.first_chunk()?).then_some((next, message))
    }

    fn with_window(&self, sender: Role, window: Window) -> Self {
        let words = [sender as u64, window.address, window.key];
        self.then(words.map(U64::new).as_bytes())
    }

    pub fn offer(&self, sender: Role, window: Window) -> JoinProof {
        let proof: [U64; 2] = transmute!(self.with_window(sender, window).digest());
        let proof = proof.map(U64::get);
        JoinProof { window, proof }
    }

    pub fn accepts(&self, sender: Role, offer: &JoinProof) -> bool {
        (self.with_window(sender, offer.window)).matches(&transmute!(offer.proof.map(U64::new)))
    }
}
