//! Threaded copies of contiguous and strided memory.

mod batch;
mod block;
mod pool;
mod stream;

pub use batch::Batch;
pub use pool::{parallel_for, set_threads, threads};

/// Copies `len` bytes, on several threads if that pays.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub unsafe fn copy(dst: *mut u8, src: *const u8, len: usize) {
    let mut batch = Batch::new();
    batch.push(dst as usize, src as usize, len);
    // SAFETY: the caller vouches for the one block in the batch.
    unsafe { batch.run() }
}
