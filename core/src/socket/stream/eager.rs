//! An eager stream: the service thread borrows it, at turns of its own.

use super::attempt::Origin;
use super::driver::{AnyPath, Stream};
use crate::handover::{Event, Release, Unread};
use crate::stats::Reason;
use crate::sys::clock::Moment;

pub fn hurry(stream: &mut Stream) {
    if stream.origin != Origin::Fresh {
        stream.run(Event::Hurry);
    }
    if let AnyPath::Nic(path) = &stream.path {
        path.follow_patience(&stream.base);
    }
}

pub fn take_turn(stream: &mut Stream) {
    let now = Moment::now();
    if stream.handover.next_turn().is_none_or(|due| now < due) {
        return;
    }
    // With no call to show that it is still ours, the number may have been closed behind our back.
    let (kernel, base) = (stream.base.kernel(), &stream.base);
    if base.local().is_some() && kernel.local_address() != base.local() && !base.is_borrowed() {
        return stream.give_back(Release::for_good(Reason::Closing, Unread::Keep));
    }
    stream.run(Event::Turn);
}
