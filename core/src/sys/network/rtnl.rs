//! Questions that wait for the kernel's RTNL lock, which a driver holds for as long as it resets.
//!
//! Whoever asks one keeps our descriptors from changing meanwhile. So a call that would open one
//! waits just as long, and work that can be put off is.

use std::sync::Mutex;
use std::time::Duration;

use crate::sys::clock::Moment;
use crate::sys::lock;
use crate::sys::per_process::PerProcess;

/// A question that finds the lock free takes far less.
const LONGEST_ANSWER: Duration = Duration::from_millis(10);

/// When each question that is under way began.
static QUESTIONS: PerProcess<Mutex<Vec<Moment>>> = PerProcess::new();

/// Lasts as long as such a question.
pub struct RtnlWait(Moment);

impl RtnlWait {
    pub fn begin() -> Self {
        let began = Moment::now();
        lock(QUESTIONS.get()).push(began);
        Self(began)
    }

    pub fn is_any_stuck() -> bool {
        (lock(QUESTIONS.get()).iter()).any(|began| began.elapsed() > LONGEST_ANSWER)
    }
}

impl Drop for RtnlWait {
    fn drop(&mut self) {
        let mut questions = lock(QUESTIONS.get());
        if let Some(place) = questions.iter().position(|&began| began == self.0) {
            questions.swap_remove(place);
        }
    }
}
