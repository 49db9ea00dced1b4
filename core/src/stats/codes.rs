//! Enumerations whose codes and names are public: never change or reuse one.

macro_rules! codes {
    ($(#[$doc:meta])* $kind:ident { $($code:literal $variant:ident $name:literal $($text:literal)?,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u16)]
        pub enum $kind {
            $($(#[doc = $text])? $variant = $code,)*
        }

        impl $kind {
            pub fn from_code(code: u16) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

pub(super) use codes;

codes! {
    /// What carries a flow.
    Path {
        1 Kernel "kernel",
        2 Local "local",
        3 Verbs "verbs",
        4 Xdp "xdp",
        5 Rdma "rdma",
    }
}
