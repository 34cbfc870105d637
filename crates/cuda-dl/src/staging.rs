//! Copies to, from and between GPUs. Each returns only when nothing of it is left in flight,
//! whether it worked or not.

use std::iter::Peekable;
use std::ptr::null_mut;
use std::slice;
use std::sync::PoisonError;

use crate::Result;
use crate::api::cuda::{
    CU_MEMHOSTALLOC_PORTABLE, CU_MEMORYTYPE_UNIFIED, CU_STREAM_NON_BLOCKING,
    CUDA_ERROR_INVALID_VALUE, Copy2d, Side,
};
use crate::driver::call;
use crate::gpu::{Event, Gpu};

/// A lane has two buffers of this size: the CPU copies one while the GPU copies the other.
const BUFFER_BYTES: usize = 2 << 20;
/// A smaller portion takes less time to copy than to queue and wait for.
const SMALLEST_PORTION: usize = 256 << 10;
/// The widest pitch that any GPU takes.
const MAX_PITCH: usize = i32::MAX as usize;

/// A stream that does not wait for the user's, with pinned memory of its own. A GPU keeps as many
/// as have been in use at once, since pinning memory takes milliseconds.
pub(crate) struct Lane {
    stream: usize,
    pinned: usize,
    /// For each buffer, the end of the last copy that uses it.
    copied: [Event; 2],
}

impl Lane {
    /// The address of the buffer for portion `turn`, and its event.
    fn buffer(&self, turn: usize) -> (usize, &Event) {
        (
            self.pinned + turn % 2 * BUFFER_BYTES,
            &self.copied[turn % 2],
        )
    }
}

fn portion_for(len: usize) -> usize {
    (len / 4).clamp(SMALLEST_PORTION, BUFFER_BYTES)
}

impl Gpu {
    fn new_lane(&'static self) -> Result<Lane> {
        let (driver, mut stream, mut pinned) = (self.driver, null_mut(), null_mut());
        let copied = [self.new_event()?, self.new_event()?];
        // SAFETY: the results have room, and the memory is freed only if it is not kept.
        unsafe {
            call!(
                driver,
                cuMemHostAlloc(&raw mut pinned, 2 * BUFFER_BYTES, CU_MEMHOSTALLOC_PORTABLE)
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
            copied,
        })
    }

