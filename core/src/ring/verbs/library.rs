//! libibverbs, loaded at first use, and its conventions for objects and errors.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use super::bindings as c;
use crate::ring::nic::Obstacle;
use crate::stats::Reason;
use crate::sys::hook_guard::{errno, set_errno};
use crate::sys::per_process::PerProcess;
use crate::sys::{Errno, Result};

macro_rules! functions {
    (required { $($required:ident)* } recent { $($recent:ident)* }) => {
        /// The library's exported functions. The optional ones came with rdma-core 31, 32 and 35.
        pub struct Library {
            $(pub $required: c::$required,)*
            $(pub $recent: Option<c::$recent>,)*
            _loaded: libloading::Library,
        }

        impl Library {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the library's initialisers are harmless, each type is the header's for
                // that name, and `_loaded` keeps the code mapped.
                unsafe {
                    let loaded = libloading::Library::new("libibverbs.so.1")?;
                    Ok(Self {
                        $($required: *loaded.get(stringify!($required))?,)*
                        $($recent: loaded.get(stringify!($recent)).ok().map(|found| *found),)*
                        _loaded: loaded,
                    })
                }
            }
        }
    };
}

functions! {
    required {
        ibv_fork_init ibv_get_device_list ibv_free_device_list ibv_open_device ibv_close_device
        ibv_query_device ibv_query_port ibv_get_async_event ibv_ack_async_event
        ibv_alloc_pd ibv_dealloc_pd ibv_reg_mr ibv_dereg_mr
        ibv_create_comp_channel ibv_destroy_comp_channel ibv_get_cq_event ibv_ack_cq_events
        ibv_create_cq ibv_destroy_cq ibv_create_qp ibv_modify_qp ibv_destroy_qp
        ibv_query_gid ibv_query_pkey ibv_create_ah ibv_destroy_ah ibv_attach_mcast ibv_detach_mcast
    }
    recent { ibv_import_device _ibv_query_gid_table ibv_is_fork_initialized }
}

static LIBRARY: PerProcess<OnceLock<Option<Library>>> = PerProcess::new();

impl Library {
    pub fn get() -> Result<&'static Self, Obstacle> {
        let load = || {
            Self::load()
                .inspect(Self::prepare_for_fork)
                .inspect_err(|error| log::debug!("cannot load libibverbs: {error}"))
                .ok()
        };
        let library = LIBRARY.get().get_or_init(load);
        library.as_ref().ok_or(Obstacle::NoLibrary)
    }

    /// Before Linux 5.12, a fork could leave the NIC writing to the child's copy of a queue.
    fn prepare_for_fork(&self) {
        // SAFETY: neither function has a precondition.
        unsafe {
            if (self.ibv_is_fork_initialized).is_none_or(|ask| ask() == c::IBV_FORK_DISABLED) {
                // It fails only in a program that already uses verbs in a way that rules out fork.
                (self.ibv_fork_init)();
            }
        }
    }
}

/// An object of the library's. Its owner drops it before the objects that it was made from.
pub struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

impl<T> Owned<T> {
    /// # Safety
    /// `make` must return null, or an object that is new and fit for `destroy`.
    pub unsafe fn new(
        make: impl FnOnce() -> *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<Self> {
        undisturbed(|| {
            // Some providers turn down what they cannot do without setting errno.
            set_errno(libc::EINVAL);
            let object = NonNull::new(make()).ok_or_else(last_error)?;
            Ok(Self { object, destroy })
        })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    /// A drop that tells how it went.
    pub fn destroy(self) -> Result<()> {
        let this = std::mem::ManuallyDrop::new(self);
        // SAFETY: the object is ours, and is not used again.
        undisturbed(|| check(unsafe { (this.destroy)(this.as_ptr()) }))
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and is not used again.
        undisturbed(|| unsafe { (self.destroy)(self.as_ptr()) });
    }
}

pub fn last_error() -> Errno {
    to_errno(errno())
}

/// Reads the result of a function that returns 0 or an errno, which some providers negate.
#[inline]
pub fn check(code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        code => Err(to_errno(code.saturating_abs())),
    }
}

fn to_errno(code: c_int) -> Errno {
    match code {
        1..4096 => Errno::from_raw_os_error(code),
        _ => Errno::IO,
    }
}

/// Whether an error says that the device lacks a feature, as opposed to room or health.
pub fn is_unsupported(error: Errno) -> bool {
    use Errno as E;
    /// The kernel's internal ENOTSUPP, which older mlx4 and mlx5 drivers let out.
    const NOT_SUPPORTED: Errno = Errno::from_raw_os_error(524);
    matches!(
        error,
        E::OPNOTSUPP | E::INVAL | E::NOSYS | E::PROTONOSUPPORT | NOT_SUPPORTED
    )
}

/// Logs a step of setting up that failed, and gives the usual obstacle for its error.
pub fn explain(step: &str) -> impl Fn(Errno) -> Obstacle + Copy {
    move |error| {
        log::info!("verbs: cannot {step}: {error}");
        match error {
            Errno::PERM | Errno::ACCESS => Obstacle::NoPrivilege,
            Errno::NOMEM | Errno::MFILE | Errno::NFILE => Reason::OutOfResources.into(),
            _ => Reason::DeviceFailed.into(),
        }
    }
}

/// The same for a step that locks memory. A limit of zero gives EPERM.
pub fn explain_locking(step: &str) -> impl Fn(Errno) -> Obstacle + Copy {
    move |error| match (error, explain(step)(error)) {
        (Errno::NOMEM | Errno::PERM, _) => Obstacle::MemlockLimit,
        (_, obstacle) => obstacle,
    }
}

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
}

/// Makes a call in which the library may use libc. On a program's thread that must neither change
/// errno nor be a cancellation point.
pub fn undisturbed<T>(call: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    let (saved_errno, mut state) = (errno(), 0);
    // SAFETY: the cancellation state is the calling thread's own.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state) };
    let result = call();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(state, ptr::null_mut()) };
    set_errno(saved_errno);
    result
}
