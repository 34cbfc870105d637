//! One frame of a message.

use std::ffi::c_void;
use std::ops::Deref;

use crate::{Result, check, ffi};

pub struct Message(pub(crate) ffi::Message);

// SAFETY: libzmq itself passes frames between threads, and what a frame keeps alive is `Send`.
unsafe impl Send for Message {}

impl Message {
    pub fn empty() -> Self {
        let mut raw = ffi::Message([0; 64]);
        // SAFETY: `raw` has the size and alignment of a zmq_msg_t, which may be moved.
        unsafe { ffi::zmq_msg_init(&mut raw) };
        Self(raw)
    }

    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut raw = ffi::Message([0; 64]);
        // SAFETY: as in `empty`; on success the frame has room for `bytes`.
        unsafe {
            check(ffi::zmq_msg_init_size(&mut raw, bytes.len()))?;
            let data = ffi::zmq_msg_data(&mut raw).cast();
            std::ptr::copy_nonoverlapping(bytes.as_ptr(), data, bytes.len());
        }
        Ok(Self(raw))
    }

    /// A frame that takes over `bytes`, with no copy unless they are few.
    pub fn owning(bytes: Vec<u8>) -> Result<Self> {
        if bytes.len() <= 1024 {
            return Self::copy_of(&bytes);
        }
        // SAFETY: the vector's heap block stays where it is until the vector is dropped.
        unsafe { Self::borrowing(bytes.as_ptr(), bytes.len(), bytes) }
    }

    /// A frame that points at the caller's memory. libzmq drops `keep`, on any thread, when it
    /// has read the memory for the last time.
    ///
    /// # Safety
    /// `len` bytes at `data` must be readable for as long as `keep` lives.
    pub unsafe fn borrowing<K: Send + 'static>(
        data: *const u8,
        len: usize,
        keep: K,
    ) -> Result<Self> {
        unsafe extern "C" fn free<K>(_data: *mut c_void, hint: *mut c_void) {
            // SAFETY: `hint` is the box made below, and libzmq calls this once.
            drop(unsafe { Box::from_raw(hint.cast::<K>()) });
        }
        let mut raw = ffi::Message([0; 64]);
        let hint = Box::into_raw(Box::new(keep)).cast();
        let data = data.cast_mut().cast();
        // SAFETY: the caller vouches for the memory. After a failure the box is still ours.
        unsafe {
            check(ffi::zmq_msg_init_data(&mut raw, data, len, free::<K>, hint))
                .inspect_err(|_| free::<K>(data, hint))?;
        }
        Ok(Self(raw))
    }

    /// Whether another frame of the same message follows.
    pub fn more(&self) -> bool {
        // SAFETY: the frame is initialised.
        unsafe { ffi::zmq_msg_more(&self.0) != 0 }
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the frame is initialised and owns its bytes; zmq_msg_data changes nothing.
        unsafe {
            match ffi::zmq_msg_size(&self.0) {
                0 => &[],
                len => {
                    let data = ffi::zmq_msg_data((&raw const self.0).cast_mut());
                    std::slice::from_raw_parts(data.cast(), len)
                }
            }
        }
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        // SAFETY: the frame is initialised, and is not used again.
        unsafe { ffi::zmq_msg_close(&mut self.0) };
    }
}
