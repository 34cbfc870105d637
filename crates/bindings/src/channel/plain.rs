//! A fast path for pickling the values that most messages hold.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

/// Past this many containers the check stops, which also ends it on a cycle.
const BUDGET: u32 = 128;

fn is_plain(value: &Bound<'_, PyAny>, budget: &mut u32) -> bool {
    if value.is_none()
        || value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyString>()
        || value.is_exact_instance_of::<PyFloat>()
        || value.is_exact_instance_of::<PyBytes>()
        || value.is_exact_instance_of::<PyBool>()
    {
        return true;
    }
    if *budget == 0 {
        return false;
    }
    *budget -= 1;
    if let Ok(tuple) = value.cast_exact::<PyTuple>() {
        tuple.iter_borrowed().all(|item| is_plain(&item, budget))
    } else if let Ok(dict) = value.cast_exact::<PyDict>() {
        dict.iter()
            .all(|(key, item)| is_plain(&key, budget) && is_plain(&item, budget))
    } else if let Ok(list) = value.cast_exact::<PyList>() {
        list.iter().all(|item| is_plain(&item, budget))
    } else {
        false
    }
}

/// The pickle of a value made of builtin scalars and containers alone, or `None`.
#[pyfunction]
pub fn dump_plain<'py>(value: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    static DUMPS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if !is_plain(value, &mut { BUDGET }) {
        return Ok(None);
    }
    DUMPS
        .import(value.py(), "_pickle", "dumps")?
        .call1((value, 5))
        .map(Some)
}
