//! Finding the elements that differ, 64 bytes at a time.

type Line = [u8; 64];

/// Bit n is set if byte n differs.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
#[inline(always)]
fn differing(old: &Line, new: &Line) -> u64 {
    use std::arch::x86_64::{_mm_cmpeq_epi8, _mm_loadu_si128, _mm_movemask_epi8};

    let mut equal = 0;
    for at in [0, 16, 32, 48] {
        // SAFETY: every x86-64 CPU has SSE2, and each load reads 16 bytes within its line.
        let mask = unsafe {
            _mm_movemask_epi8(_mm_cmpeq_epi8(
                _mm_loadu_si128(old[at..].as_ptr().cast()),
                _mm_loadu_si128(new[at..].as_ptr().cast()),
            ))
        };
        equal |= u64::from(mask.cast_unsigned()) << at;
    }
    !equal
}

#[cfg(not(target_arch = "x86_64"))]
use differing_by_words as differing;

/// The same on any CPU, with eight bytes in each word.
#[cfg(any(test, not(target_arch = "x86_64")))]
#[inline(always)]
pub fn differing_by_words(old: &Line, new: &Line) -> u64 {
    const LOW: u64 = 0x7f7f_7f7f_7f7f_7f7f;
    let words = old.as_chunks().0.iter().zip(new.as_chunks().0);
    words.rfold(0, |mask, (old, new)| {
        let xor = u64::from_le_bytes(*old) ^ u64::from_le_bytes(*new);
        let top_bits = (((xor & LOW) + LOW) | xor) & !LOW;
        mask << 8 | top_bits.wrapping_mul(0x0002_0408_1020_4081) >> 56
    })
}

/// Keeps the first bit of each element, set if any of its bytes differs.
#[inline(always)]
fn by_element<const W: usize>(mut mask: u64) -> u64 {
    for shift in [1, 2, 4] {
        if shift < W {
            mask |= mask >> shift;
        }
    }
    mask & (u64::MAX / ((1 << W) - 1))
}

/// Writes the index of each element of `W` bytes that differs, and gives their number.
///
/// `found` needs room for every element, and two more.
#[inline(always)]
pub fn changed<const W: usize>(old: &[u8], new: &[u8], found: &mut [u32]) -> usize {
    let ((old_lines, old_rest), (new_lines, new_rest)) = (old.as_chunks(), new.as_chunks());
    let (mut count, mut first) = (0, 0);
    for (old, new) in old_lines.iter().zip(new_lines) {
        let mut mask = by_element::<W>(differing(old, new));
        // Most lines have two changes at most. Writing that many, wanted or not, avoids a branch
        // that the CPU cannot predict.
        loop {
            for _ in 0..2 {
                found[count] = first + mask.trailing_zeros() / W as u32;
                count += usize::from(mask != 0);
                mask &= mask.wrapping_sub(1);
            }
            if mask == 0 {
                break;
            }
        }
        first += 64 / W as u32;
    }
    for (index, (old, new)) in (first..).zip(old_rest.chunks(W).zip(new_rest.chunks(W))) {
        found[count] = index;
        count += usize::from(old != new);
    }
    count
}
