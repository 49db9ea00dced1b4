//! Undoes what Rust's runtime does before `main`: it ignores SIGPIPE, which `Command` then sets to
//! the default whatever it was, and it opens /dev/null on closed standard descriptors.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;
use std::{mem, ptr};

struct Inherited {
    sigpipe: libc::sigaction,
    closed: [bool; 3],
}

static INHERITED: OnceLock<Inherited> = OnceLock::new();

/// Constructors run before the runtime starts.
#[used]
#[unsafe(link_section = ".init_array")]
static RECORD: extern "C" fn() = record;

extern "C" fn record() {
    // SAFETY: zeroes are a valid sigaction, and both calls only ask.
    INHERITED.get_or_init(|| unsafe {
        let mut sigpipe = mem::zeroed();
        libc::sigaction(libc::SIGPIPE, ptr::null(), &mut sigpipe);
        let closed = [0, 1, 2].map(|fd| libc::fcntl(fd, libc::F_GETFD) < 0);
        Inherited { sigpipe, closed }
    });
}

/// Makes `command` start with what this process was given.
pub fn pass_on(command: &mut Command) {
    let Some(inherited) = INHERITED.get() else {
        return;
    };
    // SAFETY: both calls are async-signal-safe, and the descriptors stay open until the exec.
    unsafe {
        command.pre_exec(|| {
            libc::sigaction(libc::SIGPIPE, &inherited.sigpipe, ptr::null_mut());
            for (fd, _) in (0..).zip(inherited.closed).filter(|&(_, closed)| closed) {
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            Ok(())
        });
    }
}
