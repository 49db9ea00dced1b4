//! The machinery behind the table of hooks.
//!
//! Hooks are `extern "C-unwind"` and stop only our own panics, so that pthread_cancel can unwind
//! through them.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_long, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use sockaccel_core::fd::table;
use sockaccel_core::sys::hook_guard::{errno, is_cancelled_asynchronously, set_errno};
use sockaccel_core::sys::{Errno, elf, fault_guard, panic};

use crate::abi::to_c;

/// The definition of a name that ours hides: libc's, or that of another preloaded library.
pub struct Next {
    pub name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    pub const fn new(name_with_nul: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name_with_nul.as_bytes()) else {
            panic!("a hook's name must end in a NUL");
        };
        Self {
            name,
            address: AtomicPtr::new(ptr::null_mut()),
        }
    }

    #[inline]
    pub fn address(&self) -> *mut c_void {
        self.known().map_or_else(|| self.look_up(), NonNull::as_ptr)
    }

    #[inline(always)]
    pub fn known(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.address.load(Relaxed))
    }

    /// Done for every hook at start-up, since dlsym is not safe in a signal handler.
    #[cold]
    pub fn look_up(&self) -> *mut c_void {
        extern "C" fn absent() -> c_long {
            to_c(Err(Errno::NOSYS))
        }
        let saved = errno();
        let address = elf::next(self.name).map_or(absent as *mut c_void, NonNull::as_ptr);
        set_errno(saved);
        self.address.store(address, Relaxed);
        address
    }
}

/// The same for a library that few programs have, and some load late.
pub struct LateNext(pub Next);

impl LateNext {
    #[inline(always)]
    pub fn known(&self) -> Option<NonNull<c_void>> {
        self.0.known()
    }

    #[inline]
    pub fn address(&self) -> *mut c_void {
        extern "C" fn absent() -> c_int {
            -libc::ENOSYS
        }
        let Next { name, address } = &self.0;
        if address.load(Relaxed).is_null() {
            let saved = errno();
            let found = elf::next_anywhere(name);
            set_errno(saved);
            match found {
                Some(found) => address.store(found.as_ptr(), Relaxed),
                None => return absent as *mut c_void,
            }
        }
        address.load(Relaxed)
    }
}

#[inline(always)]
pub fn may_take_fast_path(fd: c_int) -> bool {
    table::is_on_ring(fd) && fault_guard::is_ready()
}

/// The passthrough does not defer an asynchronous cancellation.
#[inline(always)]
pub fn may_pass(fd: c_int) -> bool {
    table::is_stream_on_kernel(fd) && fault_guard::is_ready() && !is_cancelled_asynchronously()
}

/// Runs a handler. `made` holds the result of the program's call, once `real` has made it.
#[inline(always)]
pub fn handle<R: Copy>(
    made: &Cell<Option<R>>,
    real: impl Fn() -> R + Copy,
    handler: impl Fn() -> R + Copy,
) -> R {
    crate::cancellation::deferred(move || {
        panic::contain(handler).unwrap_or_else(|| after_panic(made, &real, &handler))
    })
}

/// The flows have been given back by now, but only a handler finds what is left on a ring.
#[cold]
fn after_panic<R: Copy>(
    made: &Cell<Option<R>>,
    real: &dyn Fn() -> R,
    handler: &dyn Fn() -> R,
) -> R {
    (made.get().or_else(|| panic::contain(handler)))
        .or_else(|| made.get())
        .unwrap_or_else(real)
}

/// Runs code that libc calls other than through the table. After a panic it gets one more try.
pub fn unhooked(work: &dyn Fn()) {
    panic::contain(work).or_else(|| panic::contain(work));
}

