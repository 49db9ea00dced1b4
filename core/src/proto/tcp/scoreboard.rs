//! What has become of each segment that is sent and not yet acknowledged.
//!
//! Cursors keep the work for an ACK in proportion to its news, not to the window.

use std::collections::VecDeque;

use super::Micros;
use super::rack::{Rack, Sending};
use super::ranges::Ranges;
use super::sequence::{Position, SeqRange};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    InFlight,
    Sacked,
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum History {
    SentOnce,
    /// Sent before the snapshot, at a time unknown.
    Inherited,
    Repeated,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    start: Position,
    end: Position,
    latest: Sending,
    fate: Fate,
    history: History,
}

/// The segments that one ACK is the first to report.
pub(super) struct Arrivals {
    pub count: usize,
    now: Micros,
    least_rtt: Micros,
    highest_before: Position,
    longest_wait: Micros,
    is_ambiguous: bool,
}

impl Arrivals {
    /// Karn's rule: nothing is learned where it is unclear which sending arrived.
    #[inline(always)]
    pub fn rtt(&self) -> Option<Micros> {
        (self.count > 0 && !self.is_ambiguous).then_some(self.longest_wait)
    }
}

#[derive(Debug, Default)]
pub(super) struct Scoreboard {
    pub rack: Rack,
    entries: VecDeque<Entry>,
    /// The entries of each fate.
    counts: [usize; 3],
    sendings: u64,
    /// For stepping over what SACK blocks repeat. It may lack some.
    sacked: Ranges,
    highest_arrived: Position,
    /// No entry before this is in flight for the first time.
    judged_until: Position,
    /// No entry before this is lost.
    repaired_until: Position,
    /// The last byte and the serial of each retransmission that may be in flight, oldest first.
    repeats: VecDeque<(Position, u64)>,
}

impl Scoreboard {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub fn in_flight(&self) -> usize {
        self.counts[Fate::InFlight as usize]
    }

    pub fn sacked(&self) -> usize {
        self.counts[Fate::Sacked as usize]
    }

    #[inline(always)]
    pub fn has_lost(&self) -> bool {
        self.counts[Fate::Lost as usize] > 0
    }

    /// Whether all is in flight for the first time.
    #[inline(always)]
    pub fn is_orderly(&self) -> bool {
        self.in_flight() == self.len() && self.repeats.is_empty()
    }

    #[inline(always)]
    pub fn push(&mut self, SeqRange { start, end }: SeqRange, history: History, now: Micros) {
        let (latest, fate) = (self.next_sending(now), Fate::InFlight);
        self.entries.push_back(Entry {
            start,
            end,
            latest,
            fate,
            history,
        });
        self.counts[fate as usize] += 1;
    }

    /// Takes a cumulative acknowledgement, which need not be new.
    #[inline(always)]
    pub fn acknowledge(&mut self, up_to: Position, least_rtt: Micros, now: Micros) -> Arrivals {
        let mut arrivals = Arrivals {
            count: 0,
            now,
            least_rtt,
            highest_before: self.highest_arrived,
            longest_wait: 0,
            is_ambiguous: false,
        };
        while let Some(first) = self.entries.front_mut() {
            if first.end > up_to {
                first.start = up_to;
                break;
            }
            let entry = *first;
            self.entries.pop_front();
            self.counts[entry.fate as usize] -= 1;
            self.note_arrival(&entry, &mut arrivals);
        }
        if !self.sacked.is_empty() {
            self.sacked.absorb(up_to);
        }
        arrivals
    }

    /// Takes a block that lies within the entries.
    pub fn sack(&mut self, block: SeqRange, arrivals: &mut Arrivals) {
        let mut position = block.start;
        while position < block.end {
            if let Some(known) = self.sacked.containing(position) {
                position = known.end;
                continue;
            }
            let index = self.index_of(position);
            let Some(&entry) = self.entries.get(index) else {
                return;
            };
            if block.start <= entry.start && entry.end <= block.end {
                self.note_arrival(&entry, arrivals);
                self.set_fate(index, Fate::Sacked);
                self.sacked.insert(entry.start..entry.end);
            }
            position = entry.end;
        }
    }

