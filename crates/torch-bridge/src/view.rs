//! Described memory, pinned for as long as the description lives.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyMemoryView, PyTuple};

use crate::errors::value_error;
use crate::{export, layout, tensor};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Device {
    Cpu,
    /// What torch calls "cuda". On a ROCm build of torch, that is an AMD GPU.
    Cuda(u32),
    Other(String, i32),
}

pub(crate) enum Pin {
    /// The storage outlives `tensor.data = ...`, but nothing can stop its being resized.
    Storage {
        storage: Py<PyAny>,
        span: (usize, usize),
    },
    /// While this lives, the exporter refuses to resize or close.
    Export(Py<PyMemoryView>),
}

#[pyclass(frozen, module = "ferrule._native.tensor")]
pub struct View {
    /// Of the element at index 0. With negative strides, that is not the lowest address.
    #[pyo3(get)]
    pub address: usize,
    /// Elements times `itemsize`, whatever the strides.
    #[pyo3(get)]
    pub nbytes: usize,
    #[pyo3(get)]
    pub itemsize: usize,
    pub shape: Vec<usize>,
    /// In bytes.
    pub strides: Vec<isize>,
    /// In C order.
    #[pyo3(get)]
    pub contiguous: bool,
    #[pyo3(get)]
    pub readonly: bool,
    #[pyo3(get)]
    pub conj: bool,
    #[pyo3(get)]
    pub neg: bool,
    pub device: Device,
    #[pyo3(get, name = "obj")]
    pub object: Py<PyAny>,
    pub(crate) pin: Pin,
}

impl View {
    /// Whether two elements may share memory, as in an expanded tensor.
    pub(crate) fn overlapping(&self) -> bool {
        !self.contiguous && layout::may_overlap(&self.shape, &self.strides, self.itemsize)
    }
}

#[pymethods]
impl View {
    #[getter]
    pub fn is_tensor(&self) -> bool {
        matches!(self.pin, Pin::Storage { .. })
    }

    #[getter(device)]
    pub fn device_kind(&self) -> &str {
        match &self.device {
            Device::Cpu => "cpu",
            Device::Cuda(_) => "cuda",
            Device::Other(kind, _) => kind,
        }
    }

    #[getter]
    pub fn device_index(&self) -> i32 {
        match self.device {
            Device::Cpu => -1,
            Device::Cuda(index) => index.cast_signed(),
            Device::Other(_, index) => index,
        }
    }

    /// torch's or numpy's name for it, and otherwise the struct format.
    #[getter]
    pub fn dtype(&self, py: Python<'_>) -> PyResult<String> {
        let object = self.object.bind(py);
        match (object.getattr_opt(intern!(py, "dtype"))?, &self.pin) {
            (None, Pin::Export(export)) => export.bind(py).getattr("format")?.extract(),
            (Some(dtype), _) => Ok(dtype.str()?.to_cow()?.trim_start_matches("torch.").into()),
            (None, Pin::Storage { .. }) => Err(value_error(py, "The tensor has no dtype.")),
        }
    }

    #[getter(shape)]
    fn shape_tuple<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    #[getter(strides)]
    fn strides_tuple<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.strides)
    }

    /// Fails if the memory is no longer where it was described.
    pub fn check(&self, py: Python<'_>) -> PyResult<()> {
        let Pin::Storage { storage, span } = &self.pin else {
            return Ok(());
        };
        let now = tensor::span(storage.bind(py))?;
        if now == *span || self.nbytes == 0 {
            return Ok(());
        }
        let message = format!(
            "The tensor's storage was resized or moved while in use (it held {} bytes, and now \
             holds {}). Drop its buffers before resize_(), share_memory_() or an FSDP reshard.",
            span.1, now.1
        );
        Err(value_error(py, message))
    }

    /// The bytes as a flat memoryview, which keeps them pinned.
    pub fn memory<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyMemoryView>> {
        let (py, view) = (this.py(), this.get());
        if view.device != Device::Cpu || !view.contiguous {
            let message = "Only contiguous host memory has a flat memoryview. Pass \
                           tensor.cpu().contiguous() or numpy.ascontiguousarray(array).";
            return Err(value_error(py, message));
        }
        view.check(py)?;
        // SAFETY: the view pins these contiguous bytes of host memory.
        unsafe { export::memoryview(this, view.address, view.nbytes, view.readonly) }
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let (dtype, device) = (self.dtype(py)?, self.device_kind());
        Ok(format!("<View of {dtype} {:?} on {device}>", self.shape))
    }
}
