//! Memory that a Python object owns, on the host or on a device.

use std::any::Any;
use std::sync::Arc;

use ferrule_zmq_sys::Message;

use crate::{Layout, Result};

/// Copies between a device's memory and the host's.
pub trait Device: Send + Sync {
    fn ordinal(&self) -> i32;
    fn read(&self, address: usize, into: &mut [u8]) -> Result<()>;
    fn write(&self, address: usize, from: &[u8]) -> Result<()>;
}

#[derive(Clone)]
pub struct Memory {
    pub address: usize,
    pub len: usize,
    pub writable: bool,
    pub device: Option<Arc<dyn Device>>,
    keep: Arc<dyn Any + Send + Sync>,
}

/// Below this size, copying into a frame is cheaper than lending to it.
const LEND_FROM: usize = 64 << 10;

impl Memory {
    /// # Safety
    /// For as long as `keep` lives, the range must be readable, and writable if so marked.
    /// The fields must never be changed so as to claim more.
    pub unsafe fn new(
        address: usize,
        len: usize,
        writable: bool,
        device: Option<Arc<dyn Device>>,
        keep: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self {
            address,
            len,
            writable,
            device,
            keep,
        }
    }

    /// What keeps the memory alive.
    pub fn keeper(&self) -> &(dyn Any + Send + Sync) {
        &*self.keep
    }

    /// Packs the bytes of `layout` from position `start` on.
    pub fn gather(&self, layout: &Layout, start: usize, into: &mut [u8]) -> Result<()> {
        layout.check_within(self.len)?;
        let mut done = 0;
        for (offset, len) in layout.runs(start, into.len()) {
            let (from, into) = (self.address + offset, &mut into[done..done + len]);
            match &self.device {
                Some(device) => device.read(from, into)?,
                // SAFETY: the layout lies within this memory.
                None => unsafe { copy(from as *const u8, into.as_mut_ptr(), len) },
            }
            done += len;
        }
        Ok(())
    }

    /// Unpacks `from` into `layout`, from position `start` on.
    pub fn scatter(&self, layout: &Layout, start: usize, from: &[u8]) -> Result<()> {
        layout.check_within(self.len)?;
        assert!(self.writable || from.is_empty());
        let mut done = 0;
        for (offset, len) in layout.runs(start, from.len()) {
            let (from, into) = (&from[done..done + len], self.address + offset);
            match &self.device {
                Some(device) => device.write(into, from)?,
                // SAFETY: the layout lies within this memory, which is writable.
                None => unsafe { copy(from.as_ptr(), into as *mut u8, len) },
            }
            done += len;
        }
        Ok(())
    }

    /// A frame that points into this memory, if that is possible and pays. `loan` is dropped
    /// once libzmq has let go of both the bytes and its share in this memory.
    pub(crate) fn lend(
        &self,
        layout: &Layout,
        start: usize,
        len: usize,
        loan: impl Send + 'static,
    ) -> Result<Option<Message>> {
        layout.check_within(self.len)?;
        if len < LEND_FROM || self.device.is_some() {
            return Ok(None);
        }
        let Some((offset, _)) = layout.runs(start, len).next().filter(|run| run.1 == len) else {
            return Ok(None);
        };
        let data = (self.address + offset) as *const u8;
        // SAFETY: the run lies within this memory, which the clone keeps alive.
        Ok(Some(unsafe {
            Message::borrowing(data, len, (self.clone(), loan))
        }?))
    }
}

/// `ptr::copy`, with the sizes of single elements inlined: a transposed tensor is all such runs.
#[inline(always)]
unsafe fn copy(from: *const u8, into: *mut u8, len: usize) {
    // SAFETY: each arm copies `len` bytes, for which the caller vouches.
    unsafe {
        match len {
            1 => std::ptr::copy(from, into, 1),
            2 => std::ptr::copy(from, into, 2),
            4 => std::ptr::copy(from, into, 4),
            8 => std::ptr::copy(from, into, 8),
            _ => std::ptr::copy(from, into, len),
        }
    }
}

/// Whether the page at `address` can be written. torch calls every tensor writable, even one
/// over a read-only mapping, where a store would end the process. The kernel's atomic
/// "add 0" on a futex word finds out, and changes nothing even while others write.
pub fn is_writable(address: usize) -> bool {
    const ADD_ZERO: usize = (libc::FUTEX_OP_ADD as usize) << 28;
    let unused = 0u32;
    let operation = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel checks the address, and adding 0 leaves the word as it is.
    let status = unsafe {
        libc::syscall(
            libc::SYS_futex,
            &raw const unused,
            operation,
            0usize,
            0usize,
            address & !3,
            ADD_ZERO,
        )
    };
    status >= 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}
