//! Reading an object of the buffer protocol.
//!
//! The stable ABI has the `PyBuffer_*` functions only from 3.11, and this module must load on
//! 3.10. So a memoryview pins the export, and its type's two buffer slots are called directly.
//! Their numbers and `Py_buffer` are the same in 3.10 as those that 3.11 froze.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{MaybeUninit, transmute};
use std::slice;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::errors::{type_error, type_name, value_error};
use crate::layout;
use crate::view::{Device, Pin, View};

pub const SLOT_GET: c_int = 1;
const SLOT_RELEASE: c_int = 2;
/// `PyBUF_RECORDS_RO`: shape, strides and format, with no indirection.
const STRIDED: c_int = 0x1c;

#[repr(C)]
pub struct RawBuffer {
    pub buf: *mut c_void,
    pub obj: *mut ffi::PyObject,
    pub len: isize,
    pub itemsize: isize,
    pub readonly: c_int,
    pub ndim: c_int,
    pub format: *const c_char,
    pub shape: *mut isize,
    pub strides: *mut isize,
    pub suboffsets: *mut isize,
    pub internal: *mut c_void,
}

type Get = unsafe extern "C" fn(*mut ffi::PyObject, *mut RawBuffer, c_int) -> c_int;
type Release = unsafe extern "C" fn(*mut ffi::PyObject, *mut RawBuffer);

pub fn describe(object: &Bound<'_, PyAny>) -> PyResult<View> {
    let export = export(object)?;
    let view = with_fields(&export, |raw, shape, strides, format| {
        let itemsize = raw.itemsize.cast_unsigned();
        (!holds_objects(format)).then(|| View {
            address: raw.buf as usize,
            nbytes: raw.len.cast_unsigned(),
            itemsize,
            shape: shape.to_vec(),
            strides: strides.to_vec(),
            contiguous: layout::is_contiguous(shape, strides, itemsize),
            readonly: raw.readonly != 0,
            conj: false,
            neg: false,
            device: Device::Cpu,
            object: object.clone().unbind(),
            pin: Pin::Export(export.clone().unbind()),
        })
    })?;
    view.ok_or_else(|| of_objects(object))
}

fn export<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyMemoryView>> {
    let py = object.py();
    let error = match PyMemoryView::from(object) {
        Ok(export) => return Ok(export),
        Err(error) => error,
    };
    let name = type_name(object);
    if error.is_instance_of::<PyTypeError>(py) {
        let message = format!(
            "Expected a torch tensor, a numpy array, or bytes, bytearray, memoryview, mmap or \
             the like, but got {name}."
        );
        return Err(type_error(py, message));
    }
    // numpy exports no dtype that lacks a struct format (dates, bfloat16), but does as raw items.
    if let Ok(holds_objects) = object.getattr("dtype").and_then(|d| d.getattr("hasobject")) {
        if holds_objects.is_truthy()? {
            return Err(of_objects(object));
        }
        let raw = format!("V{}", object.getattr("itemsize")?);
        return PyMemoryView::from(&object.call_method1("view", (raw,))?);
    }
    let message = format!(
        "The {name} gives no access to its memory: {}.",
        error.value(py)
    );
    Err(value_error(py, message))
}

fn with_fields<T>(
    export: &Bound<'_, PyMemoryView>,
    read: impl FnOnce(&RawBuffer, &[usize], &[isize], &[u8]) -> T,
) -> PyResult<T> {
    let class = export.as_any().get_type_ptr();
    let mut raw = MaybeUninit::<RawBuffer>::zeroed();
    // SAFETY: memoryview fills both slots, with these signatures. After a successful `get`,
    // `format` is a C string, and `shape` and `strides` have `ndim` items, until `release`.
    // `get` took a reference to the memoryview, which is given back at the end.
    unsafe {
        let get = transmute::<*mut c_void, Get>(ffi::PyType_GetSlot(class, SLOT_GET));
        let release = transmute::<*mut c_void, Release>(ffi::PyType_GetSlot(class, SLOT_RELEASE));
        if get(export.as_ptr(), raw.as_mut_ptr(), STRIDED) != 0 {
            let py = export.py();
            let cause = PyErr::fetch(py);
            let message = format!("The buffer is not strided memory ({cause}). Pass a copy.");
            return Err(value_error(py, message));
        }
        let raw = raw.assume_init_mut();
        let (shape, strides): (&[usize], &[isize]) = match raw.ndim as usize {
            0 => (&[], &[]),
            ndim => (
                slice::from_raw_parts(raw.shape.cast(), ndim),
                slice::from_raw_parts(raw.strides, ndim),
            ),
        };
        let result = read(raw, shape, strides, CStr::from_ptr(raw.format).to_bytes());
        release(export.as_ptr(), raw);
        ffi::Py_DECREF(raw.obj);
        Ok(result)
    }
}

/// Whether a struct format has the code `O`. Field names stand between colons.
fn holds_objects(format: &[u8]) -> bool {
    let mut codes = format.split(|&byte| byte == b':').step_by(2);
    codes.any(|part| part.contains(&b'O'))
}

fn of_objects(object: &Bound<'_, PyAny>) -> PyErr {
    let message = format!(
        "The {} holds Python objects, whose addresses mean nothing to another process. Convert \
         it to a numeric dtype, or pickle it.",
        type_name(object)
    );
    type_error(object.py(), message)
}
