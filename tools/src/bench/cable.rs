//! A veth pair between the benchmark's network namespace and a server in another.

use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::thread::{UnshareFlags, unshare_unsafe};

pub const NEAR_INTERFACE: &str = "bench0";
pub const FAR_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
const NEAR_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

fn ip(arguments: &str) -> Result<()> {
    let status = Command::new("ip").args(arguments.split(' ')).status();
    ensure!(
        status.context("cannot run ip")?.success(),
        "`ip {arguments}` failed"
    );
    Ok(())
}

fn raise(interface: &str, address: Ipv4Addr) -> Result<()> {
    ip(&format!("address add {address}/24 dev {interface}"))?;
    ip(&format!("link set {interface} up"))
}

/// Moves the server, a child of the benchmark, to a namespace of its own.
pub fn lay_from_far_end() -> Result<()> {
    // SAFETY: the descriptor table stays as it is.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
    let parent = std::os::unix::process::parent_id();
    // With equal indexes, Linux takes up to a second to notice the carrier.
    ip(&format!(
        "link add far0 index 1000 type veth peer name {NEAR_INTERFACE} netns {parent}"
    ))?;
    raise("far0", FAR_ADDRESS)
}

/// Dropping it removes the pair, which would otherwise outlast the server for a while.
pub struct NearEnd;

impl NearEnd {
    pub fn raise() -> Result<Self> {
        raise(NEAR_INTERFACE, NEAR_ADDRESS).map(|()| Self)
    }
}

impl Drop for NearEnd {
    fn drop(&mut self) {
        let mut remove = Command::new("ip");
        let _ = remove.args(["link", "delete", NEAR_INTERFACE]).output();
    }
}
