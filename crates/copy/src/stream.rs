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
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128};
    use std::ptr::copy_nonoverlapping;

    const LINE: usize = 64;
    const PAGE: usize = 4096;
    // The hardware prefetcher follows one stream per page, so several pages are read in step.
    const PAGES: usize = 4;

    let line = |at: usize| {
        // SAFETY: each call below has `at + LINE <= len`, with `dst + at` aligned to a line.
        unsafe {
            let (to, from) = (dst.add(at).cast::<__m128i>(), src.add(at).cast::<__m128i>());
            let parts = [0, 1, 2, 3].map(|i| _mm_loadu_si128(from.add(i)));
            for (i, part) in parts.into_iter().enumerate() {
                _mm_stream_si128(to.add(i), part);
            }
        }
    };
    let head = dst.align_offset(LINE).min(len);
    let mut at = head;
    while len - at >= PAGES * PAGE {
        for within in (0..PAGE).step_by(LINE) {
            (0..PAGES).for_each(|page| line(at + page * PAGE + within));
        }
        at += PAGES * PAGE;
    }
    while len - at >= LINE {
        line(at);
        at += LINE;
    }
    // SAFETY: both ranges lie within the `len` bytes that the caller vouches for.
    unsafe {
        copy_nonoverlapping(src, dst, head);
        copy_nonoverlapping(src.add(at), dst.add(at), len - at);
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
