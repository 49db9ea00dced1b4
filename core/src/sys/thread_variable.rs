//! Thread-local variables for hooks. A `thread_local!` in a library is found through
//! __tls_get_addr, which is slower and may call malloc.

/// Defines `fn $name() -> *mut $type`, which gives this thread's own. It starts as zeros, and is
/// never dropped.
macro_rules! thread_variable {
    ($name:ident: $type:ty) => {
        std::arch::global_asm!(
            concat!(".pushsection .tbss.", stringify!($name), ", \"awT\", @nobits"),
            concat!(".globl ", stringify!($name)),
            concat!(".hidden ", stringify!($name)),
            ".balign {align}",
            concat!(stringify!($name), ": .zero {size}"),
            ".popsection",
            align = const align_of::<$type>(),
            size = const size_of::<$type>(),
        );

        #[inline(always)]
        fn $name() -> *mut $type {
            let address;
            // SAFETY: this is how the ABI finds an initial-exec variable.
            unsafe {
                std::arch::asm!(
                    "mov {0}, fs:0",
                    concat!("add {0}, [rip + ", stringify!($name), "@gottpoff]"),
                    out(reg) address,
                    options(pure, nomem, nostack),
                );
            }
            address
        }
    };
}

/// Defines `fn $name(&HookGuard) -> &$type`, which gives this thread's own, made by `$new`.
macro_rules! thread_state {
    ($name:ident: $type:ty = $new:expr) => {
        #[allow(unsafe_code, reason = "it belongs to the system layer")]
        mod variable {
            use super::*;

            $crate::sys::thread_variable::thread_variable!(
                $name: (bool, std::mem::MaybeUninit<$type>)
            );

            #[inline]
            pub fn get(_: &$crate::sys::hook_guard::HookGuard) -> &$type {
                let variable = $name();
                // SAFETY: no handler runs under the guard, which keeps the reference on this
                // thread. It is written only before the first reference is made.
                unsafe {
                    if !(*variable).0 {
                        variable.write((true, std::mem::MaybeUninit::new($new)));
                    }
                    (*variable).1.assume_init_ref()
                }
            }
        }
        use variable::get as $name;
    };
}

pub(crate) use {thread_state, thread_variable};
