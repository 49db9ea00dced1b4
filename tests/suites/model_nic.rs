//! The model NIC's own test: C cases that drive it through the real header.

use sockaccel_tests::{Host, MODEL_NIC, Process, c_program, can_use_nic_rings};

#[test]
fn moves_frames_and_catches_misuse() {
    if can_use_nic_rings() {
        let host = Host::create();
        let mut self_test = host.plain(c_program("model-nic-test"));
        // It fails unless it ran cases and all of them passed.
        Process::run(self_test.env("LD_LIBRARY_PATH", &*MODEL_NIC));
    }
}
