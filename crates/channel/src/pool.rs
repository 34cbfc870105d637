//! The memory of large messages, kept for a moment for the next ones.
//!
//! Reading 64 MiB into new pages takes three times as long as into pages that were used before.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::lock;

/// The allocator reuses smaller parts by itself.
const LEAST: usize = 1 << 20;
const MOST_KEPT: usize = 256 << 20;
const KEPT_FOR: Duration = Duration::from_secs(1);

/// A callback that gets the address and length of new memory, before anything touches it.
pub type Advice = fn(usize, usize);

pub(crate) struct BufferPool {
    /// Oldest first, each with the time at which it is freed.
    kept: Mutex<VecDeque<(Vec<u8>, Instant)>>,
    advise: Advice,
}

impl BufferPool {
    pub fn new(advise: Advice) -> Self {
        Self {
            kept: Mutex::default(),
            advise,
        }
    }

    /// An empty vector with room for just `len` bytes, or `None` if there is no memory.
    pub fn take(&self, len: usize) -> Option<Vec<u8>> {
        if len < LEAST {
            return allocate(len);
        }
        let mut kept = lock(&self.kept);
        let closest = (0..kept.len())
            .filter(|&index| (len..2 * len).contains(&kept[index].0.capacity()))
            .rev()
            .min_by_key(|&index| kept[index].0.capacity());
        let found = closest.and_then(|index| kept.remove(index));
        drop(kept);
        let Some((mut part, _)) = found else {
            return allocate(len).inspect(|part| (self.advise)(part.as_ptr() as usize, len));
        };
        part.shrink_to(len);
        Some(part)
    }

    pub fn would_keep(capacity: usize) -> bool {
        (LEAST..=MOST_KEPT).contains(&capacity)
    }

    /// Returns whether nothing was kept before, so that nobody is yet due to call `expire`.
    pub fn keep(&self, mut part: Vec<u8>, now: Instant) -> bool {
        part.clear();
        let mut kept = lock(&self.kept);
        let first = kept.is_empty();
        kept.push_back((part, now + KEPT_FOR));
        while kept.iter().map(|(part, _)| part.capacity()).sum::<usize>() > MOST_KEPT {
            kept.pop_front();
        }
        first
    }

    /// Frees what has not been used again in time. Returns when to look next.
    pub fn expire(&self, now: Instant) -> Option<Instant> {
        let mut kept = lock(&self.kept);
        kept.retain(|&(_, until)| until > now);
        kept.front().map(|&(_, until)| until)
    }
}

pub(crate) fn allocate(len: usize) -> Option<Vec<u8>> {
    let mut part = Vec::new();
    part.try_reserve_exact(len).ok().map(|()| part)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn capacities(pool: &BufferPool) -> Vec<usize> {
        let kept = lock(&pool.kept);
        kept.iter().map(|(part, _)| part.capacity()).collect()
    }

    fn holding(sizes: &[usize], now: Instant) -> BufferPool {
        let pool = BufferPool::new(|_, _| {});
        for (index, &size) in sizes.iter().enumerate() {
            let mut part = allocate(size).unwrap();
            part.push(7);
            assert_eq!(pool.keep(part, now), index == 0);
        }
        pool
    }

    #[test]
    fn the_closest_fit_is_reused_empty_and_at_the_size_asked() {
        let pool = holding(&[LEAST, 3 * LEAST, 2 * LEAST, 9 * LEAST], Instant::now());
        let part = pool.take(2 * LEAST - 5).unwrap();
        assert_eq!((part.len(), part.capacity()), (0, 2 * LEAST - 5));
        assert_eq!(pool.take(4 * LEAST).unwrap().capacity(), 4 * LEAST);
        assert_eq!(capacities(&pool), [LEAST, 3 * LEAST, 9 * LEAST]);
    }

    #[test]
    fn what_is_kept_is_bounded_in_size_and_in_time() {
        let now = Instant::now();
        let pool = holding(&[LEAST, MOST_KEPT / 2, MOST_KEPT / 2], now);
        assert_eq!(capacities(&pool), [MOST_KEPT / 2; 2]);
        assert_eq!(pool.expire(now), Some(now + KEPT_FOR));
        assert_eq!(pool.expire(now + KEPT_FOR), None);
        assert_eq!(capacities(&pool), []);
    }
}
