//! Finding a guardian, and starting one.

use std::ffi::{CStr, CString, OsStr};
use std::hash::BuildHasher;
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use super::door::socket_pair;
use super::message::{self, HELLO, VERSION};
use crate::config;
use crate::sys::elf::Object;
use crate::sys::kernel_socket::KernelSocket;
use crate::sys::private_fd::{self, PrivateFd, Registry};
use crate::sys::{Errno, Result, orphan, seccomp};

/// `accel run` names itself in it, since the library that it preloads may be a copy.
pub const PROGRAM_VARIABLE: &str = "SOCKACCEL_PROGRAM";
/// Where `accel` is from the library's folder: in a build, and under any prefix.
const PLACES: [&str; 3] = ["accel", "../bin/accel", "../../bin/accel"];

static NAMED_PROGRAM: OnceLock<PathBuf> = OnceLock::new();

/// Called at start-up, before the program can change its environment.
pub(super) fn adopt_named_program() {
    if let Some(path) = config::trusted_variable(PROGRAM_VARIABLE) {
        NAMED_PROGRAM.get_or_init(|| path.into());
    }
}

/// Where the service of a network namespace listens.
pub fn service_path(directory: &Path, namespace: u64) -> PathBuf {
    directory.join(format!("guardian-{VERSION}-{namespace}"))
}

/// Where one listens that was started on demand. An abstract name belongs to the network namespace.
pub fn shared_address(directory: &Path) -> Result<SocketAddrUnix> {
    let digest = rustc_hash::FxBuildHasher.hash_one(directory);
    SocketAddrUnix::new_abstract_name(format!("sockaccel-guardian-{VERSION}-{digest:x}").as_bytes())
}

pub(super) fn packet_socket() -> Result<PrivateFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    PrivateFd::open(|| {
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
    })
}

/// A channel to the service, or else to the guardian that root's programs share.
pub fn connect(directory: &Path) -> Result<PrivateFd> {
    let connect_to = |address: &dyn Fn(u64) -> Result<SocketAddrUnix>, owners: &[u32]| {
        let socket = packet_socket()?;
        let namespace = socket.with_socket(|socket| socket.namespace().ok_or(Errno::NOPROTOOPT))?;
        socket.with(|fd| rustix::net::connect(fd, &address(namespace)?))?;
        let (_, owner) = socket.with_socket(KernelSocket::peer_credentials)?;
        // Whoever listens is sent connections, and anyone can take an abstract name.
        owners.contains(&owner).then_some(socket).ok_or(Errno::PERM)
    };
    let service = |namespace| SocketAddrUnix::new(service_path(directory, namespace));
    let directory_owner = rustix::fs::stat(directory).map(|status| status.st_uid);
    (directory_owner.and_then(|owner| connect_to(&service, &[0, owner])))
        .or_else(|_| connect_to(&|_| shared_address(directory), &[0]))
}

/// Two ends of a new channel.
pub fn pair() -> Result<[PrivateFd; 2]> {
    let mut registry = Registry::lock();
    let (ours, theirs) = socket_pair()?;
    let ends = (registry.adopt(ours), registry.adopt(theirs));
    drop(registry);
    Ok([ends.0?, ends.1?])
}

/// A channel through the door that this process has inherited.
pub(super) fn knock() -> Result<PrivateFd> {
    let door = (private_fd::inherited().filter(|door| door.is_open())).ok_or(Errno::NOTCONN)?;
    let [ours, theirs] = pair()?;
    let registry = Registry::lock();
    let send = || {
        message::send(
            registry.borrow(door)?,
            [HELLO, &[]],
            &[registry.borrow(&theirs)?],
        )
    };
    let sent = send();
    drop(registry);
    sent.map(|()| ours)
}

/// The `accel` that belongs to this library, unless another user could have changed it.
pub(super) fn program() -> Option<PathBuf> {
    let library = Object::containing(program as *const _)?.path;
    let folder = Path::new(OsStr::from_bytes(library.to_bytes())).parent()?;
    let owner = rustix::fs::stat(library).ok().map(|status| status.st_uid);
    let is_sound = |path: &PathBuf| {
        rustix::fs::stat(path).is_ok_and(|status| {
            [Some(0), Some(geteuid().as_raw()), owner].contains(&Some(status.st_uid))
                && status.st_mode & libc::S_IWOTH == 0
        })
    };
    let beside = PLACES
        .map(|place| folder.join(place))
        .into_iter()
        .filter(is_sound);
    let mut candidates = NAMED_PROGRAM.get().cloned().into_iter().chain(beside);
    candidates.find(|path| path.is_absolute())
}

/// Starts a guardian that has `channel` as its first. It takes about a millisecond.
pub fn start(
    program: &Path,
    directory: &Path,
    environment: &[&CStr],
    channel: &PrivateFd,
) -> Result<()> {
    let text = |path: &Path| {
        CString::new(path.as_os_str().to_owned().into_vec()).map_err(|_| Errno::INVAL)
    };
    let arguments = [c"accel", c"guardian", c"--on-demand", &text(directory)?];
    let program = text(program)?;
    match seccomp::may_start_process() {
        true => channel
            .with(|channel| orphan::start(&program, &arguments, environment, channel.as_fd())),
        false => Err(Errno::PERM),
    }
}
