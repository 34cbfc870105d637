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

    fn read(&self, address: usize, into: &mut [u8]) -> Result<()> {
        // SAFETY: the caller is a `Memory` on this GPU, which asks only for its own bytes.
        unsafe { self.0.download(once((address, into.len())), into) }.map_err(convert)
    }

    fn write(&self, address: usize, from: &[u8]) -> Result<()> {
        // SAFETY: as for `read`, and that memory is writable.
        unsafe { self.0.upload(once((address, from.len())), from) }.map_err(convert)
    }
}
