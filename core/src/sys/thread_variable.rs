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

pub(crate) use thread_variable;
