//! The rings that a set's members are on.

use crate::ring::AnyRing;

/// Each with its number of members.
#[derive(Default)]
pub(super) struct MemberRings(Vec<(AnyRing, usize)>);

impl MemberRings {
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &AnyRing> {
        self.0.iter().map(|(ring, _)| ring)
    }

    /// Counts a member that is on these.
    pub fn add(&mut self, rings: impl IntoIterator<Item = AnyRing>) {
        for ring in rings {
            match self.0.iter_mut().find(|(known, _)| *known == ring) {
                Some((_, members)) => *members += 1,
                None => self.0.push((ring, 1)),
            }
        }
    }

    pub fn remove(&mut self, rings: &[AnyRing]) {
        self.0.retain_mut(|(ring, members)| {
            *members -= usize::from(rings.contains(ring));
            *members > 0
        });
    }

    #[inline(always)]
    pub fn have_announcements(&self) -> bool {
        match &self.0[..] {
            [(only, _)] => only.has_announcements(),
            _ => self.iter().any(AnyRing::has_announcements),
        }
    }
}
