//! Giving a program a door to the guardian.

use std::env;
use std::ffi::CString;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use anyhow::{Result, anyhow};
use sockaccel_core::config::Settings;
use sockaccel_core::guardian::contact::{self, PROGRAM_VARIABLE};
use sockaccel_core::guardian::door::{self, Door};
use sockaccel_core::ring::nic;
use sockaccel_core::sys::privilege;

use crate::guardian::{Grant, LIBRARY_PATH};

/// Finds or starts one, if `program` could use a NIC ring and we have the privileges for that.
pub fn provide(settings: &Settings, program: &mut Command) -> Result<()> {
    let is_useful =
        settings.enable && nic::is_possible_under(settings) && privilege::is_network_admin();
    if !is_useful && settings.rdma_key.is_none() {
        return Ok(());
    }
    // The rdma ring starts its own, and the library may be a copy with no `accel` beside it.
    let accel = env::current_exe()?;
    program.env(PROGRAM_VARIABLE, &accel);
    let Some(directory) = settings.guardian_dir.as_deref().filter(|_| is_useful) else {
        return Ok(());
    };
    let (door, guardians_end) = Door::new()?;
    let add_door = |channel| Grant::of_program(settings).add_door(channel, guardians_end.as_fd());
    if !contact::connect(directory).is_ok_and(|channel| add_door(channel).is_ok()) {
        let [ours, theirs] = contact::pair()?;
        let library_path = env::var_os(LIBRARY_PATH).unwrap_or_default();
        let variable =
            CString::new([LIBRARY_PATH.as_bytes(), b"=", library_path.as_bytes()].concat())?;
        contact::start(&accel, directory, &[&variable], &theirs)?;
        drop(theirs);
        add_door(ours).map_err(|failure| anyhow!("it does not answer: {failure:?}"))?;
    }
    program.env(door::VARIABLE, door.keep_on_exec()?);
    Ok(())
}
