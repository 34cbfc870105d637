//! The changes of one tile.
//!
//! | Field | Code |
//! |---|---|
//! | The number of changes. If it is 0, nothing follows | Exp-Golomb, order 6 |
//! | The order for differences | Exp-Golomb, order 0 |
//! | For each change: the elements skipped | Rice, with an order from the mean gap |
//! | and the difference | Exp-Golomb |
//!
//! A difference is that of the two elements as integers. Neighbouring floats are neighbouring
//! integers, so a small step of the optimiser is a small number. Differences count as -1, 1, -2,
//! 2 and so on, from 0.

use crate::bits::{Reader, Writer};
use crate::scan;

const COUNT_ORDER: u32 = 6;
/// The differences from which a tile's order is chosen.
const SAMPLE: usize = 32;

fn value<const W: usize>(element: &[u8; W]) -> u64 {
    let mut word = [0; 8];
    word[..W].copy_from_slice(element);
    u64::from_le_bytes(word)
}

/// The elements must differ. If another process is changing them, the checksum fails later.
fn difference<const W: usize>(old: &[u8; W], new: &[u8; W]) -> u64 {
    let unused = 64 - 8 * W;
    let signed = (value(new).wrapping_sub(value(old)) << unused).cast_signed() >> unused;
    let folded = (signed << 1 ^ signed >> 63).cast_unsigned();
    folded.saturating_sub(1)
}

fn add<const W: usize>(element: &mut [u8; W], difference: u64) {
    let folded = difference.wrapping_add(1);
    let signed = folded >> 1 ^ (folded & 1).wrapping_neg();
    let sum = value(element).wrapping_add(signed).to_le_bytes();
    element.copy_from_slice(&sum[..W]);
}

/// Any order gives a valid code. With this one all unary parts together take a few bits a change.
fn gap_order(elements: usize, count: usize) -> u32 {
    (((elements - count) / count) | 1).ilog2()
}

#[derive(Default)]
pub struct Encoder {
    indices: Vec<u32>,
    count: usize,
    differences: Vec<u64>,
}

impl Encoder {
    /// Gives the number of elements that differ.
    #[inline(always)]
    pub fn compare<const W: usize>(&mut self, old: &[u8], new: &[u8]) -> usize {
        if self.indices.len() < new.len() / W + 2 {
            self.indices = vec![0; new.len() / W + 2];
        }
        self.count = scan::changed::<W>(old, new, &mut self.indices);
        self.count
    }

    /// Writes the changes that `compare` has found.
    #[inline(always)]
    pub fn write<const W: usize>(&mut self, old: &[u8], new: &[u8], writer: &mut Writer) {
        let (old, new) = (old.as_chunks::<W>().0, new.as_chunks::<W>().0);
        let indices = &self.indices[..self.count];
        // A local, whose fields the compiler keeps in registers.
        let mut out = std::mem::take(writer);
        out.reserve(16 + indices.len() * (2 * W + 5));
        out.golomb(indices.len() as u64, COUNT_ORDER);
        if !indices.is_empty() {
            let at = |&index: &u32| difference(&old[index as usize], &new[index as usize]);
            self.differences.clear();
            self.differences.extend(indices.iter().map(at));
            let order = best_order(&self.differences);
            out.golomb(order.into(), 0);
            let (gaps, mut next) = (gap_order(new.len(), indices.len()), 0);
            for (&index, &difference) in indices.iter().zip(&self.differences) {
                out.rice(index - next, gaps);
                out.golomb(difference, order);
                next = index + 1;
            }
        }
        *writer = out;
    }
}

/// The order that codes a sample of these numbers in the fewest bits, among those that fit all.
#[inline(always)]
fn best_order(numbers: &[u64]) -> u32 {
    if numbers.iter().fold(0, |all, number| all | number) >> 63 != 0 {
        return 0;
    }
    let sample = || numbers.iter().step_by(numbers.len().div_ceil(SAMPLE));
    let cost = |order: u32| -> u32 {
        let bits = |number: &u64| 2 * (number + (1 << order)).ilog2() + 1 - order;
        sample().map(bits).sum()
    };
    let (mut order, mut least) = (0, cost(0));
    while order < 62 && cost(order + 1) < least {
        order += 1;
        least = cost(order);
    }
    order
}

/// Applies one tile's changes. `None` if the input is malformed.
#[inline(always)]
pub fn apply<const W: usize>(input: &mut Reader<'_>, tile: &mut [u8]) -> Option<()> {
    let elements = tile.as_chunks_mut::<W>().0;
    let count = usize::try_from(input.golomb(COUNT_ORDER)?).ok()?;
    if count > elements.len() {
        return None;
    }
    if count > 0 {
        let order = input.golomb(0).filter(|&order| order < 64)? as u32;
        let (gaps, mut next) = (gap_order(elements.len(), count), 0);
        for _ in 0..count {
            let index = next + input.rice(gaps)? as usize;
            add(elements.get_mut(index)?, input.golomb(order)?);
            next = index + 1;
        }
    }
    Some(())
}
