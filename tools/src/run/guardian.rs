//! Giving a program a door to the guardian.

use std::env;
use std::ffi::CString;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use anyhow::{Result, anyhow};
use sockaccel_core::config::Settings;
use sockaccel_core::guardian::contact::{self, PROGRAM_VARIABLE};
use sockaccel_core::guardian::door::{self, Door};
use sockaccel_core::guardian::message::{Order, Request};
use sockaccel_core::guardian::{Tuple, ask_once};
use sockaccel_core::ring::nic;
use sockaccel_core::sys::kernel_socket::KernelSocket;
use sockaccel_core::sys::privilege;

use crate::guardian::{Grant, LIBRARY_PATH};

/// Finds or starts one, if `program` could use a NIC ring and we have the privileges for that.
pub fn provide(settings: &Settings, program: &mut Command) -> Result<()> {
    let is_useful =
        settings.enable && nic::is_possible_under(settings) && privilege::is_network_admin();
    let Some(directory) = settings.guardian_dir.as_deref().filter(|_| is_useful) else {
        return Ok(());
    };
    let accel = env::current_exe()?;
    program.env(PROGRAM_VARIABLE, &accel);
    let ((door, guardians_end), proof) = (Door::new()?, Grant::proof_of_privilege()?);
    let grant = serde_json::to_vec(&Grant::of_program(settings))?;
    let attached = [&guardians_end, &proof].map(|fd| KernelSocket(fd.as_raw_fd()).into());
    let add_door = |channel| {
        ask_once(
            channel,
            Request::new(Order::AddDoor, Tuple::default()),
            &grant,
            &attached,
        )
    };
    if !contact::connect(directory).is_ok_and(|channel| add_door(channel).is_ok()) {
        let [ours, theirs] = contact::pair()?;
        let library_path = env::var_os(LIBRARY_PATH).unwrap_or_default();
        let variable =
            CString::new([LIBRARY_PATH.as_bytes(), b"=", library_path.as_bytes()].concat())?;
        contact::start(&accel, directory, &[&variable], &theirs)?;
        drop(theirs);
        add_door(ours).map_err(|failure| anyhow!("it does not answer: {failure:?}"))?;
    }
    program.env(door::VARIABLE, door.bequeath()?);
    Ok(())
}