    /// Runs `work`, and then waits for all that it has queued.
    fn with_lane(&'static self, work: impl FnOnce(&Lane) -> Result<()>) -> Result<()> {
        let _entered = self.enter()?;
        let idle = || {
            self.idle_lanes
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        let lane = idle().pop();
        let lane = lane.map_or_else(|| self.new_lane(), Ok)?;
        let result = work(&lane);
        // SAFETY: a lane's stream is never destroyed.
        let waited = unsafe { call!(self.driver, cuStreamSynchronize(lane.stream as _)) };
        idle().push(lane);
        result.and(waited)
    }

    /// Queues each `(to, from, len)`, and rows that are evenly spaced as one copy.
    ///
    /// # Safety
    /// As for `copy`. Addresses are unified, so the driver knows which are whose.
    unsafe fn queue(&self, lane: &Lane, spans: impl Iterator<Item = Span>) -> Result<()> {
        let (driver, stream, mut spans) = (self.driver, lane.stream as _, spans.peekable());
        while let Some(block) = next_block(&mut spans) {
            if block.Height > 1 {
                // SAFETY: the caller's promise, for the same bytes.
                match unsafe { (driver.api.cuMemcpy2DAsync_v2)(&raw const block, stream) } {
                    // The driver may refuse a pitch that it did not choose itself.
                    CUDA_ERROR_INVALID_VALUE => {}
                    code => {
                        driver.check("cuMemcpy2DAsync_v2", code)?;
                        continue;
                    }
                }
            }
            for row in 0..block.Height {
                let [to, from] =
                    [&block.dst, &block.src].map(|side| side.Device + (row * side.Pitch) as u64);
                // SAFETY: the caller's promise.
                unsafe { call!(driver, cuMemcpyAsync(to, from, block.WidthInBytes, stream)) }?;
            }
        }
        Ok(())
    }

    /// Copies each `(to, from, len)`.
    ///
    /// # Safety
    /// Every range must be live GPU memory that the caller may read or write.
    pub unsafe fn copy(&'static self, spans: impl Iterator<Item = Span>) -> Result<()> {
        // SAFETY: the caller's promise.
        self.with_lane(|lane| unsafe { self.queue(lane, spans) })
    }

    /// Fills `into` from the `(address, len)` runs, whose lengths add up to its own.
    ///
    /// # Safety
    /// Every run must be live GPU memory that the caller may read.
    pub unsafe fn download(
        &'static self,
        runs: impl Iterator<Item = (usize, usize)>,
        into: &mut [u8],
    ) -> Result<()> {
        let mut runs = Runs::new(runs);
        self.with_lane(|lane| {
            let collect = |(turn, part): (usize, &mut [u8])| {
                let (buffer, copied) = lane.buffer(turn);
                copied.wait()?;
                // SAFETY: the buffer is this thread's for now, and the GPU has filled it.
                part.copy_from_slice(unsafe { slice::from_raw_parts(buffer as _, part.len()) });
                Ok(())
            };
            let mut previous = None;
            for (turn, part) in into.chunks_mut(portion_for(into.len())).enumerate() {
                let (buffer, copied) = lane.buffer(turn);
                let spans = runs.next_bytes(part.len());
                // SAFETY: the spans lie within the buffer, whose last portion has been collected.
                unsafe {
                    self.queue(lane, spans.map(|(at, from, len)| (buffer + at, from, len)))?;
                    copied.record(lane.stream)?;
                }
                previous.replace((turn, part)).map_or(Ok(()), collect)?;
            }
            previous.map_or(Ok(()), collect)
        })
    }

    /// The reverse of `download`.
    ///
    /// # Safety
    /// Every run must be live GPU memory that the caller may write.
    pub unsafe fn upload(
        &'static self,
        runs: impl Iterator<Item = (usize, usize)>,
        from: &[u8],
    ) -> Result<()> {
        let mut runs = Runs::new(runs);
        self.with_lane(|lane| {
            for (turn, part) in from.chunks(portion_for(from.len())).enumerate() {
                let (buffer, copied) = lane.buffer(turn);
                if turn >= 2 {
                    copied.wait()?;
                }
                let spans = runs.next_bytes(part.len());
                // SAFETY: the spans lie within the buffer, whose last portion has left it.
                unsafe {
                    slice::from_raw_parts_mut(buffer as _, part.len()).copy_from_slice(part);
                    self.queue(lane, spans.map(|(at, to, len)| (to, buffer + at, len)))?;
                    copied.record(lane.stream)?;
                }
            }
            Ok(())
        })
    }
}

/// A copy's destination, source and length.
type Span = (usize, usize, usize);

/// Takes the next span, and those after it that are further rows of the same block.
fn next_block(spans: &mut Peekable<impl Iterator<Item = Span>>) -> Option<Copy2d> {
    let (to, from, width) = spans.next()?;
    let pitch = |first: usize, second: usize| {
        second
            .checked_sub(first)
            .filter(|pitch| (width..=MAX_PITCH).contains(pitch))
    };
    let pitches = spans
        .peek()
        .and_then(|next| pitch(to, next.0).zip(pitch(from, next.1)));
    let (to_pitch, from_pitch) = pitches.unwrap_or_default();
    let mut rows = 1;
    while pitches.is_some()
        && spans
            .next_if_eq(&(to + rows * to_pitch, from + rows * from_pitch, width))
            .is_some()
    {
        rows += 1;
    }
    let side = |address: usize, pitch| Side {
        MemoryType: CU_MEMORYTYPE_UNIFIED,
        Device: address as u64,
        Pitch: pitch,
        ..Side::default()
    };
    Some(Copy2d {
        src: side(from, from_pitch),
        dst: side(to, to_pitch),
        WidthInBytes: width,
        Height: rows,
    })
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
    use super::{Runs, next_block};

    #[test]
    fn evenly_spaced_rows_are_one_block_and_overlapping_or_reversed_ones_are_not() {
        let heights = |spans: &[(usize, usize, usize)]| {
            let mut spans = spans.iter().copied().peekable();
            std::iter::from_fn(|| next_block(&mut spans))
                .map(|block| block.Height)
                .collect::<Vec<_>>()
        };
        assert_eq!(
            heights(&[
                (0, 98, 2),
                (2, 200, 4),
                (6, 300, 4),
                (10, 400, 4),
                (14, 500, 1)
            ]),
            [1, 3, 1]
        );
        assert_eq!(
            heights(&[(0, 100, 4), (4, 100, 4), (8, 50, 4), (12, 1 << 40, 4)]),
            [1; 4]
        );
    }

    #[test]
    fn a_run_is_cut_where_a_portion_ends() {
        let mut runs = Runs::new([(100, 3), (0, 0), (200, 6)].into_iter());
        let mut next = |count| runs.next_bytes(count).collect::<Vec<_>>();
        assert_eq!(next(4), [(0, 100, 3), (3, 200, 1)]);
        assert_eq!(next(4), [(0, 201, 4)]);
        assert_eq!(next(4), [(0, 205, 1)]);
    }
}
