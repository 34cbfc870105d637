//! Memory that a Python object owns, on the host or on a device.

use std::any::Any;
use std::sync::Arc;

use crate::{Error, Layout, Result};

/// The address and length of each piece of a block, in order.
pub type Runs<'a> = &'a mut dyn Iterator<Item = (usize, usize)>;

/// Copies between a device's memory and the host's. A call takes all the runs of a strided block,
/// since each call waits for the device.
pub trait Device: Send + Sync {
    fn ordinal(&self) -> i32;

    /// # Safety
    /// The runs must be live memory of this device, and add up to the length of `into`.
    unsafe fn read(&self, runs: Runs<'_>, into: &mut [u8]) -> Result<()>;

    /// # Safety
    /// The runs must be live, writable memory of this device, and add up to the length of `from`.
    unsafe fn write(&self, runs: Runs<'_>, from: &[u8]) -> Result<()>;
}

/// A range of addresses, and what keeps it alive. Safe code can only narrow it.
#[derive(Clone)]
pub struct Memory {
    address: usize,
    len: usize,
    writable: bool,
    device: Option<Arc<dyn Device>>,
    keep: Arc<dyn Any + Send + Sync>,
}

impl Memory {
    /// # Safety
    /// For as long as `keep` lives, the range must be readable, and writable if so marked.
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

    /// The first `len` bytes, which are writable only if they were and `writable` is true.
    pub fn narrowed(&self, len: usize, writable: bool) -> Result<Self> {
        Layout::contiguous(0, len).check_within(self.len)?;
        Ok(Self {
            len,
            writable: self.writable && writable,
            ..self.clone()
        })
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// The device that holds the memory, or `None` for the host.
    pub fn device(&self) -> Option<&dyn Device> {
        self.device.as_deref()
    }

    /// What keeps the memory alive.
    pub fn keeper(&self) -> &(dyn Any + Send + Sync) {
        &*self.keep
    }

    /// Packs the bytes of `layout` from position `start` on.
    pub fn gather(&self, layout: &Layout, start: usize, into: &mut [u8]) -> Result<()> {
        layout.check_within(self.len)?;
        let mut runs = self.addresses(layout, start, into.len());
        if let Some(device) = &self.device {
            // SAFETY: the layout lies within this memory, which is on that device.
            return unsafe { device.read(&mut runs, into) };
        }
        let mut done = 0;
        for (from, len) in runs {
            // SAFETY: the layout lies within this memory.
            unsafe { copy(from as *const u8, into[done..done + len].as_mut_ptr(), len) };
            done += len;
        }
        Ok(())
    }

    /// Unpacks `from` into `layout`, from position `start` on.
    pub fn scatter(&self, layout: &Layout, start: usize, from: &[u8]) -> Result<()> {
        layout.check_within(self.len)?;
        if !self.writable && !from.is_empty() {
            return Err(Error::read_only());
        }
        let mut runs = self.addresses(layout, start, from.len());
        if let Some(device) = &self.device {
            // SAFETY: the layout lies within this memory, which is writable and on that device.
            return unsafe { device.write(&mut runs, from) };
        }
        let mut done = 0;
        for (into, len) in runs {
            // SAFETY: the layout lies within this memory, which is writable.
            unsafe { copy(from[done..done + len].as_ptr(), into as *mut u8, len) };
            done += len;
        }
        Ok(())
    }

    fn addresses(
        &self,
        layout: &Layout,
        start: usize,
        len: usize,
    ) -> impl Iterator<Item = (usize, usize)> {
        let runs = layout.runs(start, len);
        runs.map(|(offset, len)| (self.address + offset, len))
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
