//! Lossless changes between two versions of a block of elements, and its checksum.
//!
//! Elements are compared as integers, so every dtype works, and NaNs and signed zeros keep their
//! bits. A block is cut into tiles that fit the CPU's cache, so that comparing, coding and hashing
//! read main memory once. `tile` has the format. It passes only between processes of one release,
//! and is never stored.

#![deny(unsafe_code)]

mod bits;
mod block;
mod scan;
mod tile;

use twox_hash::XxHash3_64;

use bits::{Reader, Writer};
pub use block::Block;

/// Bytes. It is a multiple of every width, and of what `scan` compares at once.
const TILE: usize = 128 << 10;

/// What a reader needs to make the new version of a block.
#[derive(Debug, PartialEq, Eq)]
pub struct Found {
    /// Of the new version.
    pub checksum: u64,
    /// `None` if the reader should fetch the block whole.
    pub delta: Option<Vec<u8>>,
}

fn hash(so_far: u64, tile: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(so_far, tile)
}

/// The checksum that [`find`] gives for a block with these bytes.
pub fn checksum(packed: &[u8]) -> u64 {
    packed.chunks(TILE).fold(0, hash)
}

/// Calls `$function` for the widest integer that divides an element.
macro_rules! by_width {
    ($itemsize:expr, $function:ident($($argument:expr),*)) => {
        match $itemsize.trailing_zeros() {
            0 => $function::<1>($($argument),*),
            1 => $function::<2>($($argument),*),
            2 => $function::<4>($($argument),*),
            _ => $function::<8>($($argument),*),
        }
    };
}

/// Compiles `work`, and all that is inlined in it, a second time for x86-64 CPUs since 2013, which
/// count and shift bits faster.
#[allow(unsafe_code)]
#[inline(always)]
fn with_best_instructions<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt")]
        fn newer<T>(work: impl FnOnce() -> T) -> T {
            work()
        }

        use std::arch::is_x86_feature_detected as has;
        if has!("avx2") && has!("bmi1") && has!("bmi2") && has!("lzcnt") {
            // SAFETY: this CPU has every feature that `newer` is compiled for.
            return unsafe { newer(work) };
        }
    }
    work()
}

/// Compares two versions. There is no delta without an `old` of the same size, or if much differs.
pub fn find(old: Option<&Block<'_>>, new: &Block<'_>, itemsize: usize) -> Found {
    let old = old.filter(|old| old.len() == new.len() && new.len().is_multiple_of(itemsize));
    with_best_instructions(
        #[inline(always)]
        || by_width!(itemsize, find_as(old, new)),
    )
}

#[inline(always)]
fn find_as<const W: usize>(mut old: Option<&Block<'_>>, new: &Block<'_>) -> Found {
    let (mut checksum, mut changed) = (0, 0);
    let (mut old_scratch, mut new_scratch) = (Vec::new(), Vec::new());
    let (mut encoder, mut out) = (tile::Encoder::default(), Writer::default());
    for start in (0..new.len()).step_by(TILE) {
        let end = new.len().min(start + TILE);
        let now = new.read(start..end, &mut new_scratch);
        if let Some(block) = old {
            let before = block.read(start..end, &mut old_scratch);
            changed += encoder.compare::<W>(before, now);
            // Beyond a third, coding takes longer than the bytes that it saves.
            if changed * W * 3 > end {
                old = None;
            } else {
                encoder.write::<W>(before, now, &mut out);
            }
        }
        checksum = hash(checksum, now);
    }
    let delta = old.map(|_| {
        if changed == 0 {
            Vec::new()
        } else {
            out.finish()
        }
    });
    Found {
        checksum,
        delta: delta.filter(|delta| delta.len() * 2 <= new.len()),
    }
}

/// Applies a delta in place, and gives the result's checksum, or `None` if the delta is malformed.
///
/// Only a checksum that equals the one from [`find`] shows that `packed` held the old version.
pub fn apply(packed: &mut [u8], delta: &[u8], itemsize: usize) -> Option<u64> {
    if delta.is_empty() {
        return Some(checksum(packed));
    }
    with_best_instructions(
        #[inline(always)]
        || by_width!(itemsize, apply_as(packed, delta)),
    )
}

#[inline(always)]
fn apply_as<const W: usize>(packed: &mut [u8], delta: &[u8]) -> Option<u64> {
    let (mut input, mut checksum) = (Reader::new(delta), 0);
    for tile in packed.chunks_mut(TILE) {
        tile::apply::<W>(&mut input, tile)?;
        checksum = hash(checksum, tile);
    }
    input.is_at_end().then_some(checksum)
}

#[cfg(test)]
mod tests;
