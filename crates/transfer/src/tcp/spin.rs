//! The short spins of a reader that waits for the reply to a small transfer, and of an owner that
//! waits for the next request.
//!
//! Waking an idle core costs more than a round trip over loopback, and a spin saves that. But on
//! busy cores it keeps the other side from running. So each side spins only while that pays.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use crate::Result;

/// A reader spins for at most this long, and for the time that its bytes take at `BYTES_PER_MICRO`.
const SPIN: Duration = Duration::from_micros(150);
const BYTES_PER_MICRO: usize = 4096;
/// A cycle of waits starts with a trial of sleeping, and then one of spinning.
const CYCLE: usize = 512;
/// The first half of a trial is not timed: the kernel takes some turns to move threads.
const TRIAL: usize = 24;
/// The caller waits, for a millisecond at most, only for an owner that answered within this time.
const NEAR: Duration = Duration::from_micros(750);

/// A reader's spin. Each connection regularly times both spinning and sleeping, and uses the faster.
#[derive(Clone, Copy, Default)]
pub struct AdaptiveSpin {
    near: bool,
    turn: usize,
    /// The time that each of this cycle's trials took.
    trials: [Duration; 2],
}

impl AdaptiveSpin {
    pub fn note_round_trip(&mut self, time: Duration) {
        self.near = time < NEAR;
    }

    fn spins(&self) -> bool {
        match self.turn / TRIAL {
            trial @ (0 | 1) => trial == 1,
            _ => self.trials[1] < self.trials[0],
        }
    }

    fn note_wait(&mut self, time: Duration) {
        if self.turn % TRIAL >= TRIAL / 2
            && let Some(total) = self.trials.get_mut(self.turn / TRIAL)
        {
            *total += time;
        }
        self.turn += 1;
        if self.turn == CYCLE {
            (self.turn, self.trials) = Default::default();
        }
    }

    /// Waits for the reply to a transfer of `bytes`. `poll` waits for that many milliseconds.
    pub fn wait<T>(
        &mut self,
        bytes: usize,
        mut poll: impl FnMut(i32) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if !self.near {
            return poll(0);
        }
        let limit = SPIN + Duration::from_micros((bytes / BYTES_PER_MICRO) as u64);
        let (started, mut reply) = (Instant::now(), None);
        while reply.is_none() && self.spins() && started.elapsed() < limit {
            reply = poll(0)?;
        }
        if reply.is_none() {
            reply = poll(1)?;
        }
        // One long stall must not decide.
        self.note_wait(started.elapsed().min(2 * limit));
        Ok(reply)
    }
}

/// An owner's spin. One that finds no request doubles the number of waits until the next.
#[derive(Default)]
pub struct BackoffSpin {
    /// The waits that sleep at once after the next miss.
    penalty: u32,
    /// The waits that are still to sleep at once.
    sleeps: u32,
}

impl BackoffSpin {
    const SPIN: Duration = Duration::from_micros(50);
    const MAX_PENALTY: u32 = 255;

    /// `poll` is told whether to block, and says whether there is work.
    pub fn wait(&mut self, mut poll: impl FnMut(bool) -> bool) {
        if self.sleeps > 0 {
            self.sleeps -= 1;
        } else {
            let (started, mut polls) = (Instant::now(), 0);
            while started.elapsed() < Self::SPIN {
                if poll(false) {
                    // Work that was there already says nothing about spinning.
                    if polls > 0 {
                        self.penalty /= 2;
                    }
                    return;
                }
                polls += 1;
            }
            self.sleeps = self.penalty;
            self.penalty = Self::MAX_PENALTY.min(2 * self.penalty + 1);
        }
        poll(true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owner_whose_spins_find_nothing_all_but_stops_spinning() {
        let (mut spin, mut spins, mut sleeps) = (BackoffSpin::default(), 0, 0);
        for _ in 0..2000 {
            let mut spun = false;
            spin.wait(|block| {
                sleeps += usize::from(block);
                spun |= !block;
                block
            });
            spins += usize::from(spun);
        }
        assert_eq!(sleeps, 2000);
        assert!((1..=15).contains(&spins), "{spins}");
    }

    #[test]
    fn each_cycle_settles_on_the_faster_way() {
        let mut spin = AdaptiveSpin::default();
        for (spinning, spins) in [(50, CYCLE - TRIAL), (180, TRIAL), (50, CYCLE - TRIAL)] {
            let mut count = 0;
            for _ in 0..CYCLE {
                count += usize::from(spin.spins());
                let micros = if spin.spins() { spinning } else { 90 };
                spin.note_wait(Duration::from_micros(micros));
            }
            assert_eq!(count, spins);
        }
    }
}