/// Defines the exported functions, and the routing of `syscall` to the same handlers.
///
/// - `functions`: names, signature, and after `also` the system calls that take those arguments.
///   The handler gets `real`, which makes the call as it was made. Unless the condition after `if`
///   holds, the function jumps to the real one: each frame that outlives a system call costs a
///   mispredicted return. `syscall` skips that test, so the handler has to make it too. After `try`
///   come a descriptor, and the fast path that may spare the handler while that is on a ring. After
///   `pass` come a descriptor, a direction and flags, which do the same while it is on the kernel.
/// - `liburing`: functions of that library, which makes inline system calls.
/// - `system_calls`: those whose arguments differ from any function's.
/// - `trampolines`: functions that Rust cannot wrap, being variadic or returning twice. The
///   handler runs first, with the first argument, and then the real function takes over.
macro_rules! hooks {
    (
        functions { $(
            [$($name:ident),+] $arguments:tt -> $result:ty $(, also $number:ident)?
                $(, if $concerns_us:expr)? $(, try $fd:ident: $fast:expr)?
                $(, pass $passed:ident: $direction:ident($flags:expr))?
                => |$real:ident| $handler:expr;
        )* }
        liburing { $(
            [$($late:ident),+] $late_arguments:tt -> $late_result:ty => |$late_real:ident| $late_handler:expr;
        )* }
        system_calls { $(
            $raw_number:ident $raw_arguments:tt -> $raw_result:ty => |$raw_real:ident| $raw_handler:expr;
        )* }
        trampolines { $([$($bare:ident),+] => $before:expr;)* }
    ) => {
        #[expect(non_upper_case_globals, reason = "named after the functions")]
        mod next {
            use crate::hook::{LateNext, Next};

            $($(pub static $name: Next = Next::new(concat!(stringify!($name), "\0"));)+)*
            $($(pub static $bare: Next = Next::new(concat!(stringify!($bare), "\0"));)+)*
            $($(pub static $late: LateNext = LateNext(Next::new(concat!(stringify!($late), "\0")));)+)*
            pub static syscall: Next = Next::new("syscall\0");
        }

        pub fn look_up_all() {
            all().for_each(drop);
            crate::cancellation::SET_TYPE.look_up();
        }

        /// Each name, with the definition that it hides.
        pub fn all() -> impl Iterator<Item = (&'static std::ffi::CStr, *mut c_void)> {
            static ALL: &[&crate::hook::Next] =
                &[$($(&next::$name,)+)* $($(&next::$bare,)+)* &next::syscall];
            ALL.iter().map(|next| (next.name, next.address()))
        }

        $(hooks!(@functions [$($name),+] $arguments -> $result, (true $(&& $concerns_us)?),
            ($($fd: $fast)?) ($($passed: $direction($flags))?) => |$real| $handler);)*
        $(hooks!(@functions [$($late),+] $late_arguments -> $late_result, (true), () ()
            => |$late_real| $late_handler);)*
        $($(hooks!(@trampoline $bare => $before);)+)*

        /// On x86-64, variadic integers arrive where declared ones would.
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn syscall(
            number: c_long, a: c_long, b: c_long, c: c_long, d: c_long, e: c_long, f: c_long,
        ) -> c_long {
            type Real = unsafe extern "C-unwind" fn(c_long, ...) -> c_long;
            // SAFETY: this is the call that the program made.
            let call = move || unsafe {
                std::mem::transmute::<*mut c_void, Real>(next::syscall.address())(number, a, b, c, d, e, f)
            };
            let words = [a, b, c, d, e, f];
            match number {
                $($(libc::$number => hooks!(@route words call $arguments -> $result => |$real| $handler),)?)*
                $(libc::$raw_number => {
                    hooks!(@route words call $raw_arguments -> $raw_result => |$raw_real| $raw_handler)
                })*
                _ => call(),
            }
        }
    };

    (@functions [$($name:ident),+] $arguments:tt -> $result:ty, $concerns_us:expr, $fast:tt
        $passthrough:tt => |$real:ident| $handler:expr) => {
        $(hooks!(@function $name $arguments -> $result, $concerns_us, $fast $passthrough => |$real| $handler);)+
    };

    (@function $name:ident ($($argument:ident: $type:ty),*) -> $result:ty, $concerns_us:expr,
        $fast:tt $passthrough:tt => |$real:ident| $handler:expr) => {
        #[unsafe(no_mangle)]
        #[unsafe(link_section = ".text.hooks")]
        #[allow(clippy::unused_unit, reason = "results vary")]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            type Real = unsafe extern "C-unwind" fn($($type),*) -> $result;
            #[inline(always)]
            fn next() -> Real {
                // SAFETY: the table has libc's signature.
                unsafe { std::mem::transmute::<*mut c_void, Real>(next::$name.address()) }
            }
            #[inline(never)]
            unsafe extern "C-unwind" fn handled($($argument: $type),*) -> $result {
                // SAFETY: this is the call that the program made.
                let call = move || unsafe { next()($($argument),*) };
                hooks!(@handle call() => |$real| $handler)
            }
            // A call in the hook itself would have it save registers on every path.
            #[cold]
            #[inline(never)]
            unsafe extern "C-unwind" fn looked_up($($argument: $type),*) -> $result {
                // SAFETY: this is the call that the program made.
                unsafe { next()($($argument),*) }
            }
            hooks!(@fast $fast ($($argument: $type),*) -> $result, handled);
            let target: Real = match $concerns_us {
                true => hooks!(@passthrough $passthrough ($($argument: $type),*) -> $result, handled, next),
                false => next::$name.known().map_or(looked_up as Real, |address| {
                    // SAFETY: the table has libc's signature.
                    unsafe { std::mem::transmute::<*mut c_void, Real>(address.as_ptr()) }
                }),
            };
            // SAFETY: as above.
            unsafe { target($($argument),*) }
        }
    };

    (@fast () $arguments:tt -> $result:ty, $handled:ident) => {};

    (@fast ($fd:ident: $fast:expr) ($($argument:ident: $type:ty),*) -> $result:ty, $handled:ident) => {{
        #[inline(never)]
        unsafe extern "C-unwind" fn tried($($argument: $type),*) -> $result {
            // SAFETY: the fast path relies only on what the call asks of its caller.
            unsafe { $fast.unwrap_or_else(|| $handled($($argument),*)) }
        }
        #[inline(never)]
        unsafe extern "C-unwind" fn deferring($($argument: $type),*) -> $result {
            // SAFETY: this is the call that the program made.
            crate::cancellation::deferred(move || unsafe { tried($($argument),*) })
        }
        if crate::hook::may_take_fast_path($fd) {
            let is_exposed = sockaccel_core::sys::hook_guard::is_cancelled_asynchronously();
            let target: Real = if is_exposed { deferring } else { tried };
            // SAFETY: as above.
            return unsafe { target($($argument),*) };
        }
    }};

    (@passthrough () $arguments:tt -> $result:ty, $handled:ident, $next:ident) => { $handled };

    (@passthrough ($fd:ident: $direction:ident($flags:expr)) ($($argument:ident: $type:ty),*) -> $result:ty,
        $handled:ident, $next:ident) => {{
        use sockaccel_core::{call::passthrough, fd::Direction};
        #[inline(never)]
        unsafe extern "C-unwind" fn passed($($argument: $type),*) -> $result {
            let Some(in_kernel) = passthrough::enter($fd, Direction::$direction, $flags) else {
                // SAFETY: this is the call that the program made.
                return unsafe { $handled($($argument),*) };
            };
            // SAFETY: as above.
            let returned = unsafe { $next()($($argument),*) };
            passthrough::leave(in_kernel, returned);
            returned
        }
        if crate::hook::may_pass($fd) { passed as Real } else { $handled }
    }};

    (@route $words:ident $call:ident ($($argument:ident: $type:ty),*) -> $result:ty
        => |$real:ident| $handler:expr) => {{
        #[allow(unused_mut, unused_variables, reason = "some calls take no arguments")]
        let mut words = $words.into_iter();
        $(let $argument = <$type as Word>::from_word(words.next().unwrap_or(0));)*
        hooks!(@handle <$result as Word>::from_word(crate::cancellation::as_the_program_chose($call)) => |$real| $handler).to_word()
    }};

    (@handle $call:expr => |$real:ident| $handler:expr) => {{
        let made = &std::cell::Cell::new(None);
        let $real = move || {
            let result = $call;
            made.set(Some(result));
            result
        };
        #[allow(unused_unsafe, reason = "some handlers are safe")]
        // SAFETY: a handler relies only on what the call asks of its caller.
        let handler = move || unsafe { $handler };
        crate::hook::handle(made, $real, handler)
    }};

    (@trampoline $name:ident => $before:expr) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            extern "C" fn prepare(first: c_long) -> *mut c_void {
                let before: fn(c_long) = $before;
                crate::hook::unhooked(&|| before(first));
                next::$name.address()
            }
            // Keeps every argument register, and the count of vector arguments in rax.
            std::arch::naked_asm!(
                ".irp register, rax, rdi, rsi, rdx, rcx, r8, r9",
                "push \\register",
                ".endr",
                "sub rsp, 128",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
                "movaps [rsp + 16 * \\n], xmm\\n",
                ".endr",
                "call {prepare}",
                "mov r11, rax",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
                "movaps xmm\\n, [rsp + 16 * \\n]",
                ".endr",
                "add rsp, 128",
                ".irp register, r9, r8, rcx, rdx, rsi, rdi, rax",
                "pop \\register",
                ".endr",
                "jmp r11",
                prepare = sym prepare,
            )
        }
    };
}

pub(crate) use hooks;
