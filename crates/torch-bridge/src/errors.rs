//! The errors of `ferrule._errors`, raised from Rust.

use pyo3::prelude::*;

/// An instance of `module.class`, or the error of failing to make one.
pub fn raise(py: Python<'_>, module: &str, class: &str, message: &str) -> PyErr {
    py.import(module)
        .and_then(|errors| errors.call_method1(class, (message,)))
        .map_or_else(|error| error, PyErr::from_value)
}

pub fn value_error(py: Python<'_>, message: impl AsRef<str>) -> PyErr {
    raise(py, "ferrule._errors", "FerruleValueError", message.as_ref())
}

pub fn type_error(py: Python<'_>, message: impl AsRef<str>) -> PyErr {
    raise(py, "ferrule._errors", "FerruleTypeError", message.as_ref())
}

pub fn unavailable(py: Python<'_>, message: impl AsRef<str>) -> PyErr {
    raise(py, "ferrule._errors", "UnavailableError", message.as_ref())
}

pub(crate) fn type_name(object: &Bound<'_, PyAny>) -> String {
    let name = object.get_type().name();
    name.map_or_else(|_| "object".into(), |name| name.to_string())
}
