//! How a caller's own thread waits for the reply to a small transfer.
//!
//! A round trip through libzmq wakes six threads in turn, and waking an idle core is most of the
//! cost of each. A caller that keeps its core for a moment cut 4 KiB over loopback from 85 to
//! 115 µs down to 50 to 65. Where that does not pay, on busy cores or with a distant owner, it is
//! tried only now and then.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use crate::Result;

const SPIN: Duration = Duration::from_micros(150);
/// The kernel takes several turns to move libzmq's threads off a spinning core.
const MISSES_IN_A_ROW: u32 = 16;
/// The waits that then do not spin, which keeps the waste to about 2 µs for each.
const RESTS: u32 = 1024;
/// The caller sleeps, for a millisecond, only for an owner that answered within this time.
const NEAR: Duration = Duration::from_micros(500);

/// What one connection has learned.
#[derive(Clone, Copy, Default)]
pub struct Haste {
    near: bool,
    misses: u32,
    /// Waits to go until the next spin.
    rests: u32,
}

impl Haste {
    pub fn note_round_trip(&mut self, time: Duration) {
        self.near = time < NEAR;
    }

    /// `poll` waits for that many milliseconds.
    pub fn wait<T>(&mut self, mut poll: impl FnMut(i32) -> Result<Option<T>>) -> Result<Option<T>> {
        if self.near && self.rests > 0 {
            self.rests -= 1;
        } else if self.near {
            let started = Instant::now();
            while started.elapsed() < SPIN {
                if let Some(reply) = poll(0)? {
                    self.misses = 0;
                    return Ok(Some(reply));
                }
            }
            self.misses += 1;
            if self.misses == MISSES_IN_A_ROW {
                (self.misses, self.rests) = (0, RESTS);
            }
        }
        poll(self.near.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spins(haste: &mut Haste) -> bool {
        let mut polls = 0;
        let never = |_| {
            polls += 1;
            Ok(None::<()>)
        };
        haste.wait(never).unwrap();
        polls > 1
    }

    #[test]
    fn spinning_that_does_not_pay_becomes_rare() {
        let mut haste = Haste::default();
        assert!(!spins(&mut haste));
        haste.note_round_trip(Duration::ZERO);
        let count = (0..2000).filter(|_| spins(&mut haste)).count();
        assert!((1..=32).contains(&count), "{count}");
    }
}
