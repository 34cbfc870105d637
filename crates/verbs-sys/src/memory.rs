//! Memory that a device may reach.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use crate::Device;
use crate::ffi::{self, Handle, check};

#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// The host's memory, or a GPU's that nvidia-peermem lends to the kernel.
    Address(usize),
    DmaBuf {
        fd: BorrowedFd<'a>,
        offset: usize,
    },
}

#[derive(Clone, Copy)]
pub struct Access {
    pub writable: bool,
    /// Whether peers may use it too.
    pub remote: bool,
    /// Whether the device's writes may reach memory in any order. A completion, and the answer to
    /// a read, still follow all earlier writes.
    pub relaxed: bool,
}

/// A memory region. The device can reach its pages until it is released or dropped.
pub struct Registration {
    region: Option<Handle>,
    /// The address by which requests name the first byte.
    pub base: u64,
    pub lkey: u32,
    pub rkey: u32,
    _device: Arc<Device>,
}

impl Registration {
    /// `base` must have the same offset in its page as the memory.
    ///
    /// # Safety
    /// While the registration lasts, the device may read the `len` bytes at any time, and write
    /// them if `access.writable`.
    pub unsafe fn new(
        device: &Arc<Device>,
        source: Source<'_>,
        len: usize,
        base: u64,
        access: Access,
    ) -> io::Result<Self> {
        let (fd, start) = match source {
            Source::Address(address) => (-1, address),
            Source::DmaBuf { fd, offset } => (fd.as_raw_fd(), offset),
        };
        let (mut lkey, mut rkey) = (0, 0);
        // SAFETY: the domain is live, the kernel checks the range, and the keys have room.
        let region = Handle::new(unsafe {
            ffi::fv_register(
                device.domain.raw(),
                fd,
                start as u64,
                len,
                base,
                access.writable.into(),
                access.remote.into(),
                access.relaxed.into(),
                &raw mut lkey,
                &raw mut rkey,
            )
        })?;
        Ok(Self {
            region: Some(region),
            base,
            lkey,
            rkey,
            _device: Arc::clone(device),
        })
    }

    /// Once this succeeds, the device no longer touches the memory. It may be tried again.
    pub fn release(&mut self) -> io::Result<()> {
        if let Some(region) = &self.region {
            // SAFETY: the region is live, and is forgotten as soon as it is not.
            check(unsafe { ffi::ibv_dereg_mr(region.raw()) })?;
            self.region = None;
        }
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // Whoever must know that it worked calls `release` first.
        let _ = self.release();
    }
}

fn memlock_limits() -> libc::rlimit {
    let mut limits = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: libc::RLIM_INFINITY,
    };
    // SAFETY: the result has room.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &raw mut limits) };
    limits
}

/// How many bytes this process may register, unless there is no limit.
pub fn memlock_limit() -> Option<u64> {
    Some(memlock_limits().rlim_cur).filter(|limit| *limit != libc::RLIM_INFINITY)
}

/// Raises the soft limit to the hard one. srun gives a step the login node's soft limit.
pub fn raise_memlock_limit() {
    let mut limits = memlock_limits();
    limits.rlim_cur = limits.rlim_max;
    // SAFETY: it only reads the limits. If it fails, a refused registration names the limit.
    unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &raw const limits) };
}

/// The NUMA node that holds the page at `address`, where the kernel will say.
pub fn numa_node(address: usize) -> Option<u32> {
    const NODE_OF_ADDRESS: libc::c_ulong = 3; // MPOL_F_NODE | MPOL_F_ADDR
    let mut node: libc::c_int = -1;
    // SAFETY: the kernel only looks the address up, and writes one int.
    unsafe {
        let (mask, mask_len) = (0usize, 0usize);
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut node,
            mask,
            mask_len,
            address,
            NODE_OF_ADDRESS,
        )
    };
    node.try_into().ok()
}
