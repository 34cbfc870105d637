//! Copies to, from and between GPUs. Each returns only when nothing of it is left in flight,
//! whether it worked or not.

use std::ptr::null_mut;
use std::slice;
use std::sync::PoisonError;

use crate::Result;
use crate::api::cuda::{CU_MEMHOSTALLOC_PORTABLE, CU_STREAM_NON_BLOCKING};
use crate::driver::call;
use crate::gpu::Gpu;

const LANE_BYTES: usize = 4 << 20;

/// A stream that does not wait for the user's, with pinned memory of its own. A GPU keeps as many
/// as have been in use at once, since pinning memory takes milliseconds.
pub(crate) struct Lane {
    stream: usize,
    pinned: usize,
}

impl Gpu {
    fn new_lane(&self) -> Result<Lane> {
        let (driver, mut stream, mut pinned) = (self.driver, null_mut(), null_mut());
        // SAFETY: the results have room, and the memory is freed only if it is not kept.
        unsafe {
            call!(
                driver,
                cuMemHostAlloc(&raw mut pinned, LANE_BYTES, CU_MEMHOSTALLOC_PORTABLE)
            )?;
            call!(
                driver,
                cuStreamCreate(&raw mut stream, CU_STREAM_NON_BLOCKING)
            )
            .inspect_err(|_| {
                (driver.api.cuMemFreeHost)(pinned);
            })?;
        }
        Ok(Lane {
            stream: stream as usize,
            pinned: pinned as usize,
        })
    }

    fn with_lane(&self, work: impl FnOnce(&Lane) -> Result<()>) -> Result<()> {
        let _entered = self.enter()?;
        let idle = || {
            self.idle_lanes
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        let lane = idle().pop();
        let lane = lane.map_or_else(|| self.new_lane(), Ok)?;
        let result = work(&lane);
        idle().push(lane);
        result
    }

    /// # Safety
    /// As for `copy`.
    unsafe fn copy_on(
        &self,
        lane: &Lane,
        mut spans: impl Iterator<Item = (usize, usize, usize)>,
    ) -> Result<()> {
        let (driver, stream) = (self.driver, lane.stream as _);
        // SAFETY: the caller's promise. Addresses are unified, so the driver knows which are whose.
        unsafe {
            let queued = spans.try_for_each(|(to, from, len)| {
                call!(driver, cuMemcpyAsync(to as u64, from as u64, len, stream))
            });
            queued.and(call!(driver, cuStreamSynchronize(stream)))
        }
    }

    /// Copies each `(to, from, len)`.
    ///
    /// # Safety
    /// Every range must be live GPU memory that the caller may read or write.
    pub unsafe fn copy(&self, spans: impl Iterator<Item = (usize, usize, usize)>) -> Result<()> {
        // SAFETY: the caller's promise.
        self.with_lane(|lane| unsafe { self.copy_on(lane, spans) })
    }

    /// Fills `into` from the `(address, len)` runs, whose lengths add up to its own.
    ///
    /// # Safety
    /// Every run must be live GPU memory that the caller may read.
    pub unsafe fn download(
        &self,
        runs: impl Iterator<Item = (usize, usize)>,
        into: &mut [u8],
    ) -> Result<()> {
        let mut runs = Runs::new(runs);
        self.with_lane(|lane| {
            into.chunks_mut(LANE_BYTES).try_for_each(|part| {
                let spans = runs.next_bytes(part.len());
                // SAFETY: the spans lie within the lane's memory, which is this thread's for now.
                unsafe {
                    self.copy_on(
                        lane,
                        spans.map(|(at, from, len)| (lane.pinned + at, from, len)),
                    )?;
                    part.copy_from_slice(slice::from_raw_parts(lane.pinned as _, part.len()));
                }
                Ok(())
            })
        })
    }

    /// The reverse of `download`.
    ///
    /// # Safety
    /// Every run must be live GPU memory that the caller may write.
    pub unsafe fn upload(
        &self,
        runs: impl Iterator<Item = (usize, usize)>,
        from: &[u8],
    ) -> Result<()> {
        let mut runs = Runs::new(runs);
        self.with_lane(|lane| {
            from.chunks(LANE_BYTES).try_for_each(|part| {
                let spans = runs.next_bytes(part.len());
                // SAFETY: the spans lie within the lane's memory, which is this thread's for now.
                unsafe {
                    slice::from_raw_parts_mut(lane.pinned as _, part.len()).copy_from_slice(part);
                    self.copy_on(lane, spans.map(|(at, to, len)| (to, lane.pinned + at, len)))
                }
            })
        })
    }
}

/// Splits a list of runs into portions of a given size, cutting a run where a portion ends.
struct Runs<I> {
    rest: I,
    current: (usize, usize),
}

impl<I: Iterator<Item = (usize, usize)>> Runs<I> {
    fn new(rest: I) -> Self {
        Self {
            rest,
            current: (0, 0),
        }
    }

    /// The next `count` bytes, as `(offset in the portion, address, len)`.
    fn next_bytes(&mut self, count: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        let mut dealt = 0;
        std::iter::from_fn(move || {
            if dealt == count {
                return None;
            }
            while self.current.1 == 0 {
                self.current = self.rest.next()?;
            }
            let (address, left) = self.current;
            let len = left.min(count - dealt);
            self.current = (address + len, left - len);
            dealt += len;
            Some((dealt - len, address, len))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Runs;

    #[test]
    fn a_run_is_cut_where_a_portion_ends() {
        let mut runs = Runs::new([(100, 3), (0, 0), (200, 6)].into_iter());
        let mut next = |count| runs.next_bytes(count).collect::<Vec<_>>();
        assert_eq!(next(4), [(0, 100, 3), (3, 200, 1)]);
        assert_eq!(next(4), [(0, 201, 4)]);
        assert_eq!(next(4), [(0, 205, 1)]);
    }
}
