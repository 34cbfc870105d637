//! `ferrule._native`, the one extension module. Each subject is a submodule of it.

use pyo3::prelude::*;

mod channel;
mod delta;
mod devices;
mod segment;
mod tensor;
mod testing;
mod transfer;

type Register = fn(&Bound<'_, PyModule>) -> PyResult<()>;

const SUBMODULES: [(&str, Register); 7] = [
    ("_testing", testing::register),
    ("channel", channel::register),
    ("delta", delta::register),
    ("devices", devices::register),
    ("segment", segment::register),
    ("tensor", tensor::register),
    ("transfer", transfer::register),
];

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    let loaded = py.import("sys")?.getattr("modules")?;
    for (name, register) in SUBMODULES {
        let full_name = format!("ferrule._native.{name}");
        let submodule = PyModule::new(py, &full_name)?;
        register(&submodule)?;
        // Without this entry `from ferrule._native.tensor import ...` finds no module.
        loaded.set_item(full_name, &submodule)?;
        module.add(name, submodule)?;
    }
    module.add("VERSION", env!("CARGO_PKG_VERSION"))
}
