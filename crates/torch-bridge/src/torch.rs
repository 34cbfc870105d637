//! The few objects of torch that the bridge compares against.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};

use crate::errors::unavailable;

pub struct Torch {
    pub module: Py<PyAny>,
    pub tensor: Py<PyType>,
    pub strided: Py<PyAny>,
    /// `Tensor.__torch_dispatch__`. A subclass with another one computes its values itself.
    pub plain_dispatch: Py<PyAny>,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();

fn read(module: &Bound<'_, PyAny>) -> PyResult<Torch> {
    let tensor = module.getattr("Tensor")?.cast_into::<PyType>()?;
    Ok(Torch {
        module: module.clone().unbind(),
        strided: module.getattr("strided")?.unbind(),
        plain_dispatch: tensor.getattr("__torch_dispatch__")?.unbind(),
        tensor: tensor.unbind(),
    })
}

/// torch, if someone has imported it far enough for tensors to exist.
fn loaded(py: Python<'_>) -> Option<&'static Torch> {
    if let Some(torch) = TORCH.get(py) {
        return Some(torch);
    }
    let modules = MODULES.import(py, "sys", "modules").ok()?;
    let module = modules.get_item(intern!(py, "torch")).ok()??;
    let torch = read(&module).ok()?;
    Some(TORCH.get_or_init(py, || torch))
}

/// torch, if `object` is one of its tensors.
pub fn owning(object: &Bound<'_, PyAny>) -> Option<&'static Torch> {
    let py = object.py();
    // By type, as `isinstance` would call into torch's metaclass and trust `__class__`.
    loaded(py).filter(|torch| {
        // SAFETY: both pointers are to live type objects, and the thread is attached.
        unsafe {
            pyo3::ffi::PyType_IsSubtype(object.get_type_ptr(), torch.tensor.bind(py).as_type_ptr())
                != 0
        }
    })
}

pub fn import(py: Python<'_>) -> PyResult<&'static Torch> {
    if let Some(torch) = loaded(py) {
        return Ok(torch);
    }
    let module = py.import("torch").map_err(|error| {
        let advice = "Install it with `pip install torch`.";
        unavailable(
            py,
            format!("Making a tensor needs torch ({error}). {advice}"),
        )
    })?;
    let torch = read(&module)?;
    Ok(TORCH.get_or_init(py, || torch))
}
