//! Threads.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use super::fault::{self, Step};
use super::signal::{self, SignalSet};
use super::{Errno, Result};

const STACK_DOUBLINGS: u32 = 12;

/// Runs `work`, which must not unwind, on a detached thread with all signals blocked. std's threads
/// register destructors, and glibc aborts if it has no memory for that.
pub fn spawn<F: FnOnce() + Send + 'static>(
    name: &'static CStr,
    stack_bytes: usize,
    work: F,
) -> Result<()> {
    extern "C" fn start<F: FnOnce()>(task: *mut c_void) -> *mut c_void {
        // SAFETY: it is the box below, which this thread alone has now.
        let (name, work) = *unsafe { Box::from_raw(task.cast::<(&CStr, F)>()) };
        let _ = rustix::thread::set_name(name);
        work();
        ptr::null_mut()
    }
    fault::check(Step::Thread)?;
    let task = Box::into_raw(Box::new((name, work)));
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), 0);
    let attributes = attributes.as_mut_ptr();
    let usual_mask = signal::change_mask(libc::SIG_BLOCK, SignalSet::MAX);
    // SAFETY: the attributes are initialised first, and `start` takes a task of this type.
    let error = unsafe {
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setdetachstate(attributes, libc::PTHREAD_CREATE_DETACHED);
        // glibc takes the program's thread-local variables out of the stack, and they may not fit.
        let mut outcomes = (0..STACK_DOUBLINGS).map(|doublings| {
            libc::pthread_attr_setstacksize(attributes, stack_bytes << doublings);
            libc::pthread_create(&mut thread, attributes, start::<F>, task.cast())
        });
        let error = outcomes.find(|&error| error != libc::EINVAL);
        libc::pthread_attr_destroy(attributes);
        error
    };
    signal::change_mask(libc::SIG_SETMASK, usual_mask);
    if error != Some(0) {
        // SAFETY: no thread has taken it.
        drop(unsafe { Box::from_raw(task) });
        return Err(Errno::NOMEM);
    }
    Ok(())
}

/// How often this thread has left its core while it could still run.
pub fn involuntary_switches() -> u64 {
    // SAFETY: zeros are a valid rusage, and the call writes just one.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw as u64
    }
}