    #[inline(always)]
    fn note_arrival(&mut self, entry: &Entry, arrivals: &mut Arrivals) {
        if entry.fate == Fate::Sacked {
            return;
        }
        let wait = arrivals.now.saturating_sub(entry.latest.at);
        arrivals.count += 1;
        arrivals.longest_wait = arrivals.longest_wait.max(wait);
        arrivals.is_ambiguous |= entry.history != History::SentOnce;
        // An ACK that comes too soon after a retransmission is for an earlier sending.
        if entry.history != History::Repeated || wait >= arrivals.least_rtt {
            self.rack.on_arrival(entry.latest, arrivals.now);
        }
        if entry.history == History::SentOnce && entry.end < arrivals.highest_before {
            self.rack.on_reordering();
        }
        self.highest_arrived = self.highest_arrived.max(entry.end);
    }

    /// Marks what is overdue as lost, and returns how soon more may be.
    pub fn detect_losses(&mut self, allowance: Micros, now: Micros) -> Option<Micros> {
        let waits = [
            self.judge_first_sendings(allowance, now),
            self.judge_repeats(allowance, now),
        ];
        waits.into_iter().flatten().min()
    }

    fn judge_first_sendings(&mut self, allowance: Micros, now: Micros) -> Option<Micros> {
        for index in self.index_of(self.judged_until)..self.len() {
            let entry = self.entries[index];
            if entry.fate == Fate::InFlight && entry.history != History::Repeated {
                match self.rack.time_until_lost(entry.latest, allowance, now) {
                    Some(0) => self.set_fate(index, Fate::Lost),
                    wait => return wait,
                }
            }
            self.judged_until = entry.end;
        }
        None
    }

    fn judge_repeats(&mut self, allowance: Micros, now: Micros) -> Option<Micros> {
        while let Some(&(position, serial)) = self.repeats.front() {
            let index = self.index_of(position);
            if let Some(entry) = self.entries.get(index)
                && entry.fate == Fate::InFlight
                && entry.latest.serial == serial
            {
                match self.rack.time_until_lost(entry.latest, allowance, now) {
                    Some(0) => self.set_fate(index, Fate::Lost),
                    wait => return wait,
                }
            }
            self.repeats.pop_front();
        }
        None
    }

    /// The peer asks for a segment that it once reported, so it has thrown data away.
    pub fn has_peer_reneged(&self) -> bool {
        (self.entries.front()).is_some_and(|first| first.fate == Fate::Sacked)
    }

    pub fn lose_first(&mut self) {
        if !self.entries.is_empty() {
            self.set_fate(0, Fate::Lost);
        }
    }

    pub fn lose_all(&mut self, even_sacked: bool) {
        for index in 0..self.len() {
            if even_sacked || self.entries[index].fate != Fate::Sacked {
                self.set_fate(index, Fate::Lost);
            }
        }
        self.sacked.clear();
        self.forget_repeats();
    }

    pub fn forget_repeats(&mut self) {
        self.repeats.clear();
    }

    pub fn repeat_first_lost(&mut self, now: Micros) -> Option<SeqRange> {
        let mut candidates = self.index_of(self.repaired_until)..self.len();
        let index = candidates.find(|&index| self.entries[index].fate == Fate::Lost)?;
        self.repaired_until = self.entries[index].end;
        Some(self.repeat(index, now))
    }

    pub fn repeat_last(&mut self, now: Micros) -> Option<SeqRange> {
        let index = (self.entries.iter()).rposition(|entry| entry.fate != Fate::Sacked)?;
        Some(self.repeat(index, now))
    }

    fn repeat(&mut self, index: usize, now: Micros) -> SeqRange {
        self.set_fate(index, Fate::InFlight);
        let sending = self.next_sending(now);
        let entry = &mut self.entries[index];
        (entry.latest, entry.history) = (sending, History::Repeated);
        self.repeats.push_back((entry.end - 1, sending.serial));
        entry.start..entry.end
    }

    fn set_fate(&mut self, index: usize, fate: Fate) {
        let entry = &mut self.entries[index];
        self.counts[entry.fate as usize] -= 1;
        self.counts[fate as usize] += 1;
        entry.fate = fate;
        if fate == Fate::Lost {
            self.repaired_until = self.repaired_until.min(entry.start);
        }
    }

    #[inline(always)]
    fn next_sending(&mut self, at: Micros) -> Sending {
        self.sendings += 1;
        Sending {
            serial: self.sendings,
            at,
        }
    }

    /// The first entry that ends after the position.
    fn index_of(&self, position: Position) -> usize {
        self.entries.partition_point(|entry| entry.end <= position)
    }
}
