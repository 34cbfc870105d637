//! A segment in this process's address space.

use std::io::{Error, ErrorKind, Result};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use rustix::fs::{self, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

/// Addresses that are set aside, for a segment whose name is to say where it lies.
pub struct Reservation(Mapping);

impl Reservation {
    pub fn new(len: usize) -> Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping, at an address that the kernel picks.
        let address = unsafe { mmap_anonymous(null_mut(), len, ProtFlags::empty(), flags) }?;
        Ok(Self(Mapping {
            address: address as usize,
            len,
        }))
    }

    pub fn address(&self) -> usize {
        self.0.address
    }

    /// Maps a segment here, shared and writable.
    pub fn fill(self, fd: BorrowedFd<'_>) -> Result<Mapping> {
        // SAFETY: the range is one whole mapping of ours, with no contents.
        unsafe { crate::map_over(self.0.address, self.0.len, fd, false) }?;
        Ok(self.0)
    }
}

/// A shared mapping of a whole segment. It keeps no descriptor open.
pub struct Mapping {
    address: usize,
    len: usize,
}

impl Mapping {
    /// Refuses a file that could shrink, since touching the lost part would be a SIGBUS.
    pub fn new(fd: BorrowedFd<'_>, writable: bool) -> Result<Self> {
        if !fs::fcntl_get_seals(fd)?.contains(SealFlags::SHRINK) {
            return Err(Error::new(ErrorKind::InvalidData, "its size is not sealed"));
        }
        let len = fs::fstat(fd)?.st_size as usize;
        let mut access = ProtFlags::READ;
        access.set(ProtFlags::WRITE, writable);
        // SAFETY: a new mapping, at an address that the kernel picks.
        let address = unsafe { mmap(null_mut(), len, access, MapFlags::SHARED, fd, 0) }?;
        Ok(Self {
            address: address as usize,
            len,
        })
    }

    /// Leaves the mapping out of forked children and of core dumps.
    ///
    /// # Safety
    /// A forked child must neither use nor drop this value: the range is free there.
    pub unsafe fn keep_to_this_process(&self) -> Result<()> {
        for advice in [Advice::LinuxDontFork, Advice::LinuxDontDump] {
            // SAFETY: the range is ours, and neither advice changes a byte.
            unsafe { madvise(self.address as _, self.len, advice) }?;
        }
        Ok(())
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn size(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whoever uses its addresses holds `self`.
        let _ = unsafe { munmap(self.address as _, self.len) };
    }
}
