//! `ferrule._native.devices`: verbs, the CUDA driver and NCCL.

mod cuda;
mod nccl;
mod verbs;

use ferrule_torch_bridge::errors::raise;
use pyo3::prelude::*;

/// The versions of the statically linked libraries.
#[pyfunction]
fn linked() -> [(&'static str, String); 4] {
    [
        ("rdma-core", ferrule_verbs_sys::VERSION.into()),
        ("libzmq", ferrule_zmq_sys::zmq_version()),
        ("libsodium", ferrule_zmq_sys::sodium_version()),
        ("libc++", ferrule_zmq_sys::libcxx_version()),
    ]
}

/// Runs a call into NVIDIA's libraries, any of which may block, without the GIL.
fn nvidia<T: Send>(
    py: Python<'_>,
    call: impl Send + FnOnce() -> ferrule_cuda_dl::Result<T>,
) -> PyResult<T> {
    use ferrule_cuda_dl::Error;
    py.detach(call).map_err(|error| match error {
        Error::Unavailable(why) => raise(py, "ferrule._errors", "UnavailableError", &why),
        Error::Failed(why) => raise(py, "ferrule._nvidia", "CudaError", &why),
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    cuda::register(module)?;
    nccl::register(module)?;
    verbs::register(module)?;
    module.add_function(wrap_pyfunction!(linked, module)?)
}
