//! Fault injection, for test builds: `SOCKACCEL_FAULT="ACTION STEP ONE_IN DIRECTORY"`.
//!
//! A **site** is a step with the calls that led to it. A process is struck once, at the first site
//! that has no entry in the directory, and makes that entry. So runs that share a directory fail
//! each site in turn, however their timing varies. An entry's name lists offsets for addr2line.
//!
//! This runs inside the allocator, so it allocates nothing.

use std::ffi::{CStr, c_int, c_void};
use std::hash::BuildHasher;
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use arrayvec::ArrayVec;
use rustix::process::{Signal, getpid, kill_process};
use rustix::thread::gettid;

use super::fault::Step;
use super::{Errno, Result};

/// Several rounds of the service thread, and longer than a trial pauses.
const LATENESS: Duration = Duration::from_millis(30);

static PLAN: OnceLock<Option<Plan>> = OnceLock::new();
static HAS_STRUCK: AtomicBool = AtomicBool::new(false);
/// The hashes of sites that have their entry, which saves asking again.
static PASSED: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; _];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Fail,
    Panic,
    /// The recovery starts late, so other threads meet what the panic has left.
    LatePanic,
    Kill,
}

enum Steps {
    Only(Step),
    /// All but allocations, out of which nothing may unwind.
    Any,
    /// The same, on any thread but the process's first.
    Background,
}

struct Plan {
    action: Action,
    steps: Steps,
    /// Only this share of the sites is struck.
    one_in: u64,
    directory: &'static str,
}

impl Plan {
    fn read() -> Option<Self> {
        // SAFETY: getenv gives null or a C string, which no test changes.
        let text = unsafe { CStr::from_ptr(libc::getenv(c"SOCKACCEL_FAULT".as_ptr()).as_ref()?) };
        let mut words = text.to_str().ok()?.splitn(4, ' ');
        Some(Self {
            action: match words.next()? {
                "fail" => Action::Fail,
                "panic" => Action::Panic,
                "late-panic" => Action::LatePanic,
                "kill" => Action::Kill,
                _ => return None,
            },
            steps: match words.next()? {
                "allocation" => Steps::Only(Step::Allocation),
                "mapping" => Steps::Only(Step::Mapping),
                "rule" => Steps::Only(Step::Rule),
                "doorbell" => Steps::Only(Step::Doorbell),
                "descriptor" => Steps::Only(Step::Descriptor),
                "thread" => Steps::Only(Step::Thread),
                "socket" => Steps::Only(Step::Socket),
                "any" => Steps::Any,
                "background" => Steps::Background,
                _ => return None,
            },
            one_in: words.next()?.parse().ok().filter(|&share| share > 0)?,
            directory: words.next()?,
        })
    }

    fn covers(&self, step: Step) -> bool {
        match self.steps {
            Steps::Only(chosen) => chosen == step,
            Steps::Background if gettid() == getpid() => false,
            Steps::Any | Steps::Background => step != Step::Allocation,
        }
    }

    /// Says whether the site is new, and this process has been struck there.
    fn claim(&self, site: &Site) -> bool {
        let hash = rustc_hash::FxBuildHasher.hash_one(&site.offsets);
        let passed = &PASSED[hash as usize % PASSED.len()];
        if !(hash >> 32).is_multiple_of(self.one_in) || passed.swap(hash, Relaxed) == hash {
            return false;
        }
        let mut path = ArrayVec::<u8, 1024>::new();
        let _ = write!(path, "{}/", self.directory);
        for offset in &site.offsets {
            let _ = write!(path, "{offset:x} ");
        }
        let _ = path.try_push(0);
        CStr::from_bytes_with_nul(&path)
            .is_ok_and(|path| rustix::fs::mkdir(path, rustix::fs::Mode::RWXU).is_ok())
            && !HAS_STRUCK.swap(true, Relaxed)
    }
}

#[derive(Default)]
struct Site {
    /// std has many frames between an allocation or a destructor and its cause.
    offsets: ArrayVec<usize, 16>,
}

unsafe extern "C" {
    static __ehdr_start: u8;
    static _etext: u8;
    fn _Unwind_Backtrace(
        visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        site: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
}

/// Returns nonzero to end the walk.
///
/// # Safety
/// `site` must point to a [`Site`].
unsafe extern "C" fn visit(frame: *mut c_void, site: *mut c_void) -> c_int {
    let library = (&raw const __ehdr_start).addr()..(&raw const _etext).addr();
    // SAFETY: the unwinder has passed the frame, and the caller vouches for `site`.
    let (next, site) = unsafe { (_Unwind_GetIP(frame), &mut *site.cast::<Site>()) };
    let call = next.wrapping_sub(1);
    if library.contains(&call) {
        site.offsets.push(call - library.start);
    }
    (!library.contains(&call) || site.offsets.is_full()).into()
}

#[inline(never)]
pub fn check(step: Step) -> Result<()> {
    let Some(plan) = (PLAN.get_or_init(Plan::read).as_ref()).filter(|plan| plan.covers(step))
    else {
        return Ok(());
    };
    let is_allocation = step == Step::Allocation;
    if HAS_STRUCK.load(Relaxed) {
        // Memory stays out, which takes all later allocations down their failing path too.
        return (!is_allocation).then_some(()).ok_or(Errno::NOMEM);
    }
    let mut site = Site::default();
    // SAFETY: `visit` takes the argument that is passed here.
    unsafe { _Unwind_Backtrace(visit, (&raw mut site).cast()) };
    match plan.action {
        _ if !plan.claim(&site) => Ok(()),
        Action::Fail => Err(Errno::NOMEM),
        Action::Panic | Action::LatePanic => panic!("injected"),
        Action::Kill => kill_process(getpid(), Signal::KILL),
    }
}

pub fn before_recovery() {
    if matches!(PLAN.get(), Some(Some(plan)) if plan.action == Action::LatePanic) {
        std::thread::sleep(LATENESS);
    }
}
