//! How the backends that move host memory reach a GPU's.

use ferrule_cuda_dl::Gpu;
use ferrule_transfer::{Device, Result, Runs};

use crate::convert;

pub struct Staging(pub &'static Gpu);

impl Device for Staging {
    fn ordinal(&self) -> i32 {
        self.0.ordinal().cast_signed()
    }

    unsafe fn read(&self, runs: Runs<'_>, into: &mut [u8]) -> Result<()> {
        // SAFETY: the caller guarantees that the runs are live memory of this GPU.
        unsafe { self.0.download(runs, into) }.map_err(convert)
    }

    unsafe fn write(&self, runs: Runs<'_>, from: &[u8]) -> Result<()> {
        // SAFETY: the caller guarantees that the runs are live, writable memory of this GPU.
        unsafe { self.0.upload(runs, from) }.map_err(convert)
    }
}
