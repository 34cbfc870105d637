//! When a reader spins on a ring before it sleeps.
//!
//! Spinning pays only while the peer has a core and answers soon. No figure from the kernel says
//! so, and each reader keeps an account instead: a spin that is answered earns what it saved, and
//! one that is not costs what it took. Without credit the reader sleeps at once, and slowly earns
//! its next try.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::lock;

/// The longest spin. It outlasts the waking of a peer on an idle core, or two sleepers would never
/// both get to spin.
const LIMIT: Duration = Duration::from_micros(100);
/// Waits that are further apart than this earn no try.
const BRISK: Duration = Duration::from_micros(500);

// Credit is in nanoseconds.
const EARNED_BY_ANSWER: i64 = 5_000;
/// About 2% of a round trip by socket, which so bounds what futile tries cost.
const EARNED_BY_SLEEP: i64 = 400;
const FIRST_CREDIT: i64 = 300_000;
const MOST_CREDIT: i64 = 2_000_000;
const MOST_DEBT: i64 = 5_000_000;

/// Whether this process's affinity and its cgroup's quota let two threads run at once.
fn has_two_cores() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    *ANSWER.get_or_init(|| std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1))
}

/// One reader's account.
pub struct Budget {
    credit: AtomicI64,
    last_refused: Mutex<Option<Instant>>,
}

/// One spin, which an event loop may spread over several of its turns.
pub struct Spin {
    began: Instant,
    /// The time that other threads took when this one gave way.
    yielded: Duration,
}

impl Budget {
    pub fn new() -> Self {
        Self {
            credit: AtomicI64::new(FIRST_CREDIT),
            last_refused: Mutex::default(),
        }
    }

    pub fn has_credit(&self) -> bool {
        self.credit.load(Relaxed) > 0 && has_two_cores()
    }

    /// Whether the next wait may spin. Ask once for each wait.
    pub fn allows_spin(&self) -> bool {
        let allowed = self.has_credit();
        if !allowed {
            self.note_sleep(Instant::now());
        }
        allowed
    }

    fn note_sleep(&self, now: Instant) {
        let last = lock(&self.last_refused).replace(now);
        if last.is_some_and(|last| now - last < BRISK) {
            self.add(EARNED_BY_SLEEP);
        }
    }

    /// Accounts for a spin that has ended, with an answer or without.
    pub fn settle(&self, spin: &Spin, answered: bool) {
        self.add(if answered && spin.yielded < LIMIT {
            EARNED_BY_ANSWER
        } else {
            -(LIMIT.max(spin.yielded).as_nanos() as i64)
        });
    }

    /// Several frames at once are from a sender that does not wait for answers. The ring saves a
    /// system call for each, and if this thread gave way, it was that sender who had the core.
    pub fn note_batch(&self, frames: usize) {
        if frames > 1 {
            self.add(frames as i64 * EARNED_BY_ANSWER);
        }
    }

    fn add(&self, amount: i64) {
        let credit = self.credit.load(Relaxed) + amount;
        self.credit
            .store(credit.clamp(-MOST_DEBT, MOST_CREDIT), Relaxed);
    }
}

impl Spin {
    pub(crate) fn begin() -> Self {
        Self {
            began: Instant::now(),
            yielded: Duration::ZERO,
        }
    }

    /// Pauses between two looks, or returns false if the time is up. A peer that is on this core
    /// can only answer if it is given the core.
    pub(crate) fn pause(&mut self, peer_is_on_this_core: bool) -> bool {
        let now = Instant::now();
        if now - self.began >= LIMIT {
            return false;
        }
        if peer_is_on_this_core {
            std::thread::yield_now();
            self.yielded += now.elapsed();
        } else {
            std::hint::spin_loop();
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn over(yielded: Duration) -> Spin {
        let began = Instant::now() - LIMIT.max(yielded);
        Spin { began, yielded }
    }

    /// The waits, `gap` apart, that pass until there is credit. `None` after 100,000.
    fn sleeps_until_credit(budget: &Budget, gap: Duration) -> Option<u32> {
        let start = Instant::now();
        (0..100_000).find(|&count| {
            budget.note_sleep(start + gap * count);
            budget.credit.load(Relaxed) > 0
        })
    }

    fn spent() -> Budget {
        let budget = Budget::new();
        (0..4).for_each(|_| budget.settle(&over(Duration::ZERO), false));
        budget
    }

    #[test]
    fn a_spin_is_bounded() {
        assert!(!over(Duration::ZERO).pause(false));
    }

    #[test]
    fn futile_spins_stop_and_only_brisk_calls_earn_another() {
        assert!(!spent().allows_spin());
        assert_eq!(sleeps_until_credit(&spent(), BRISK / 10), Some(251));
        assert_eq!(sleeps_until_credit(&spent(), BRISK * 2), None);
    }

    #[test]
    fn a_batch_makes_up_for_the_time_given_to_its_sender() {
        let budget = Budget::new();
        budget.settle(&over(Duration::from_millis(3)), true);
        budget.note_batch(1_000);
        assert_eq!(budget.credit.load(Relaxed), MOST_CREDIT);
    }

    #[test]
    fn losing_the_core_costs_all_that_time_even_with_an_answer() {
        for (lost, sleeps) in [(3, 6_751), (60_000, 12_501)] {
            let budget = Budget::new();
            budget.settle(&over(Duration::from_millis(lost)), true);
            assert_eq!(sleeps_until_credit(&budget, BRISK / 10), Some(sleeps));
        }
    }
}
