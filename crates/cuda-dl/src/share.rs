//! Exporting GPU memory to another process (CUDA IPC) or to a NIC (dma-buf).

use std::ffi::c_int;
use std::os::fd::{FromRawFd, OwnedFd};

use crate::api::cuda::{
    Bytes, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS,
    CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
};
use crate::driver::{Driver, call};
use crate::gpu::Gpu;
use crate::{Allocation, Error, Result};

/// Another process's allocation, mapped at `base`.
pub struct Import {
    gpu: &'static Gpu,
    pub base: usize,
}

/// Whole pages of GPU memory. The address asked for is `offset` bytes in.
pub struct DmaBuf {
    pub fd: OwnedFd,
    pub offset: usize,
}

impl Driver {
    pub fn has_dmabuf(&self, ordinal: u32) -> Result<bool> {
        let (device, mut supported) = (self.device(ordinal)?, 0);
        let attribute = CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED;
        // SAFETY: the result has room. A driver too old to know the attribute leaves it 0.
        unsafe { (self.api.cuDeviceGetAttribute)(&raw mut supported, attribute, device) };
        Ok(supported != 0 && self.api.cuMemGetHandleForAddressRange.is_some())
    }
}

impl Gpu {
    /// A handle for a whole allocation. The driver has none for virtual memory, or a pool's.
    pub fn export(&self, allocation: &Allocation) -> Result<[u8; 64]> {
        let _entered = self.enter()?;
        let mut handle = Bytes([0; 64]);
        // SAFETY: the driver only looks the address up, and the result has room.
        unsafe {
            call!(
                self.driver,
                cuIpcGetMemHandle(&raw mut handle, allocation.base as u64)
            )
        }?;
        Ok(handle.0)
    }

    /// The driver refuses a handle that this same process exported.
    pub fn import(&'static self, handle: [u8; 64]) -> Result<Import> {
        let _entered = self.enter()?;
        let (mut base, flags) = (0, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        // SAFETY: the driver checks the handle, and the result has room.
        unsafe {
            call!(
                self.driver,
                cuIpcOpenMemHandle_v2(&raw mut base, Bytes(handle), flags)
            )
        }?;
        Ok(Import {
            gpu: self,
            base: base as usize,
        })
    }

    pub fn dmabuf(&self, address: usize, len: usize) -> Result<DmaBuf> {
        let supported = self.driver.has_dmabuf(self.ordinal)?;
        let function = self.driver.api.cuMemGetHandleForAddressRange;
        let Some(get_handle) = function.filter(|_| supported) else {
            return Err(Error::Unavailable(format!(
                "GPU {} has no dma-buf support. GPUDirect needs a data-centre GPU, and either \
                 NVIDIA's open kernel modules on Linux 5.12 or later, or `modprobe nvidia-peermem`.",
                self.ordinal
            )));
        };
        let _entered = self.enter()?;
        let (mut fd, kind): (c_int, _) = (-1, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
        // SAFETY: the driver checks the range, and on success gives a new descriptor.
        unsafe {
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let offset = address % page;
            let (start, size) = (address - offset, (offset + len).next_multiple_of(page));
            let code = get_handle((&raw mut fd).cast(), start as u64, size, kind, 0);
            self.driver.check("cuMemGetHandleForAddressRange", code)?;
            let fd = OwnedFd::from_raw_fd(fd);
            Ok(DmaBuf { fd, offset })
        }
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Ok(_entered) = self.gpu.enter() {
            // SAFETY: the mapping is live, and this is its last use.
            unsafe { (self.gpu.driver.api.cuIpcCloseMemHandle)(self.base as u64) };
        }
    }
}
