//! Copies that bypass the cache.
//!
//! libc does this only for one very large call. A batch is cut into small calls, so the choice
//! is made here, by the size of the whole batch.

/// Copies with non-temporal stores. Call [`fence`] before another thread reads `dst`.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[cfg(target_arch = "x86_64")]
pub unsafe fn copy(dst: *mut u8, src: *const u8, len: usize) {
    use std::ptr::copy_nonoverlapping;

    let head = dst.align_offset(x86::LINE).min(len);
    let lines = (len - head) / x86::LINE;
    let tail = head + lines * x86::LINE;
    // SAFETY: the three ranges make up the `len` bytes that the caller vouches for, the middle one
    // starts on a line of `dst`, and the wide loop runs only where the CPU has AVX.
    unsafe {
        copy_nonoverlapping(src, dst, head);
        if is_x86_feature_detected!("avx") {
            x86::wide(dst.add(head), src.add(head), lines);
        } else {
            x86::narrow(dst.add(head), src.add(head), lines);
        }
        copy_nonoverlapping(src.add(tail), dst.add(tail), len - tail);
    }
}

/// Both loops go straight through. Reading four pages in step, as glibc does for Intel, took
/// twice as long on an AMD EPYC.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{
        __m128i, __m256i, _mm_loadu_si128, _mm_stream_si128, _mm256_loadu_si256,
        _mm256_stream_si256,
    };

    pub const LINE: usize = 64;

    /// # Safety
    /// Both sides must have `lines` lines, with `dst` aligned to one, and the CPU must have AVX.
    #[target_feature(enable = "avx")]
    pub unsafe fn wide(dst: *mut u8, src: *const u8, lines: usize) {
        let (to, from) = (dst.cast::<__m256i>(), src.cast::<__m256i>());
        for at in (0..lines).map(|line| line * 2) {
            // SAFETY: the line is within both sides.
            unsafe {
                let low = _mm256_loadu_si256(from.add(at));
                let high = _mm256_loadu_si256(from.add(at + 1));
                _mm256_stream_si256(to.add(at), low);
                _mm256_stream_si256(to.add(at + 1), high);
            }
        }
    }

    /// # Safety
    /// Both sides must have `lines` lines, with `dst` aligned to one.
    pub unsafe fn narrow(dst: *mut u8, src: *const u8, lines: usize) {
        let (to, from) = (dst.cast::<__m128i>(), src.cast::<__m128i>());
        for at in 0..lines * 4 {
            // SAFETY: the quarter of a line is within both sides.
            unsafe { _mm_stream_si128(to.add(at), _mm_loadu_si128(from.add(at))) }
        }
    }

    #[test]
    fn the_loop_for_older_cpus_copies_its_lines_and_no_more() {
        let source: Vec<u8> = (1..=255).collect();
        let mut target = vec![0u8; 5 * LINE];
        let at = target.as_ptr().align_offset(LINE);
        // SAFETY: both vectors have three lines from where the copy starts.
        unsafe { narrow(target.as_mut_ptr().add(at), source.as_ptr().add(1), 3) };
        super::fence();
        assert_eq!(target[at..at + 3 * LINE], source[1..=3 * LINE]);
        assert_eq!(target[at + 3 * LINE], 0);
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub unsafe fn copy(dst: *mut u8, src: *const u8, len: usize) {
    // SAFETY: the contract is the same.
    unsafe { std::ptr::copy_nonoverlapping(src, dst, len) }
}

pub fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86_64 has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    }
}
