//! Living in a program that has its own ideas about descriptors, and forks.

use std::fs::{File, read_link, read_to_string};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;

use rustix::process::{Pid, WaitOptions, waitpid};

use super::model::*;
use crate::sys::private_fd::Registry;

/// The model's name for the file behind its command descriptor and its doorbell page.
const DEVICE: &str = "model-uverbs";

#[test]
fn the_library_holds_no_low_descriptor_and_follows_those_that_move() {
    on_model("", "port-down=3", |wire| {
        let peer = wire.peer(FAR, NEAR);
        let lowest_free = || File::open("/dev/null").unwrap().as_raw_fd();
        let (lowest, before) = (lowest_free(), open_descriptors());
        let mut nic = open_near(wire);
        assert_eq!(lowest_free(), lowest);

        // The model aborts if it is given a number that is no longer its own.
        let mut intruders = displace_private_descriptors();
        for number in 0..3 {
            let rule = install(&mut *nic, bound(NEAR));
            nic.arm();
            intruders.extend(displace_private_descriptors());
            peer.send(&numbered(number)).unwrap();
            assert!(turns_readable(nic.arrivals()));
            assert_eq!(from_ring(&mut *nic, 1), [numbered(number)]);
            nic.acknowledge();
            nic.remove(rule);
            intruders.extend(displace_private_descriptors());
        }
        assert!(turns_readable(nic.alarms().unwrap()));
        assert!(nic.check_health().is_err());
        intruders.extend(displace_private_descriptors());
        drop(nic);
        drop(intruders);
        assert_eq!(open_descriptors(), before);
    });
}

#[test]
fn a_forked_child_gets_no_buffer_and_does_not_hold_the_device_open() {
    on_model("", "", |wire| {
        let mut nic = open_near(wire);
        install(&mut *nic, bound(NEAR));
        let peer = wire.peer(FAR, NEAR);
        peer.send(b"before").unwrap();
        let buffer = next_frame(&mut *nic).0.bytes.addr();
        // Whether it has the buffers, the device's page and the device's descriptor.
        let holdings = |process: i32| {
            let maps = read_to_string(format!("/proc/{process}/maps")).unwrap();
            let has_buffers = maps.lines().any(|line| {
                let mut ends = line
                    .split(['-', ' '])
                    .map(|end| usize::from_str_radix(end, 16));
                let mut next = || ends.next().unwrap().unwrap();
                (next()..next()).contains(&buffer)
            });
            let mut descriptors = std::fs::read_dir(format!("/proc/{process}/fd")).unwrap();
            let has_descriptor = descriptors.any(|fd| {
                read_link(fd.unwrap().path()).is_ok_and(|to| to.to_string_lossy().contains(DEVICE))
            });
            [has_buffers, maps.contains(DEVICE), has_descriptor]
        };
        assert_eq!(holdings(std::process::id() as i32), [true; 3]);

        let (mut ours, mut its) = std::os::unix::net::UnixStream::pair().unwrap();
        // SAFETY: the only other thread is the test harness's, which is waiting.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // As the shim does after a fork.
            Registry::lock().close_in_child(None);
            drop(ours);
            let _ = its.write(&[0]).and_then(|_| its.read(&mut [0]));
            // SAFETY: it has no precondition.
            unsafe { libc::_exit(0) };
        }
        drop(its);
        ours.read_exact(&mut [0]).unwrap();
        assert_eq!(holdings(child), [false; 3]);
        drop(ours);
        waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap();

        peer.send(&numbered(1)).unwrap();
        assert_eq!(from_ring(&mut *nic, 1), [numbered(1)]);
    });
}
