//! Reading a torch tensor.
//!
//! The pointer says nothing of whether memory is real: it is 0 for a DTensor, a FakeTensor and
//! freed storage, and a small number for a slice of a meta tensor. So the kind is checked first.

use pyo3::intern;
use pyo3::prelude::*;

use crate::errors::{type_name, value_error};
use crate::layout;
use crate::torch::Torch;
use crate::view::{Device, Pin, View};

pub fn describe(torch: &Torch, tensor: &Bound<'_, PyAny>) -> PyResult<View> {
    let py = tensor.py();
    refuse_unreal(torch, tensor)?;
    let device = device(tensor)?;
    let no_storage = |error: PyErr| {
        let message = format!(
            "This {} has no memory that can be reached ({error}). Pass an ordinary tensor, from \
             outside any torch.func transform.",
            type_name(tensor)
        );
        value_error(py, message)
    };
    let storage = tensor
        .call_method0(intern!(py, "untyped_storage"))
        .map_err(no_storage)?;
    let (base, capacity) = span(&storage).map_err(no_storage)?;

    let number = |name| tensor.call_method0(name)?.extract::<usize>();
    let itemsize = number(intern!(py, "element_size"))?;
    let offset = number(intern!(py, "storage_offset"))?.saturating_mul(itemsize);
    let shape: Vec<usize> = tensor.getattr(intern!(py, "shape"))?.extract()?;
    let mut strides: Vec<isize> = tensor.call_method0(intern!(py, "stride"))?.extract()?;
    for step in &mut strides {
        *step = step.saturating_mul(itemsize.cast_signed());
    }
    let nbytes = layout::packed_size(&shape, itemsize)
        .ok_or_else(|| value_error(py, "The tensor has more bytes than an address can count."))?;

    if nbytes > 0 {
        let needed = offset.saturating_add(layout::extent(&shape, &strides, itemsize));
        let held = if base == 0 { 0 } else { capacity };
        if held < needed {
            let message = format!(
                "The tensor has freed storage: it spans {needed} bytes, and its storage holds \
                 {held}. FSDP frees a parameter's storage when it reshards; unshard it first."
            );
            return Err(value_error(py, message));
        }
    }
    Ok(View {
        address: base.wrapping_add(offset),
        nbytes,
        itemsize,
        contiguous: layout::is_contiguous(&shape, &strides, itemsize),
        shape,
        strides,
        readonly: false,
        conj: tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?,
        neg: tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?,
        device,
        object: tensor.clone().unbind(),
        pin: Pin::Storage {
            storage: storage.unbind(),
            span: (base, capacity),
        },
    })
}

/// A storage's address and size.
pub fn span(storage: &Bound<'_, PyAny>) -> PyResult<(usize, usize)> {
    let py = storage.py();
    Ok((
        storage.call_method0(intern!(py, "data_ptr"))?.extract()?,
        storage.call_method0(intern!(py, "nbytes"))?.extract()?,
    ))
}

fn refuse_unreal(torch: &Torch, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = tensor.py();
    let refuse = |message: &str| Err(value_error(py, message));
    let class = tensor.get_type();
    if !class.is(&torch.tensor)
        && !class
            .getattr(intern!(py, "__torch_dispatch__"))?
            .is(&torch.plain_dispatch)
    {
        return refuse(&match type_name(tensor).as_str() {
            "FakeTensor" => "A fake tensor (FakeTensor) has no memory. Make the tensor outside \
                             FakeTensorMode and torch.compile."
                .into(),
            "DTensor" => "A DTensor has no memory of its own. Pass tensor.to_local(), or use \
                          ferrule.store, which understands its shards."
                .into(),
            name => format!(
                "A {name} computes its values (it defines __torch_dispatch__), so its memory \
                 cannot be read as they are. Pass the plain tensor that it wraps."
            ),
        });
    }
    if tensor.getattr(intern!(py, "is_nested"))?.is_truthy()? {
        return refuse("A nested tensor has no one shape. Pass each of tensor.unbind().");
    }
    let layout = tensor.getattr(intern!(py, "layout"))?;
    if !layout.is(&torch.strided) {
        return refuse(&format!(
            "A tensor of layout {layout} is not a block of strided memory. Pass \
             tensor.to_dense(), or its indices and values."
        ));
    }
    if tensor.getattr(intern!(py, "is_quantized"))?.is_truthy()? {
        return refuse(
            "A quantized tensor keeps its scale outside its memory. Pass tensor.int_repr() or \
             tensor.dequantize().",
        );
    }
    Ok(())
}

fn device(tensor: &Bound<'_, PyAny>) -> PyResult<Device> {
    let py = tensor.py();
    if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        return Ok(Device::Cpu);
    }
    let device = tensor.getattr(intern!(py, "device"))?;
    let kind: String = device.getattr(intern!(py, "type"))?.extract()?;
    let index: Option<i32> = device.getattr(intern!(py, "index"))?.extract()?;
    match kind.as_str() {
        "meta" => Err(value_error(
            py,
            "A meta tensor has no memory. Give it some with torch.empty_like(tensor, \
             device=...) or module.to_empty(device=...).",
        )),
        "cuda" => Ok(Device::Cuda(index.unwrap_or(0).cast_unsigned())),
        _ => Ok(Device::Other(kind, index.unwrap_or(-1))),
    }
}
