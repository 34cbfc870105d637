//! `ferrule._native.tensor`: the torch bridge.

use ferrule_torch_bridge::{self as bridge, Access, View};
use pyo3::prelude::*;

type Object<'py> = Bound<'py, PyAny>;

#[pyfunction]
fn is_tensor(obj: &Object<'_>) -> bool {
    bridge::is_tensor(obj)
}

#[pyfunction]
#[pyo3(signature = (obj, *, writable = false, lazy = false))]
fn describe(obj: &Object<'_>, writable: bool, lazy: bool) -> PyResult<View> {
    bridge::describe(obj, Access { writable, lazy })
}

#[pyfunction]
#[pyo3(signature = (shape, dtype, device = "cpu"))]
fn empty<'py>(
    py: Python<'py>,
    shape: Vec<usize>,
    dtype: &str,
    device: &str,
) -> PyResult<Object<'py>> {
    bridge::empty(py, &shape, dtype, device)
}

#[pyfunction]
#[pyo3(signature = (buffer, dtype, shape, offset = 0))]
fn from_buffer<'py>(
    buffer: &Object<'py>,
    dtype: &str,
    shape: Vec<usize>,
    offset: usize,
) -> PyResult<Object<'py>> {
    bridge::from_buffer(buffer, dtype, &shape, offset)
}

#[pyfunction]
fn copy(dst: &Object<'_>, src: &Object<'_>) -> PyResult<()> {
    bridge::copy(dst, src)
}

#[pyfunction]
fn plain<'py>(tensor: &Object<'py>) -> PyResult<Object<'py>> {
    bridge::plain(tensor)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<View>()?;
    module.add_function(wrap_pyfunction!(is_tensor, module)?)?;
    module.add_function(wrap_pyfunction!(describe, module)?)?;
    module.add_function(wrap_pyfunction!(empty, module)?)?;
    module.add_function(wrap_pyfunction!(from_buffer, module)?)?;
    module.add_function(wrap_pyfunction!(copy, module)?)?;
    module.add_function(wrap_pyfunction!(plain, module)?)
}
