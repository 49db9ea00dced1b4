//! Keeping a borrowed stream in step with the options that its program sets.

use super::blueprint::KEEPALIVE;
use super::driver::{AnyPath, Stream};
use crate::handover::{Release, Unread};
use crate::proto::tcp::Engine;
use crate::socket::options::{self, Change};
use crate::socket::timestamps::Timestamps;
use crate::stats::Reason;
use crate::sys::kernel_socket::OptionName;

impl Stream {
    /// Those that a NIC ring has to give, if any.
    #[inline]
    pub(super) fn timestamps(&self) -> Option<Timestamps> {
        match &self.path {
            AnyPath::Nic(path) => Some(path.timestamps).filter(|it| it.are_wanted()),
            _ => None,
        }
    }

    /// Whether it has to leave its NIC ring before the change is made.
    pub fn leaves_nic_for(&self, change: Change) -> bool {
        let can_follow =
            |path: &AnyPath| matches!(path, AnyPath::Nic(it) if it.can_follow_buffers());
        self.is_on_nic()
            && (change == Change::Other || change == Change::Buffers && !can_follow(&self.path))
    }

    /// Makes `call`, which reads or sets `option`, so that it finds the program's own value.
    pub fn with_option<T>(&mut self, option: Option<OptionName>, call: impl FnOnce() -> T) -> T {
        match &mut self.path {
            AnyPath::Nic(path) if option == Some(KEEPALIVE) => {
                path.with_keepalive(self.base.kernel(), call)
            }
            _ => call(),
        }
    }

    /// Called after the program has set the option with this `name`.
    pub fn follow(&mut self, change: Change, name: &'static str) {
        let kernel = self.base.kernel();
        let has_followed = match (change, &mut self.path) {
            (Change::Marking, AnyPath::Nic(path)) => path.follow_tos(&self.base),
            (Change::Patience, AnyPath::Nic(path)) => {
                path.follow_patience(&self.base);
                true
            }
            (Change::Buffers, AnyPath::Nic(path)) => {
                path.follow_buffers(kernel);
                self.base.status.blame(Reason::SocketOption, name);
                true
            }
            (Change::Buffers, _) => !self.holds_too_much(),
            _ => true,
        };
        if !has_followed {
            self.base.status.blame(Reason::SocketOption, name);
            self.give_back(Release::for_now(Reason::SocketOption, Unread::Keep));
        }
        match (change, self.connection()) {
            (Change::Segmenting, Some(connection)) => {
                let options = options::segmenting(kernel);
                connection.adjust(|engine| engine.set_options(options));
            }
            (Change::Acknowledging, Some(connection)) if options::acknowledges_at_once(kernel) => {
                connection.adjust(Engine::acknowledge_now);
            }
            _ => {}
        }
    }
}
