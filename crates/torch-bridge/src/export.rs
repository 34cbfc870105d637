//! A memoryview of raw memory that keeps the memory's owner alive.
//!
//! pyo3 cannot give a class the buffer protocol under the 3.10 stable ABI, so the exporter's type
//! is made by hand; see `buffer` for why that holds on every version.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyMemoryView;

use crate::buffer::{RawBuffer, SLOT_GET};

const WANTS_WRITABLE: c_int = 0x1;
const WANTS_FORMAT: c_int = 0x4;
const WANTS_SHAPE: c_int = 0x8;
const WANTS_STRIDES: c_int = 0x10;

/// What follows the object's header.
struct Exporter {
    owner: *mut ffi::PyObject,
    address: usize,
    len: isize,
    itemsize: isize,
    readonly: bool,
}

static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
/// Where an `Exporter` starts in its object; set before `CLASS`. One abi3t module serves Pythons
/// with and without the GIL, whose headers differ in size, so it is not known when compiling.
static OFFSET: AtomicUsize = AtomicUsize::new(0);

fn fields(object: *mut ffi::PyObject) -> *mut Exporter {
    object
        .cast::<Exporter>()
        .wrapping_byte_add(OFFSET.load(Ordering::Relaxed))
}

unsafe extern "C" fn get(object: *mut ffi::PyObject, raw: *mut RawBuffer, flags: c_int) -> c_int {
    // SAFETY: Python calls this slot attached, with one of our instances and room for the result.
    unsafe {
        let this = fields(object);
        if (*this).readonly && flags & WANTS_WRITABLE != 0 {
            PyBufferError::new_err("The memory is read-only.").restore(Python::assume_attached());
            return -1;
        }
        let if_wanted =
            |flag, field: *mut isize| if flags & flag != 0 { field } else { null_mut() };
        ffi::Py_INCREF(object);
        raw.write(RawBuffer {
            buf: (*this).address as *mut c_void,
            obj: object,
            len: (*this).len,
            itemsize: 1,
            readonly: (*this).readonly.into(),
            ndim: 1,
            format: if_wanted(WANTS_FORMAT, c"B".as_ptr().cast_mut().cast()).cast(),
            shape: if_wanted(WANTS_SHAPE, &raw mut (*this).len),
            strides: if_wanted(WANTS_STRIDES, &raw mut (*this).itemsize),
            suboffsets: null_mut(),
            internal: null_mut(),
        });
        0
    }
}

unsafe extern "C" fn dealloc(object: *mut ffi::PyObject) {
    // SAFETY: this is the last use of an instance made by `PyType_GenericAlloc`, which holds a
    // reference to its owner and one to its type.
    unsafe {
        let (class, owner) = (ffi::Py_TYPE(object), (*fields(object)).owner);
        ffi::PyObject_Free(object.cast());
        ffi::Py_XDECREF(owner);
        ffi::Py_DECREF(class.cast());
    }
}

fn make_class(py: Python<'_>) -> PyResult<Py<PyAny>> {
    let header: usize = py.get_type::<PyAny>().getattr("__basicsize__")?.extract()?;
    let offset = header.next_multiple_of(align_of::<Exporter>());
    OFFSET.store(offset, Ordering::Relaxed);
    let mut slots = [
        (SLOT_GET, get as *mut c_void),
        (ffi::Py_tp_dealloc, dealloc as *mut c_void),
        (0, null_mut()),
    ]
    .map(|(slot, pfunc)| ffi::PyType_Slot { slot, pfunc });
    let mut spec = ffi::PyType_Spec {
        name: c"ferrule._native.tensor.Memory".as_ptr(),
        basicsize: (offset + size_of::<Exporter>()) as c_int,
        itemsize: 0,
        flags: (ffi::Py_TPFLAGS_DEFAULT | ffi::Py_TPFLAGS_DISALLOW_INSTANTIATION) as _,
        slots: slots.as_mut_ptr(),
    };
    // SAFETY: the spec is complete; Python copies all of it but the name, which is static.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyType_FromSpec(&raw mut spec)) }
        .map(Bound::unbind)
}

/// # Safety
/// The `len` bytes at `address` must be host memory that lives as long as `owner`.
pub unsafe fn memoryview<'py>(
    owner: &Bound<'py, PyAny>,
    address: usize,
    len: usize,
    readonly: bool,
) -> PyResult<Bound<'py, PyMemoryView>> {
    let py = owner.py();
    let class = CLASS.get_or_try_init(py, || make_class(py))?;
    // SAFETY: the class's instances have room for an `Exporter` at `OFFSET`, and start zeroed.
    let exporter = unsafe {
        let new = ffi::PyType_GenericAlloc(class.as_ptr().cast(), 0);
        let exporter = Bound::from_owned_ptr_or_err(py, new)?;
        let this = fields(new);
        (*this).owner = owner.clone().into_ptr();
        // An empty tensor's address is null, which C code that takes a buffer does not expect.
        (*this).address = if len == 0 { new as usize } else { address };
        (*this).len = len.cast_signed();
        (*this).itemsize = 1;
        (*this).readonly = readonly;
        exporter
    };
    PyMemoryView::from(&exporter)
}
