//! The input chooses a hello or an offer, and its descriptors. It runs in a new network namespace.

#![no_main]

#[path = "../../core/tests/network/hostile_pairing.rs"]
mod hostile_pairing;

use std::process::Command;
use std::sync::{LazyLock, Mutex};

use hostile_pairing::Flows;

static FLOWS: LazyLock<Mutex<Flows>> = LazyLock::new(|| {
    // SAFETY: no descriptor table is unshared.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }
        .expect("a network namespace takes root, or `unshare --map-root-user`");
    let up = Command::new("ip")
        .args(["link", "set", "lo", "up"])
        .status();
    assert!(up.expect("cannot run ip").success());
    Mutex::new(Flows::open())
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    FLOWS.lock().unwrap().drive(input);
});
