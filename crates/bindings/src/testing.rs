//! `ferrule._native._testing`: hooks for tests, which the runtime never imports.
//!
//! They ship in the wheel because they check how that very binary was compiled and linked.

use std::collections::HashMap;

use pyo3::prelude::*;

use crate::transfer::to_python;

/// Shows that this build can unwind.
#[pyfunction]
fn provoke_panic(py: Python<'_>) {
    py.detach(|| panic!("provoked"));
}

/// Shows that a C++ exception in libzmq becomes a Python error.
#[pyfunction]
fn provoke_cpp_exception(py: Python<'_>) -> PyResult<()> {
    ferrule_transfer::tcp::provoke_exception().map_err(|error| to_python(py, error))
}

#[derive(IntoPyObject)]
struct Declared {
    functions: Vec<(&'static str, &'static str, Vec<&'static str>)>,
    values: Vec<(&'static str, i64)>,
}

/// All that this build assumes of each of NVIDIA's headers.
#[pyfunction]
fn nvidia_declarations() -> HashMap<&'static str, Declared> {
    let convert = |(header, all): (_, ferrule_cuda_dl::Declarations)| {
        let functions = all
            .functions
            .iter()
            .map(|&(name, result, args)| (name, result, args.into()));
        (
            header,
            Declared {
                functions: functions.collect(),
                values: all.values,
            },
        )
    };
    ferrule_cuda_dl::declarations().map(convert).into()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(nvidia_declarations, module)?)?;
    module.add_function(wrap_pyfunction!(provoke_cpp_exception, module)?)?;
    module.add_function(wrap_pyfunction!(provoke_panic, module)?)
}
