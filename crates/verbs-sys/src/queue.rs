//! A reliable-connection queue pair with its own completion queue.

use std::ffi::{c_char, c_int};
use std::io;
use std::ptr::null;
use std::sync::Arc;

use crate::Device;
use crate::device::owned;
use crate::ffi::{self, Handle, Path, Request, check};

/// Requests complete in the order of posting. After one fails, the pair is of no further use.
/// Dropping it stops the device's work on whatever is outstanding.
pub struct QueuePair {
    queue: Handle,
    pub number: u32,
    _device: Arc<Device>,
}

impl QueuePair {
    /// `depth` requests may be outstanding. Only a pair that `sleeps` blocks in `wait`.
    pub fn new(device: &Arc<Device>, depth: u32, sleeps: bool) -> io::Result<Self> {
        let mut number = 0;
        // SAFETY: the domain is live, and the result has room.
        let queue = Handle::new(unsafe {
            ffi::fv_queue_create(device.domain.raw(), depth, sleeps.into(), &raw mut number)
        })?;
        Ok(Self {
            queue,
            number,
            _device: Arc::clone(device),
        })
    }

    pub fn connect(&mut self, path: &Path) -> io::Result<()> {
        // SAFETY: both pointers are live.
        check(unsafe { ffi::fv_connect(self.queue.raw(), path) })
    }

    /// The device checks each request against a `Registration`, whose maker vouched for the
    /// memory.
    pub fn post(&mut self, requests: &[Request]) -> io::Result<()> {
        // SAFETY: the queue is live, and the requests are copied before this returns.
        check(unsafe { ffi::fv_post(self.queue.raw(), requests.as_ptr(), requests.len()) })
    }

    /// How many more requests have completed.
    pub fn poll(&mut self) -> io::Result<usize> {
        // SAFETY: the queue is live, and the result has room.
        completions(|failure| unsafe { ffi::fv_poll(self.queue.raw(), failure) })
    }

    /// As `poll`, but sleeps up to `milliseconds` for the first completion.
    pub fn wait(&mut self, milliseconds: u16) -> io::Result<usize> {
        // SAFETY: the queue is live, and the result has room.
        completions(|failure| unsafe {
            ffi::fv_wait(self.queue.raw(), milliseconds.into(), failure)
        })
    }
}

fn completions(poll: impl FnOnce(*mut *const c_char) -> c_int) -> io::Result<usize> {
    let mut failure = null();
    let count = poll(&raw mut failure);
    // SAFETY: with a negative count, the shim has set a static string.
    usize::try_from(count).map_err(|_| io::Error::other(unsafe { owned(failure) }))
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the queue is live, and this is its last use.
        unsafe { ffi::fv_queue_destroy(self.queue.raw()) };
    }
}
