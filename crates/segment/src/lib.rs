//! Shared memory segments.
//!
//! A segment is a memfd. It has no name to leave behind, goes away with its last descriptor and
//! mapping, and does not count against the size of `/dev/shm`.

use std::fs::File;
use std::io::{Error, ErrorKind, Result};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use libc::{c_int, c_void};

/// Linux 5.14 and later.
const MADV_POPULATE_WRITE: c_int = 23;
const HUGE_PAGE: usize = 2 << 20;

fn check(status: c_int) -> Result<c_int> {
    match status {
        -1 => Err(Error::last_os_error()),
        status => Ok(status),
    }
}

/// A segment of `size` bytes with no memory behind it yet.
///
/// Its size is sealed, so that no holder can shrink it and so make the others fault.
pub fn create(size: u64) -> Result<OwnedFd> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string. glibc 2.17 has no wrapper for this call.
    let fd = unsafe { libc::syscall(libc::SYS_memfd_create, c"ferrule-store".as_ptr(), flags) };
    let fd = check(fd as RawFd)?;
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    let file = unsafe { File::from_raw_fd(fd) };
    file.set_len(size)?;
    let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
    // SAFETY: this command takes an integer.
    check(unsafe { libc::fcntl(fd, libc::F_ADD_SEALS, seals) })?;
    Ok(file.into())
}

/// Puts memory behind a range now, when a lack of it is an error. Later it would be a SIGBUS.
pub fn commit(fd: BorrowedFd<'_>, offset: u64, len: u64) -> Result<()> {
    allocate(fd, 0, offset, len)
}

/// Gives a range's memory back to the system, even if other processes still map it.
pub fn discard(fd: BorrowedFd<'_>, offset: u64, len: u64) -> Result<()> {
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    allocate(fd, mode, offset, len)
}

fn allocate(fd: BorrowedFd<'_>, mode: c_int, offset: u64, len: u64) -> Result<()> {
    let (offset, len) = (offset.cast_signed(), len.cast_signed());
    loop {
        // SAFETY: the call takes no pointer.
        match check(unsafe { libc::fallocate(fd.as_raw_fd(), mode, offset, len) }) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result.map(drop),
        }
    }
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
    if File::from(fd.try_clone_to_owned()?).metadata()?.len() < len as u64 {
        let message = "the segment is shorter than the mapping";
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    let flags = match private {
        true => libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_NORESERVE,
        false => libc::MAP_FIXED | libc::MAP_SHARED,
    };
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the caller owns the range that this replaces.
    match unsafe {
        libc::mmap(
            address as *mut c_void,
            len,
            access,
            flags,
            fd.as_raw_fd(),
            0,
        )
    } {
        libc::MAP_FAILED => Err(Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Faults in a page-aligned range for writing, in one call and not one trap for each page.
///
/// It is only a hint: where the kernel is too old for it, the writes fault as usual.
pub fn prefault(address: usize, len: usize) {
    // SAFETY: this advice changes no byte, and the kernel checks the range.
    unsafe { libc::madvise(address as *mut c_void, len, MADV_POPULATE_WRITE) };
}

/// Asks for huge pages within private memory, which more than halves the cost of first touch.
pub fn prefer_huge_pages(address: usize, len: usize) {
    let start = address.next_multiple_of(HUGE_PAGE);
    let end = (address + len) / HUGE_PAGE * HUGE_PAGE;
    if start < end {
        // SAFETY: this advice changes no byte, and the kernel checks the range.
        unsafe { libc::madvise(start as *mut c_void, end - start, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(test)]
mod tests {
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
