//! What a ring knows of the socket at our end of a flow.

pub trait FlowOwner: Send + Sync {
    /// There may be something new to read, or new room. Called with the ring locked.
    fn on_activity(&self);
    /// Bytes have come since the watchdog armed the flow. Called with the ring locked.
    fn on_stir(&self) {}
    /// The flow may have to be given back. Called with no lock held.
    fn on_event(&self);
    /// Names the socket in the stats.
    fn number(&self) -> Option<usize> {
        None
    }
}
