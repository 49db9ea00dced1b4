//! The members of a set that every pass looks at, and the order in which they are reported.

use std::collections::VecDeque;

use slab::Slab;

use super::member::{Member, Report};
use crate::shm::WaiterSlot;
use crate::sys::clock::Cycle;
use crate::sys::poll::EpollEvent;

/// A member turns cold after this many passes in which it was not ready.
const IDLE_PASSES: u32 = 4096;
/// Among many it does sooner: once the looks have cost about as much as an announcement would.
const CROWD: usize = 64;
const IDLE_PASSES_IN_A_CROWD: u32 = 32;

/// All of the set's, and the slot for which a cold one is armed.
type Members<'a> = (&'a mut Slab<Member>, WaiterSlot);

#[derive(Default)]
pub(super) struct Hot {
    queue: VecDeque<usize>,
    /// How many of the first of those were ready, in this order, when the last array was full.
    left_over: usize,
    /// The ready members of a pass. It is kept for its memory.
    ready: Vec<(Cycle, usize, Report)>,
}

impl Hot {
    #[inline]
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.queue.iter().copied()
    }

    pub fn push(&mut self, index: usize) {
        self.queue.push_back(index);
    }

    pub fn retain(&mut self, mut stays: impl FnMut(usize) -> bool) {
        self.queue.retain(|&index| stays(index));
        self.left_over = 0;
    }

    /// The member, if there is just one.
    #[inline(always)]
    pub fn only(&self) -> Option<usize> {
        (self.queue.len() == 1).then(|| self.queue[0])
    }

    /// Follows a pass over [`Self::only`].
    #[inline(always)]
    pub fn end_turn(&mut self) {
        self.left_over = 0;
    }

    /// A pass that needs no order, and no clock. Gives `None` if another member may be ready too:
    /// one that was before this one has been announced by the time of the look.
    #[inline(always)]
    pub fn harvest_one(
        &mut self,
        (members, slot): Members<'_>,
        events: &mut [EpollEvent],
        has_announcements: impl FnOnce() -> bool,
    ) -> Option<usize> {
        let (1, Some(event)) = (self.queue.len(), events.first_mut()) else {
            return (self.queue.is_empty() && !has_announcements()).then_some(0);
        };
        let member = &mut members[self.queue[0]];
        let report = member.look();
        if has_announcements() {
            return None;
        }
        if member.idle_passes >= IDLE_PASSES && member.cool(slot) {
            self.queue.clear();
        }
        self.left_over = 0;
        Some(
            report
                .map(|report| *event = member.take_event(report))
                .is_some()
                .into(),
        )
    }

    fn idle_limit(&self) -> u32 {
        match self.queue.len() {
            ..=CROWD => IDLE_PASSES,
            _ => IDLE_PASSES_IN_A_CROWD,
        }
    }

    /// A pass that reports nothing. Gives `None` if no member is ready, and otherwise whether any
    /// is news to the set's ready flag.
    pub fn flag(&mut self, (members, slot): Members<'_>) -> Option<bool> {
        let (idle_limit, before, mut has_news) = (self.idle_limit(), self.len(), None);
        self.queue.retain(|&index| {
            let member = &mut members[index];
            has_news = has_news.max(member.flag());
            member.idle_passes < idle_limit || !member.cool(slot)
        });
        if self.len() != before {
            self.left_over = 0;
        }
        has_news
    }

    pub fn harvest_several(
        &mut self,
        (members, slot): Members<'_>,
        events: &mut [EpollEvent],
        began: Cycle,
    ) -> usize {
        let (idle_limit, mut count) = (self.idle_limit(), 0);
        self.ready.clear();
        for _ in 0..self.queue.len() {
            let has_room = count < events.len();
            let Some(index) = has_room.then(|| self.queue.pop_front()).flatten() else {
                break;
            };
            let (member, is_its_turn) = (&mut members[index], self.left_over > 0);
            self.left_over -= usize::from(is_its_turn);
            match member.look() {
                Some(report) if !is_its_turn => {
                    if let Some(since) = member.ready_since(began) {
                        self.ready.push((since, index, report));
                        continue;
                    }
                }
                Some(report) => {
                    (events[count], member.not_before) = (member.take_event(report), began);
                    count += 1;
                }
                None if member.idle_passes >= idle_limit && member.cool(slot) => continue,
                None => {}
            }
            self.queue.push_back(index);
        }
        match self.ready.is_empty() {
            true => count,
            false => count + self.report_in_order(members, &mut events[count..], began),
        }
    }

    fn report_in_order(
        &mut self,
        members: &mut Slab<Member>,
        events: &mut [EpollEvent],
        began: Cycle,
    ) -> usize {
        self.ready.sort_by_key(|&(since, ..)| since);
        let (reported, rest) = self.ready.split_at(events.len().min(self.ready.len()));
        for (event, &(_, index, report)) in events.iter_mut().zip(reported) {
            let member = &mut members[index];
            (*event, member.not_before) = (member.take_event(report), began);
            self.queue.push_back(index);
        }
        rest.iter()
            .rev()
            .for_each(|&(_, index, _)| self.queue.push_front(index));
        self.left_over = rest.len();
        reported.len()
    }
}
