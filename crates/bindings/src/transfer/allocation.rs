//! Lends an allocation to Python.

use std::io;
use std::sync::Arc;

use ferrule_torch_bridge::memoryview;
use ferrule_transfer::Allocation;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

/// Other processes take memory too, so the caller is asked again after this many bytes.
const STEP: usize = 256 << 20;

#[pyclass(frozen, name = "Allocation", module = "ferrule._native.transfer")]
struct PyAllocation {
    _allocation: Arc<Allocation>,
}

/// pyo3's own conversion leaves `errno` out, and turns one of them into a `MemoryError`.
fn os_error(error: io::Error) -> PyErr {
    PyOSError::new_err((error.raw_os_error(), error.to_string()))
}

#[pyfunction]
pub fn allocate<'py>(
    py: Python<'py>,
    nbytes: usize,
    check_room: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyMemoryView>> {
    check_room.call1((nbytes,))?;
    let allocation = Allocation::new(nbytes).map_err(os_error)?;
    for start in (0..nbytes).step_by(STEP) {
        if start > 0 {
            py.check_signals()?;
            check_room.call1((nbytes - start,))?;
        }
        py.detach(|| allocation.commit(start..nbytes.min(start + STEP)))
            .map_err(os_error)?;
    }
    let address = allocation.address();
    let owner = PyAllocation {
        _allocation: allocation,
    };
    // SAFETY: the owner keeps these bytes mapped, and all of them have memory behind them.
    unsafe { memoryview(Bound::new(py, owner)?.as_any(), address, nbytes, false) }
}
