//! The adaptive spin with which a caller's own thread waits for the reply to a small transfer.
//!
//! A round trip through libzmq wakes six threads in turn, and waking an idle core is most of the
//! cost of each. Spinning for a moment cuts a 4 KiB read over loopback from 85 µs to 55 on idle
//! cores, but doubles it on busy ones. So each connection regularly times both spinning and
//! sleeping, and uses the faster.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use crate::Result;

const SPIN: Duration = Duration::from_micros(150);
/// A cycle of waits starts with a trial of sleeping, and then one of spinning.
const CYCLE: usize = 512;
/// The first half of a trial is not timed: the kernel takes some turns to move libzmq's threads.
const TRIAL: usize = 24;
/// The caller waits, for a millisecond at most, only for an owner that answered within this time.
const NEAR: Duration = Duration::from_micros(500);

/// One connection's timings.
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
            // One long stall must not decide.
            *total += time.min(2 * SPIN);
        }
        self.turn += 1;
        if self.turn == CYCLE {
            (self.turn, self.trials) = Default::default();
        }
    }

    /// `poll` waits for that many milliseconds.
    pub fn wait<T>(&mut self, mut poll: impl FnMut(i32) -> Result<Option<T>>) -> Result<Option<T>> {
        if !self.near {
            return poll(0);
        }
        let (started, mut reply) = (Instant::now(), None);
        while reply.is_none() && self.spins() && started.elapsed() < SPIN {
            reply = poll(0)?;
        }
        if reply.is_none() {
            reply = poll(1)?;
        }
        self.note_wait(started.elapsed());
        Ok(reply)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
