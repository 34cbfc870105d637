//! How the backends that move host memory reach a GPU's.

use std::iter::once;

use ferrule_cuda_dl::Gpu;
use ferrule_transfer::{Device, Result};

use crate::convert;

pub struct Staging(pub &'static Gpu);

impl Device for Staging {
    fn ordinal(&self) -> i32 {
        self.0.ordinal().cast_signed()
    }

    unsafe fn read(&self, address: usize, into: &mut [u8]) -> Result<()> {
        // SAFETY: the caller guarantees that the range is live memory of this GPU.
        unsafe { self.0.download(once((address, into.len())), into) }.map_err(convert)
    }

    unsafe fn write(&self, address: usize, from: &[u8]) -> Result<()> {
        // SAFETY: the caller guarantees that the range is live, writable memory of this GPU.
        unsafe { self.0.upload(once((address, from.len())), from) }.map_err(convert)
    }
}
