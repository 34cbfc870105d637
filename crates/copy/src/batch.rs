//! Many copies, shared evenly among the pool's threads whatever their sizes.

use crate::block::{Block, SHORTEST_STREAMED_RUN};
use crate::{parallel_for, stream};

/// The bytes in one task: about 100 µs of work, several times the cost of waking a thread.
const TASK: usize = 1 << 20;
/// A batch this large would push itself out of the cache, so it is written past the cache.
const STREAM_FROM: usize = 16 << 20;

/// Copies runs of destination, source and size on this thread, as its share of `total` bytes that
/// the caller has divided among threads itself. The two sides of a run may overlap.
///
/// # Safety
/// Every source must be readable, and every destination writable.
pub unsafe fn copy_runs(runs: impl Iterator<Item = (usize, usize, usize)>, total: usize) {
    let streaming = total >= STREAM_FROM;
    for (dst, src, len) in runs {
        let streamed = streaming && len >= SHORTEST_STREAMED_RUN && dst.abs_diff(src) >= len;
        // SAFETY: the caller vouches for both sides, and a streamed run does not overlap itself.
        unsafe {
            match streamed {
                true => stream::copy(dst as *mut u8, src as *const u8, len),
                false => std::ptr::copy(src as *const u8, dst as *mut u8, len),
            }
        }
    }
    if streaming {
        stream::fence();
    }
}

/// Copies to carry out together. Addresses are plain numbers until [`Batch::run`].
#[derive(Default)]
pub struct Batch {
    blocks: Vec<Block>,
    bytes: usize,
    cached: bool,
}

impl Batch {
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a copy of an array of `shape`. Strides are in bytes, and may be negative or, in the
    /// source, zero.
    ///
    /// # Panics
    /// If the strides and the shape differ in length.
    pub fn push_strided(
        &mut self,
        dst: usize,
        dst_strides: &[isize],
        src: usize,
        src_strides: &[isize],
        shape: &[usize],
        item_size: usize,
    ) {
        self.add(Block::strided(
            (dst, dst_strides),
            (src, src_strides),
            shape,
            item_size,
        ));
    }

    /// Writes through the cache whatever the size. That is faster for pages that the copy itself
    /// faults in, since the kernel's zeroing has just brought them into the cache.
    pub fn keep_in_cache(&mut self) {
        self.cached = true;
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn add(&mut self, block: Block) {
        if block.bytes() > 0 {
            self.bytes += block.bytes();
            block.cut(TASK, &mut self.blocks);
        }
    }

    /// # Safety
    /// Every source must be readable and every destination writable until this returns, and no
    /// destination may overlap a source.
    pub unsafe fn run(&self) {
        let streaming = self.bytes >= STREAM_FROM && !self.cached;
        let mut tasks = Vec::with_capacity(self.bytes / TASK + 1);
        let (mut start, mut bytes) = (0, 0);
        for (i, block) in self.blocks.iter().enumerate() {
            bytes += block.bytes();
            if bytes >= TASK / 2 || i + 1 == self.blocks.len() {
                tasks.push(&self.blocks[start..=i]);
                (start, bytes) = (i + 1, 0);
            }
        }
        parallel_for(tasks.len(), |task| {
            for block in tasks[task] {
                // SAFETY: the caller vouches for every block, and each is copied by one thread.
                unsafe { block.copy(streaming) }
            }
            if streaming {
                stream::fence();
            }
        });
    }
}
