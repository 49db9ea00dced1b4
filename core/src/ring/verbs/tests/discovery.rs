//! Which device an interface gets.

use std::process::Command;

use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::model::*;
use crate::stats::Reason;

const OTHER_MAC: &str = "02:00:00:80:00:07";

/// Gives this thread a sysfs with just the named interface, and runs `script` in its directory.
pub fn forge_sysfs(name: &str, script: &str) {
    // SAFETY: only the descriptor table is unsafe to unshare.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
    let shown = interface(name);
    let (index, mac) = (
        shown.index,
        shown.mac.map(|it| format!("{it:02x}")).join(":"),
    );
    let script = format!(
        "mount --make-rprivate /; mount -t tmpfs none /sys/class
         mkdir -p /sys/class/net/{name} /sys/class/infiniband/other0/device; cd /sys/class/net/{name}
         echo {index} >ifindex; echo {mac} >address; echo 0 >dev_port; {script}"
    );
    let status = Command::new("sh").args(["-ec", &script]).status().unwrap();
    assert!(status.success());
}

pub fn add_interface_without_a_gid() {
    ip(&format!(
        "link add other address {OTHER_MAC} up type veth peer name its-peer"
    ));
    ip("link set its-peer up");
    await_running("other");
}

#[test]
fn sysfs_names_the_device_of_an_interface_that_has_no_gid() {
    on_model("", "", |wire| {
        add_interface_without_a_gid();
        assert_eq!(open_on(wire, "other").err(), Some(Reason::NoNicRing));
        for (name, failure) in [("pf0vf1", Some(Reason::NoNicRing)), ("p0", None)] {
            let script = format!("mkdir -p device/infiniband/model0; echo {name} >phys_port_name");
            forge_sysfs("other", &script);
            assert_eq!(open_on(wire, "other").err(), failure);
        }

        // Now it is another namespace's interface of the same name.
        ip("link set other address 02:00:00:80:00:08");
        assert_eq!(open_on(wire, "other").err(), Some(Reason::NoNicRing));
    });
}

/// The model's other device refuses to be opened.
#[test]
fn the_hardware_of_other_interfaces_is_not_opened() {
    let report = on_model_that_has("other-devices=1", |wire| {
        add_interface_without_a_gid();
        for shown in ["other", "near"] {
            forge_sysfs(shown, "");
            assert_eq!(open_on(wire, "other").err(), Some(Reason::NoNicRing));
        }
        forge_sysfs("other", "mkdir -p lower_its-peer/device/infiniband/other0");
        assert_eq!(open_on(wire, "other").err(), Some(Reason::NoPrivilege));
    });
    report.inspect(|report| assert_eq!(report["others_opened"], 1));
}

#[test]
fn a_gid_does_not_make_a_stacked_device_a_nic() {
    on_model("", "", |wire| {
        ip("link add link near name upper up type macvlan");
        await_running("upper");
        drop(open_near(wire));
        assert_eq!(
            open_on(wire, "upper").err(),
            Some(Reason::InterfaceUnsuitable)
        );
    });
}
