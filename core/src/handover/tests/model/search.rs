//! Ways through the model: one history, every history of a few moves, or a random one.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashSet};

use super::driver::Work;
use super::world::{Move, Step, World};
use crate::handover::{Action, Inflow, Outflow, RingKind};

/// Any state comes to rest within this many moves.
const LONGEST_RUN: usize = 1000;
const MOST_STATES: usize = 10_000_000;
/// These are offered in every state, and cost nothing.
const FREE_MOVES: [Move; 2] = [(0, Step::Continue), (1, Step::Continue)];

/// What the histories have reached.
#[derive(Default)]
pub struct Coverage {
    pub states: usize,
    pub actions: Vec<Action>,
    pub flows: Vec<(Inflow, Outflow)>,
}

#[derive(Clone)]
pub struct History {
    ring: RingKind,
    world: World,
    moves: Vec<Move>,
}

impl History {
    pub fn new(ring: RingKind) -> Self {
        let (world, moves) = (World::new(ring), Vec::new());
        Self { ring, world, moves }
    }

    /// Makes each move, and lets all but time run on after it.
    pub fn then(mut self, moves: &[Move]) -> Self {
        let coverage = &mut Coverage::default();
        for &next in moves {
            assert!(self.world.allows(next), "{next:?} after {:?}", self.moves);
            self.apply(next, coverage);
            self.run_while(|step| step != Step::Tick, coverage);
        }
        self
    }

    /// The same, but segments and messages stay in flight.
    pub fn then_undelivered(mut self, moves: &[Move]) -> Self {
        let coverage = &mut Coverage::default();
        for &next in moves {
            self.apply(next, coverage);
            self.run_while(|step| step == Step::Work, coverage);
        }
        self
    }

    fn apply(&mut self, next: Move, coverage: &mut Coverage) {
        self.moves.push(next);
        self.world.apply(next, &mut |work| match work {
            Work::Perform(action) if !coverage.actions.contains(&action) => {
                coverage.actions.push(action)
            }
            _ => {}
        });
        let handover = &self.world.ends[next.0].handover;
        let flows = (handover.inflow(), handover.outflow());
        if !coverage.flows.contains(&flows) {
            coverage.flows.push(flows);
        }
        self.check();
    }

    fn check(&self) {
        if let Some(rule) = self.world.ledger.violation {
            self.fail(rule);
        }
    }

    fn fail(&self, rule: &str) -> ! {
        let (mut world, mut story) = (World::new(self.ring), String::new());
        for &(side, step) in &self.moves {
            let mut done = Vec::new();
            world.apply((side, step), &mut |work| done.push(work));
            let time = world.now - Default::default();
            story += &format!("{time:>8?} {} {step:?} {done:?}\n", ["A", "B"][side]);
        }
        panic!(
            "on the {:?} ring, this breaks \"{rule}\":\n{story}",
            self.ring
        );
    }

    fn run_while(&mut self, wants: fn(Step) -> bool, coverage: &mut Coverage) {
        for _ in 0..LONGEST_RUN {
            match self.world.due_moves().into_iter().find(|due| wants(due.1)) {
                Some(next) => self.apply(next, coverage),
                None => return,
            }
        }
        self.fail("the ends come to rest");
    }

    /// Lets everything run out, has the programs read all that they can, and checks the result.
    fn finish(mut self, coverage: &mut Coverage) {
        self.run_while(|_| true, coverage);
        for _ in 0..LONGEST_RUN {
            let before = FxBuildHasher.hash_one(&self.world);
            for side in [0, 1] {
                let is_orphan = !self.world.ends[side].has_descriptor;
                for step in [Step::Join, Step::Read, Step::ChildRead] {
                    if self.world.allows((side, step)) && (step != Step::Join || is_orphan) {
                        self.apply((side, step), coverage);
                        self.run_while(|_| true, coverage);
                    }
                }
            }
            if FxBuildHasher.hash_one(&self.world) == before {
                self.world.ledger.check_rest(&self.world.ends);
                return self.check();
            }
        }
        self.fail("reading comes to an end");
    }

    /// Visits every history that makes at most one move of each of `choices`, in any order and at
    /// any point. The search is breadth-first, so a failure shows a shortest one.
    pub fn explore(&self, choices: &[&[Move]], coverage: &mut Coverage) {
        let mut visited = FxHashSet::default();
        let mut frontier = VecDeque::from([(self.clone(), 0_u32)]);
        while let Some((history, used)) = frontier.pop_front() {
            let due = history.world.due_moves();
            let mut visit = |next, used| {
                let mut history = history.clone();
                history.apply(next, coverage);
                if visited.insert(FxBuildHasher.hash_one((&history.world, used))) {
                    frontier.push_back((history, used));
                }
            };
            due.iter().for_each(|&next| visit(next, used));
            let mut offer = |moves: &[Move], used| {
                (moves.iter().filter(|&&next| history.world.allows(next)))
                    .for_each(|&next| visit(next, used));
            };
            offer(&FREE_MOVES, used);
            for (index, moves) in choices.iter().enumerate() {
                if used & 1 << index == 0 {
                    offer(moves, used | 1 << index);
                }
            }
            if visited.len() > MOST_STATES {
                history.fail("the search is small");
            }
            if due.is_empty() {
                history.finish(coverage);
            }
        }
        coverage.states += visited.len();
    }

    /// Makes `len` random moves. Those that are not due are drawn from `pick`.
    pub fn wander(mut self, seed: u64, len: usize, pick: fn(&mut fastrand::Rng) -> Step) {
        let coverage = &mut Coverage::default();
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..len {
            let chosen = (random.usize(..2), pick(&mut random));
            let next = (random.choice(self.world.due_moves())).filter(|_| random.u8(..4) > 0);
            if let Some(next) = next.or(self.world.allows(chosen).then_some(chosen)) {
                self.apply(next, coverage);
            }
        }
        self.finish(coverage);
    }
}
