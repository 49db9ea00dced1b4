//! Threads.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::{Arc, OnceLock};

use rustix::process::{Pid, Resource, geteuid, getpid, getrlimit};
use rustix::thread::{CpuSet, gettid};

use super::fault::{self, Step};
use super::{Errno, Result};
use super::{fault_guard, placement, signal};

const STACK_DOUBLINGS: u32 = 12;
/// Under a lower RLIMIT_NPROC, a thread of ours could be the one that any process of the user lacks.
const FEWEST_TASKS: u64 = 32;

/// glibc's count of the threads that it has to wait for, which it exports since 2.34.
static COUNT: AtomicPtr<u32> = AtomicPtr::new(ptr::null_mut());

/// Called at start-up, since dlsym is not safe everywhere.
pub fn find_count() {
    super::elf::global(c"__nptl_nthreads")
        .inspect(|count| COUNT.store(count.as_ptr().cast(), Relaxed));
}

/// Whether the program's threads have all ended.
pub fn is_last() -> bool {
    count().map_or_else(super::proc::is_last_thread, |count| count == 1)
}

/// With ours.
pub fn count() -> Option<usize> {
    let count = COUNT.load(Relaxed);
    // SAFETY: glibc changes it atomically.
    (!count.is_null()).then(|| unsafe { AtomicU32::from_ptr(count) }.load(Relaxed) as usize)
}

/// Whether RLIMIT_NPROC leaves no room for a further thread of ours.
pub fn is_forbidden() -> bool {
    let limit = getrlimit(Resource::Nproc).current;
    limit.is_some_and(|limit| limit < FEWEST_TASKS) && !geteuid().is_root()
}

/// The calling thread's `pthread_t`.
pub fn handle() -> usize {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_self() as usize }
}

/// One of our threads. It has no id until it has begun to run.
pub struct Thread(Arc<OnceLock<Pid>>);

impl Thread {
    pub fn current() -> Self {
        Self(Arc::new(gettid().into()))
    }

    /// Whether the kernel has yet to release it, which is a moment after it has ended.
    pub fn exists(&self) -> bool {
        let is_known = |&id: &Pid| {
            let arguments = [getpid(), id].map(|id| id.as_raw_pid() as usize);
            // SAFETY: signal 0 only asks.
            let is_known = unsafe { super::raw::syscall(libc::SYS_tgkill, arguments) }.is_ok();
            // A thread loses its id before it leaves the group, both under the lock that this takes.
            signal::pending();
            is_known
        };
        self.0.get().is_none_or(is_known)
    }
}

/// Runs `work`, which must not unwind, on a detached thread with all signals blocked but those
/// of faults. std's threads register destructors, and glibc aborts if it has no memory for that.
///
/// It gets the first of `cpus` that it can have, and never a real-time policy. The caller sees to
/// that, since under a spinner's CPU and policy it might never run.
pub fn spawn<F: FnOnce() + Send + 'static>(
    name: &'static CStr,
    stack_bytes: usize,
    cpus: &[CpuSet],
    work: F,
) -> Result<Thread> {
    extern "C" fn start<F: FnOnce()>(task: *mut c_void) -> *mut c_void {
        // SAFETY: it is the box below, which this thread alone has now.
        let (name, Thread(id), work) = *unsafe { Box::from_raw(task.cast::<(&CStr, Thread, F)>()) };
        let _ = id.set(gettid());
        let _ = rustix::thread::set_name(name);
        work();
        ptr::null_mut()
    }
    fault::check(Step::Thread)?;
    if is_forbidden() {
        return Err(Errno::NOMEM);
    }
    let id = Arc::default();
    let task = Box::into_raw(Box::new((name, Thread(Arc::clone(&id)), work)));
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), 0);
    let attributes = attributes.as_mut_ptr();
    let usual_mask = signal::change_mask(libc::SIG_SETMASK, !fault_guard::MASK);
    // SAFETY: the attributes are initialised first, and `start` takes a task of this type.
    let error = unsafe {
        libc::pthread_attr_init(attributes);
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
    // SAFETY: the thread is joinable until the last call, and the others read what they are given.
    unsafe {
        let is_taken = |cpus: &CpuSet| {
            libc::pthread_setaffinity_np(thread, size_of_val(cpus), ptr::from_ref(cpus).cast()) == 0
        };
        if !cpus.is_empty() && !cpus.iter().any(is_taken) {
            log::info!("our thread cannot have the CPUs that were chosen for it");
        }
        if placement::is_real_time() {
            libc::pthread_setschedparam(
                thread,
                libc::SCHED_OTHER,
                &libc::sched_param { sched_priority: 0 },
            );
        }
        libc::pthread_detach(thread);
    }
    Ok(Thread(id))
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
