//! Who else can see a set's events.

/// Whether a set's events reach the program only through our epoll_wait in this process.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Privacy {
    #[default]
    Private,
    /// It came through a fork with the parent's members, and this process has not used it.
    Inherited,
    /// Another process may use it, until that one closes it or ends.
    Shared,
    /// For good, and by what.
    Exposed(&'static str),
}

impl Privacy {
    pub fn is_exposed(self) -> bool {
        matches!(self, Self::Exposed(_))
    }

    /// What `accel stats` blames for a socket that such a set keeps on the kernel.
    pub fn cause(self) -> &'static str {
        match self {
            Self::Private => "no descriptor for a nested set",
            Self::Inherited | Self::Shared => "a set shared by fork",
            Self::Exposed(cause) => cause,
        }
    }
}
