//! Sharing memory that was made with `cuMemCreate`, as torch's `expandable_segments` is. CUDA's
//! older IPC handles cannot name it, so each allocation is exported by itself.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use crate::api::cuda::{
    AccessDesc, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, CU_MEM_HANDLE_TYPE_FABRIC,
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CU_MEM_LOCATION_TYPE_DEVICE,
};
use crate::driver::call;
use crate::gpu::Gpu;
use crate::{Allocation, Result};

/// An allocation can be exported only in the form that its maker asked for. torch asks for a
/// fabric handle where the system has them, and for a descriptor elsewhere.
pub enum Shareable {
    Descriptor(OwnedFd),
    Fabric([u8; 64]),
}

/// Another process's allocations, mapped one after another from `base` on.
pub struct Mapping {
    gpu: &'static Gpu,
    pub base: usize,
    reserved: usize,
    /// The length of each that is mapped so far.
    mapped: Vec<usize>,
}

impl Gpu {
    pub fn share(&self, allocation: &Allocation) -> Result<Shareable> {
        let (_entered, driver) = (self.enter()?, self.driver);
        let (mut handle, mut fd, mut fabric): (_, c_int, _) = (0, -1, [0u8; 64]);
        // SAFETY: the driver checks the address, each result has room for its form, and on
        // success the descriptor is a new one.
        unsafe {
            call!(
                driver,
                cuMemRetainAllocationHandle(&raw mut handle, allocation.base as _)
            )?;
            let export = |into: *mut c_void, form| {
                call!(driver, cuMemExportToShareableHandle(into, handle, form, 0))
            };
            let shared = match export(
                (&raw mut fd).cast(),
                CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            ) {
                Ok(()) => {
                    libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
                    Ok(Shareable::Descriptor(OwnedFd::from_raw_fd(fd)))
                }
                Err(_) => export(fabric.as_mut_ptr().cast(), CU_MEM_HANDLE_TYPE_FABRIC)
                    .map(|()| Shareable::Fabric(fabric)),
            };
            (driver.api.cuMemRelease)(handle);
            shared
        }
    }

    /// Addresses for allocations of `len` bytes in all.
    pub fn reserve(&'static self, len: usize) -> Result<Mapping> {
        let (_entered, mut base) = (self.enter()?, 0);
        // SAFETY: the result has room.
        unsafe {
            call!(
                self.driver,
                cuMemAddressReserve(&raw mut base, len, 0, 0, 0)
            )
        }?;
        Ok(Mapping {
            gpu: self,
            base: base as usize,
            reserved: len,
            mapped: Vec::new(),
        })
    }
}

impl Mapping {
    /// Maps the next allocation, which has `len` bytes. It fails unless the GPU is that
    /// allocation's own, or a peer of it.
    pub fn append(&mut self, shared: &Shareable, len: usize) -> Result<()> {
        let (_entered, driver) = (self.gpu.enter()?, self.gpu.driver);
        let offset: usize = self.mapped.iter().sum();
        assert!(len <= self.reserved - offset);
        let (source, form) = match shared {
            Shareable::Descriptor(fd) => (
                fd.as_raw_fd() as usize,
                CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            ),
            Shareable::Fabric(bytes) => (bytes.as_ptr() as usize, CU_MEM_HANDLE_TYPE_FABRIC),
        };
        let access = AccessDesc {
            location_type: CU_MEM_LOCATION_TYPE_DEVICE,
            location_id: self.gpu.ordinal.cast_signed(),
            flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let (at, mut handle) = ((self.base + offset) as u64, 0);
        // SAFETY: the range is reserved and unused. The mapping keeps the allocation by itself.
        unsafe {
            call!(
                driver,
                cuMemImportFromShareableHandle(&raw mut handle, source as _, form)
            )?;
            let mapped = call!(driver, cuMemMap(at, len, 0, handle, 0));
            (driver.api.cuMemRelease)(handle);
            mapped?;
            self.mapped.push(len);
            call!(driver, cuMemSetAccess(at, len, &raw const access, 1))
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (Ok(_entered), api) = (self.gpu.enter(), &self.gpu.driver.api) else {
            return;
        };
        let mut at = self.base as u64;
        // SAFETY: the ranges are those that were mapped and reserved, and this is their last use.
        unsafe {
            for &len in &self.mapped {
                (api.cuMemUnmap)(at, len);
                at += len as u64;
            }
            (api.cuMemAddressFree)(self.base as u64, self.reserved);
        }
    }
}
