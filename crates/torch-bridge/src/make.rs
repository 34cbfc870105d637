//! Making and copying tensors. Only these functions import torch.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PySlice};

use crate::errors::{type_error, type_name, value_error};
use crate::torch::{self, Torch};
use crate::{Access, View, describe, layout};

const LAZY: Access = Access {
    writable: false,
    lazy: true,
};

/// New dtypes keep arriving, so a name is looked up in torch and not in a list.
fn dtype_named<'py>(module: &Bound<'py, PyAny>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    let py = module.py();
    match module.getattr_opt(name)? {
        Some(dtype) if dtype.is_instance(&module.getattr(intern!(py, "dtype"))?)? => Ok(dtype),
        _ => {
            let version = module.getattr("__version__")?;
            let message = format!(
                "torch {version} has no dtype {name:?}. Use a newer torch, or convert the tensor \
                 where it is made."
            );
            Err(value_error(py, message))
        }
    }
}

pub fn empty<'py>(
    py: Python<'py>,
    shape: &[usize],
    dtype: &str,
    device: &str,
) -> PyResult<Bound<'py, PyAny>> {
    let module = torch::import(py)?.module.bind(py);
    let options = PyDict::new(py);
    options.set_item(intern!(py, "dtype"), dtype_named(module, dtype)?)?;
    options.set_item(intern!(py, "device"), device)?;
    module.call_method(intern!(py, "empty"), (shape,), Some(&options))
}

/// A tensor over the bytes of `buffer` from `offset`, which keeps the buffer exported.
pub fn from_buffer<'py>(
    buffer: &Bound<'py, PyAny>,
    dtype: &str,
    shape: &[usize],
    offset: usize,
) -> PyResult<Bound<'py, PyAny>> {
    let py = buffer.py();
    // `torch.frombuffer` rejects an empty buffer.
    if shape.contains(&0) {
        return empty(py, shape, dtype, "cpu");
    }
    let module = torch::import(py)?.module.bind(py);
    let item = dtype_named(module, dtype)?;
    // A dtype knows its size only from torch 2.1.
    let itemsize = match item.getattr_opt(intern!(py, "itemsize"))? {
        Some(size) => size.extract()?,
        None => (empty(py, &[0], dtype, "cpu")?.call_method0("element_size")?).extract()?,
    };
    let view = Bound::new(py, describe(buffer, Access::default())?)?;
    let held = view.get().nbytes;
    let end = layout::packed_size(shape, itemsize).and_then(|size| size.checked_add(offset));
    let Some(end) = end.filter(|&end| end <= held) else {
        let message = format!(
            "A {dtype} tensor of shape {shape:?} at offset {offset} does not fit in a buffer of \
             {held} bytes."
        );
        return Err(value_error(py, message));
    };
    // torch keeps the object that it is given, but not its export: hence a memoryview.
    let range = PySlice::new(py, offset.cast_signed(), end.cast_signed(), 1);
    let bytes = View::memory(&view)?.get_item(range)?;
    let options = PyDict::new(py);
    options.set_item(intern!(py, "dtype"), item)?;
    module
        .call_method(intern!(py, "frombuffer"), (bytes,), Some(&options))?
        .call_method1(intern!(py, "view"), (shape,))
}

fn require_tensor(object: &Bound<'_, PyAny>) -> PyResult<&'static Torch> {
    torch::owning(object).ok_or_else(|| {
        let message = format!("Expected a torch tensor, but got {}.", type_name(object));
        type_error(object.py(), message)
    })
}

/// Copies values between tensors of one dtype and shape, whatever their strides and devices.
pub fn copy(dst: &Bound<'_, PyAny>, src: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = dst.py();
    let module = require_tensor(dst)?.module.bind(py);
    require_tensor(src)?;
    let writable = Access {
        writable: true,
        ..LAZY
    };
    let (to, from) = (describe(dst, writable)?, describe(src, LAZY)?);
    let dtype = intern!(py, "dtype");
    if to.shape != from.shape || !dst.getattr(dtype)?.is(src.getattr(dtype)?) {
        let message = format!(
            "Cannot copy {} of shape {:?} into {} of shape {:?}. Convert or reshape one of them.",
            from.dtype(py)?,
            from.shape,
            to.dtype(py)?,
            to.shape
        );
        return Err(value_error(py, message));
    }
    // Only inference mode may write to a tensor that was made in it.
    let mode = match dst.call_method0(intern!(py, "is_inference"))?.is_truthy()? {
        true => module.call_method0("inference_mode")?,
        false => module.call_method0(intern!(py, "no_grad"))?,
    };
    mode.call_method0(intern!(py, "__enter__"))?;
    let copied = dst.call_method1(intern!(py, "copy_"), (src,));
    mode.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None()))?;
    copied.map(drop)
}

/// The tensor's values in contiguous memory, outside autograd. It copies only if it must.
pub fn plain<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = tensor.py();
    require_tensor(tensor)?;
    let view = describe(tensor, LAZY)?;
    let mut tensor = tensor.call_method0(intern!(py, "detach"))?;
    for (needed, method) in [
        (!view.contiguous, "contiguous"),
        (view.conj, "resolve_conj"),
        (view.neg, "resolve_neg"),
    ] {
        if needed {
            tensor = tensor.call_method0(method)?;
        }
    }
    Ok(tensor)
}
