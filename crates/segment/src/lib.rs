//! Shared memory segments.
//!
//! A segment is a memfd. It has no name to leave behind, goes away with its last descriptor and
//! mapping, and does not count against the size of `/dev/shm`.

mod mapping;

use std::io::{Error, ErrorKind, Result};
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::retry_on_intr;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};

pub use mapping::{Mapping, Reservation};

const HUGE_PAGE: usize = 2 << 20;

/// A segment of `size` bytes with no memory behind it yet.
///
/// Its size is sealed, so that no holder can shrink it and so make the others fault.
pub fn create(size: u64) -> Result<OwnedFd> {
    create_named("ferrule-store", size)
}

/// As [`create`], with the name that `/proc` is to show.
pub fn create_named(name: &str, size: u64) -> Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let fd = fs::memfd_create(name, flags)?;
    fs::ftruncate(&fd, size)?;
    fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(fd)
}

/// Puts memory behind a range now, when a lack of it is an error. Later it would be a SIGBUS.
pub fn commit(fd: BorrowedFd<'_>, offset: u64, len: u64) -> Result<()> {
    allocate(fd, FallocateFlags::empty(), offset, len)
}

/// Gives a range's memory back to the system, even if other processes still map it.
pub fn discard(fd: BorrowedFd<'_>, offset: u64, len: u64) -> Result<()> {
    let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    allocate(fd, mode, offset, len)
}

fn allocate(fd: BorrowedFd<'_>, mode: FallocateFlags, offset: u64, len: u64) -> Result<()> {
    Ok(retry_on_intr(|| fs::fallocate(fd, mode, offset, len))?)
}

/// Replaces the mapping at `address` by the first `len` bytes of a segment.
///
/// A `private` mapping is copy-on-write: it shows the segment until a page of it is written.
///
/// # Safety
/// The range must be one whole mapping that the caller owns, and whose contents it gives up.
pub unsafe fn map_over(
    address: usize,
    len: usize,
    fd: BorrowedFd<'_>,
    private: bool,
) -> Result<()> {
    if fs::fstat(fd)?.st_size.cast_unsigned() < len as u64 {
        let message = "the segment is shorter than the mapping";
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    let flags = match private {
        true => MapFlags::FIXED | MapFlags::PRIVATE | MapFlags::NORESERVE,
        false => MapFlags::FIXED | MapFlags::SHARED,
    };
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the caller owns the range that this replaces.
    unsafe { mmap(address as _, len, access, flags, fd, 0) }?;
    Ok(())
}

/// Faults in a page-aligned range for writing, in one call and not one trap for each page.
///
/// It is only a hint: before Linux 5.14 the writes fault as usual.
pub fn prefault(address: usize, len: usize) {
    // SAFETY: this advice changes no byte, and the kernel checks the range.
    let _ = unsafe { madvise(address as _, len, Advice::LinuxPopulateWrite) };
}

/// Asks for huge pages within private memory, which more than halves the cost of first touch.
pub fn prefer_huge_pages(address: usize, len: usize) {
    let start = address.next_multiple_of(HUGE_PAGE);
    let end = (address + len) / HUGE_PAGE * HUGE_PAGE;
    if start < end {
        // SAFETY: this advice changes no byte, and the kernel checks the range.
        let _ = unsafe { madvise(start as _, end - start, Advice::LinuxHugepage) };
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::AsFd;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn memory_comes_with_commit_and_goes_with_discard() {
        let file = File::from(create(4 << 20).unwrap());
        let held = || file.metadata().unwrap().blocks() * 512;
        assert_eq!(held(), 0);
        commit(file.as_fd(), 0, 4 << 20).unwrap();
        assert_eq!(held(), 4 << 20);
        discard(file.as_fd(), 0, 4 << 20).unwrap();
        assert_eq!(held(), 0);
    }

    #[test]
    fn the_size_is_sealed() {
        let file = File::from(create(8192).unwrap());
        assert!(file.set_len(4096).is_err());
        assert!(commit(file.as_fd(), 0, 16384).is_err());
    }
}
