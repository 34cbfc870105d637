//! A GPU's allocations: finding the one that holds an address, and making one.

use crate::Result;
use crate::api::cuda::CU_POINTER_ATTRIBUTE_BUFFER_ID;
use crate::driver::call;
use crate::gpu::Gpu;

/// What the driver handed out in one piece. torch packs many tensors into one, and with
/// `expandable_segments` spreads a large tensor over many.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Allocation {
    pub base: usize,
    pub len: usize,
    /// Never repeated in a process, even for the same address.
    pub id: u64,
}

/// Memory that is freed when this is dropped.
pub struct Allocated {
    gpu: &'static Gpu,
    address: u64,
}

impl Allocated {
    pub fn address(&self) -> usize {
        self.address as usize
    }
}

impl Drop for Allocated {
    fn drop(&mut self) {
        // A forked child must leave the driver alone.
        if let Ok(_entered) = crate::driver().and_then(|_| self.gpu.enter()) {
            // SAFETY: the memory is live, and this is its last use.
            unsafe { (self.gpu.driver.api.cuMemFree_v2)(self.address) };
        }
    }
}

impl Gpu {
    pub fn allocate(&'static self, len: usize) -> Result<Allocated> {
        let (_entered, mut address) = (self.enter()?, 0);
        // SAFETY: the result has room. The driver refuses a length of 0.
        unsafe { call!(self.driver, cuMemAlloc_v2(&raw mut address, len.max(1))) }?;
        Ok(Allocated { gpu: self, address })
    }

    /// The allocation that holds `address`.
    pub fn allocation(&self, address: usize) -> Result<Allocation> {
        let _entered = self.enter()?;
        let (mut base, mut len, mut id) = (0, 0, 0u64);
        // SAFETY: the driver only looks the address up, and the results have room.
        unsafe {
            call!(
                self.driver,
                cuMemGetAddressRange_v2(&raw mut base, &raw mut len, address as u64)
            )?;
            call!(
                self.driver,
                cuPointerGetAttribute((&raw mut id).cast(), CU_POINTER_ATTRIBUTE_BUFFER_ID, base)
            )?;
        }
        Ok(Allocation {
            base: base as usize,
            len,
            id,
        })
    }

    /// The allocations that hold the `len` bytes at `address`, in order.
    pub fn allocations(&self, address: usize, len: usize) -> Result<Vec<Allocation>> {
        let (mut found, mut next) = (Vec::new(), address);
        while next < address + len {
            let allocation = self.allocation(next)?;
            next = allocation.base + allocation.len;
            found.push(allocation);
        }
        Ok(found)
    }
}
