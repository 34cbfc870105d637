//! Tensors and buffers seen through pyo3, with no libtorch link or header.
//!
//! Everything is read from Python attributes that torch has had since 2.0. That costs less than
//! `__dlpack__`, which also drops the neg bit silently and lags behind torch's dtypes.

mod buffer;
pub mod errors;
mod export;
mod layout;
mod make;
mod tensor;
mod torch;
mod view;

use pyo3::prelude::*;

pub use export::memoryview;
pub use make::{copy, empty, from_buffer, plain};
pub use view::{Device, View};

/// What the caller means to do with the memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Access {
    /// It will write, so read-only and self-overlapping memory is refused.
    pub writable: bool,
    /// It deals with conj and neg views itself, so they are reported instead of refused.
    pub lazy: bool,
}

/// Whether `object` is a torch tensor. If torch is not imported, nothing is.
pub fn is_tensor(object: &Bound<'_, PyAny>) -> bool {
    torch::owning(object).is_some()
}

/// Describes and pins the memory of a tensor, a numpy array or any buffer-protocol object.
pub fn describe(object: &Bound<'_, PyAny>, access: Access) -> PyResult<View> {
    let view = match torch::owning(object) {
        Some(torch) => tensor::describe(torch, object)?,
        None => buffer::describe(object)?,
    };
    match refusal(&view, access) {
        Some(message) => Err(errors::value_error(object.py(), message)),
        None => Ok(view),
    }
}

fn refusal(view: &View, access: Access) -> Option<&'static str> {
    if view.conj && !access.lazy {
        Some(
            "The tensor is a conj view: its memory holds the values before conjugation. \
             Pass tensor.resolve_conj().",
        )
    } else if view.neg && !access.lazy {
        Some(
            "The tensor is a neg view: its memory holds the values before negation. \
             Pass tensor.resolve_neg().",
        )
    } else if access.writable && view.readonly {
        Some(
            "The destination is read-only. Pass writable memory, such as a bytearray or a copy \
             of the array.",
        )
    } else if access.writable && view.overlapping() {
        Some(
            "The destination's elements share memory (it is expanded or unfolded), so it cannot \
             hold distinct values. Pass a contiguous copy.",
        )
    } else {
        None
    }
}
