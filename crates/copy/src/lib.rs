//! Threaded copies of contiguous and strided memory.

mod batch;
mod block;
mod pool;
mod stream;

pub use batch::{Batch, copy_runs};
pub use pool::{parallel_for, set_threads, threads};
