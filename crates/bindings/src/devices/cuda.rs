//! The CUDA driver, and GPU memory in transfers.

use std::sync::Arc;

use ferrule_cuda_dl::{Result, driver};
use ferrule_transfer::{Layout, Memory};
use pyo3::prelude::*;

use super::nvidia;
use crate::transfer::{Block, PyDevice, PyTransport};

#[derive(IntoPyObject)]
struct Device {
    name: String,
    pci_address: String,
    dmabuf: bool,
}

#[derive(IntoPyObject)]
struct Report {
    library: String,
    version: String,
    peermem: bool,
    devices: Vec<Device>,
}

#[pyfunction]
fn cuda_report(py: Python<'_>) -> PyResult<Report> {
    nvidia(py, || {
        let driver = driver()?;
        let device = |ordinal| {
            Ok(Device {
                name: driver.name(ordinal)?,
                pci_address: driver.pci_address(ordinal)?,
                dmabuf: driver.has_dmabuf(ordinal)?,
            })
        };
        Ok(Report {
            library: driver.path(),
            version: driver.version()?,
            peermem: ferrule_rdma::has_peermem(),
            devices: (0..driver.count()).map(device).collect::<Result<_>>()?,
        })
    })
}

/// Waits for `stream`, and gives what moves that GPU's memory.
#[pyfunction]
fn cuda_after(py: Python<'_>, ordinal: u32, stream: usize) -> PyResult<PyDevice> {
    nvidia(py, || {
        let gpu = driver()?.gpu(ordinal)?;
        // SAFETY: the one caller passes torch's current stream, and torch never destroys those.
        unsafe { gpu.synchronize(stream) }?;
        Ok(PyDevice(Arc::new(ferrule_gpu::Staging(gpu))))
    })
}

#[pyfunction]
fn cuda_count(py: Python<'_>) -> PyResult<u32> {
    nvidia(py, || Ok(driver()?.count()))
}

#[pyfunction]
fn cuda_serve() {
    ferrule_gpu::serve();
}

#[pyfunction]
fn cuda_transport(keep_mappings: bool) -> PyTransport {
    PyTransport(Arc::new(ferrule_gpu::Ipc { keep_mappings }))
}

/// New memory on a GPU, which is freed with the last use of the block.
#[pyfunction]
fn cuda_allocate(py: Python<'_>, ordinal: u32, nbytes: usize) -> PyResult<Block> {
    nvidia(py, || {
        let gpu = driver()?.gpu(ordinal)?;
        let allocated = gpu.allocate(nbytes)?;
        let (address, device) = (allocated.address(), Arc::new(ferrule_gpu::Staging(gpu)));
        // SAFETY: the memory lasts as long as `allocated`.
        let memory =
            unsafe { Memory::new(address, nbytes, true, Some(device), Arc::new(allocated)) };
        Ok(Block {
            memory,
            layout: Layout::contiguous(0, nbytes),
        })
    })
}

/// The bytes that owners on this host have staged for this process, in place of CUDA IPC.
#[pyfunction]
fn cuda_bytes_staged_by_owners() -> u64 {
    ferrule_gpu::bytes_staged_by_owners()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(cuda_after, module)?)?;
    module.add_function(wrap_pyfunction!(cuda_allocate, module)?)?;
    module.add_function(wrap_pyfunction!(cuda_bytes_staged_by_owners, module)?)?;
    module.add_function(wrap_pyfunction!(cuda_count, module)?)?;
    module.add_function(wrap_pyfunction!(cuda_report, module)?)?;
    module.add_function(wrap_pyfunction!(cuda_serve, module)?)?;
    module.add_function(wrap_pyfunction!(cuda_transport, module)?)
}
