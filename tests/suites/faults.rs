//! Short runs of `faults.sh`, which says what its arguments mean and judges each trial itself.

use std::process::Command;

use sockaccel_tests::{Process, can_use_nic_rings, library};

fn run(ring: &str, arguments: &str) {
    if ring == "local" || can_use_nic_rings() {
        // Builds the release outside the time limit.
        library();
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/faults.sh"));
        command.arg(ring).args(arguments.split(' '));
        let output = Process::run(command.env("RING_HANG_SECONDS", "60"));
        print!("{}", output.stdout);
    }
}

macro_rules! trials {
    ($($name:ident { $($ring:ident: $arguments:literal),* })*) => {$(
        mod $name {$(
            #[test]
            fn $ring() {
                crate::run(stringify!($ring), $arguments);
            }
        )*}
    )*};
}

trials! {
    killed_or_stopped { local: "signals 150", containers: "signals 60", containers_lossy: "signals 10", xdp: "signals 25", model: "signals 10" }
    killed_at_each_step { local: "kill any 10", containers: "kill any 30", xdp: "kill any 30" }
    out_of_memory { local: "exhaust 25", xdp: "exhaust 10" }
    failed_allocation { local: "fail allocation 6", xdp: "fail allocation 20" }
    failed_mapping { local: "fail mapping", xdp: "fail mapping", model: "fail mapping" }
    failed_rule { local: "fail rule", xdp: "fail rule", model: "fail rule" }
    lost_doorbell { local: "fail doorbell", xdp: "fail doorbell" }
    failed_descriptor { local: "fail descriptor", containers: "fail descriptor", xdp: "fail descriptor" }
    failed_thread { local: "fail thread", xdp: "fail thread" }
    failed_socket_call { local: "fail socket", xdp: "fail socket 10" }
    panic { local: "panic any", xdp: "panic any 20" }
    panic_with_late_recovery { local: "late-panic background", xdp: "late-panic background" }
    soak { local: "soak 3", containers: "soak 3", xdp: "soak 3" }
}

#[test]
fn the_release_library_has_no_fault_switch() {
    let (library, name) = (std::fs::read(library()).unwrap(), b"SOCKACCEL_FAULT");
    assert!(!library.windows(name.len()).any(|bytes| bytes == name));
}
