//! Keeps a panic of ours from reaching the program.
//!
//! `catch_unwind` stops every kind of unwinding, and aborts on pthread_cancel's. So the frame that
//! stops ours has a personality routine of its own, which lets all others through.

use std::ffi::{c_int, c_void};
use std::fmt::Write;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, OnceLock};

use arrayvec::ArrayString;

use super::fault;
use super::hook_guard::{HookGuard, is_vfork_child};

static HAS_HAPPENED: AtomicBool = AtomicBool::new(false);
static RECOVER: OnceLock<fn()> = OnceLock::new();
/// Logged only after the unwinding, since the log needs locks that the thread may have held.
static MESSAGE: Mutex<ArrayString<256>> = Mutex::new(ArrayString::new_const());

/// Silences panics, and sets what is done after each, with no lock held.
pub fn recover_with(recover: fn()) {
    let _ = RECOVER.set(recover);
    std::panic::set_hook(Box::new(|panic| {
        HAS_HAPPENED.store(true, SeqCst);
        if let Ok(mut message) = MESSAGE.try_lock() {
            message.clear();
            let _ = write!(message, "{panic}");
        }
    }));
}

pub fn has_happened() -> bool {
    HAS_HAPPENED.load(SeqCst)
}

/// Gives `None` if `work` has panicked, and the process has recovered. Call it with no lock held.
#[inline(always)]
pub fn contain<F: FnOnce() -> R, R>(work: F) -> Option<R> {
    let mut call = Call {
        work: ManuallyDrop::new(work),
        result: MaybeUninit::uninit(),
    };
    // SAFETY: the work has not been taken yet, and has left its result unless it panicked.
    unsafe {
        let panic = catching_frame(&mut call);
        if panic.is_null() {
            return Some(call.result.assume_init());
        }
        recover_from(panic);
    }
    None
}

/// Says whether a step of the recovery itself, which has no cancellation point, ran to its end.
pub fn survives(step: impl FnOnce()) -> bool {
    catch_unwind(AssertUnwindSafe(step)).is_ok()
}

struct Call<F, R> {
    work: ManuallyDrop<F>,
    result: MaybeUninit<R>,
}

type Exception = *mut c_void;

unsafe extern "C-unwind" {
    fn _Unwind_RaiseException(exception: Exception) -> c_int;
    fn _Unwind_SetGR(frame: *mut c_void, register: c_int, value: Exception);
}

/// # Safety
/// It may be called once for each `call`.
unsafe extern "C-unwind" fn run<F: FnOnce() -> R, R>(call: &mut Call<F, R>) -> Exception {
    // SAFETY: nobody else takes or drops it.
    let work = unsafe { ManuallyDrop::take(&mut call.work) };
    call.result.write(work());
    ptr::null_mut()
}

/// Returns null, or the panic that [`personality`] has put in its place.
///
/// # Safety
/// As for [`run`].
#[unsafe(naked)]
unsafe extern "C-unwind" fn catching_frame<F: FnOnce() -> R, R>(_: &mut Call<F, R>) -> Exception {
    std::arch::naked_asm!(
        ".cfi_startproc",
        // The address is relative, in four bytes.
        ".cfi_personality 0x1b, {personality}",
        "push rax",
        ".cfi_adjust_cfa_offset 8",
        "call {run}",
        "pop rcx",
        ".cfi_adjust_cfa_offset -8",
        "ret",
        ".cfi_endproc",
        personality = sym personality,
        run = sym run::<F, R>,
    )
}

/// The unwinder asks it first whether the frame stops the exception, and later has it do so.
///
/// # Safety
/// Only the unwinder may call it, for a frame of [`catching_frame`].
unsafe extern "C" fn personality(
    _version: c_int,
    actions: c_int,
    _class: u64,
    exception: Exception,
    frame: *mut c_void,
) -> c_int {
    const SEARCH_PHASE: c_int = 1;
    const HANDLER_FRAME: c_int = 4;
    const HANDLER_FOUND: c_int = 6;
    const INSTALL_CONTEXT: c_int = 7;
    const CONTINUE_UNWIND: c_int = 8;
    const RAX: c_int = 0;
    // A forced unwind has no search phase, and a Rust program's panics count in its own std.
    if actions & SEARCH_PHASE != 0 && std::thread::panicking() {
        return HANDLER_FOUND;
    }
    if actions & HANDLER_FRAME == 0 {
        return CONTINUE_UNWIND;
    }
    // SAFETY: the unwinder has passed the frame, which goes on as if its call had returned.
    unsafe { _Unwind_SetGR(frame, RAX, exception) };
    INSTALL_CONTEXT
}

/// # Safety
/// `panic` must come from [`catching_frame`].
#[cold]
unsafe fn recover_from(panic: Exception) {
    let _guard = HookGuard::enter_anywhere();
    // SAFETY: it is raised again only for std to catch, which alone can end a panic.
    survives(|| _ = unsafe { _Unwind_RaiseException(panic) });
    fault::before_recovery();
    // The descriptors that a vfork child would give flows back through are not ours.
    if let Some(recover) = RECOVER.get().filter(|_| !is_vfork_child()) {
        survives(recover);
        if let Ok(message) = MESSAGE.try_lock().map(|message| *message) {
            survives(|| log::info!("every flow goes back to the kernel: {message}"));
        }
    }
}
