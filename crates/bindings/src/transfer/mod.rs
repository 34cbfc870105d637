//! `ferrule._native.transfer`.

mod allocation;
mod block;
mod handle;
mod operation;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ferrule_torch_bridge::errors::raise;
use ferrule_transfer::{Device, Error, Kind, events, local, registry, tcp};
use pyo3::prelude::*;

pub use block::Block;
pub use handle::PyOwner;
pub use operation::PyTransport;

/// Stages a device's memory through the host.
#[pyclass(frozen, name = "Device", module = "ferrule._native.transfer")]
pub struct PyDevice(pub Arc<dyn Device>);

pub fn to_python(py: Python<'_>, error: Error) -> PyErr {
    let class = match error.kind {
        Kind::Unavailable => "UnavailableError",
        Kind::Refused => "BufferRefusedError",
        Kind::Dropped => "BufferDroppedError",
        Kind::OwnerLost => "OwnerLostError",
        Kind::Timeout => "TransferTimeoutError",
        Kind::Range => "RangeError",
        Kind::ReadOnly => "ReadOnlyError",
        Kind::Failed => "TransferError",
    };
    raise(py, "ferrule.buffer._errors", class, &error.message)
}

trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Error> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| to_python(py, error))
    }
}

#[pyfunction]
#[pyo3(signature = (ip, encrypt, ports=(0, 0)))]
fn listen(
    py: Python<'_>,
    ip: &str,
    encrypt: bool,
    ports: (u16, u16),
) -> PyResult<(String, Option<String>)> {
    let ip: IpAddr = ip.parse()?;
    let (port, server_key) = tcp::listen(ip, ports.0..=ports.1, encrypt).or_raise(py)?;
    Ok((SocketAddr::new(ip, port).to_string(), server_key))
}

#[pyfunction]
fn set_peer_timeout(seconds: f64) {
    tcp::set_peer_timeout(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
}

#[pyfunction]
fn close_inherited(parent: u32) {
    // SAFETY: the one caller is the hook that runs in a child right after its fork.
    unsafe { tcp::close_inherited(parent) };
}

#[pyfunction]
fn table_descriptor(py: Python<'_>) -> PyResult<i32> {
    local::table_descriptor().or_raise(py)
}

#[pyfunction]
fn admit(pid: u32) -> PyResult<()> {
    Ok(local::admit(pid)?)
}

#[pyfunction]
fn process_id() -> u128 {
    ferrule_transfer::process_id()
}

#[pyfunction]
fn host_id() -> &'static str {
    ferrule_transfer::host_id()
}

#[pyfunction]
fn totals() -> (usize, usize) {
    registry::totals()
}

#[pyfunction]
fn take_events(py: Python<'_>) -> Vec<u64> {
    py.detach(events::take)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyDevice>()?;
    module.add_class::<PyTransport>()?;
    module.add_class::<block::Block>()?;
    module.add_class::<block::PyItem>()?;
    module.add_class::<handle::PyLease>()?;
    module.add_class::<handle::PyOwner>()?;
    module.add_class::<handle::PyRemote>()?;
    module.add_class::<operation::PyOperation>()?;
    module.add_function(wrap_pyfunction!(admit, module)?)?;
    module.add_function(wrap_pyfunction!(allocation::allocate, module)?)?;
    module.add_function(wrap_pyfunction!(close_inherited, module)?)?;
    module.add_function(wrap_pyfunction!(host_id, module)?)?;
    module.add_function(wrap_pyfunction!(listen, module)?)?;
    module.add_function(wrap_pyfunction!(process_id, module)?)?;
    module.add_function(wrap_pyfunction!(set_peer_timeout, module)?)?;
    module.add_function(wrap_pyfunction!(table_descriptor, module)?)?;
    module.add_function(wrap_pyfunction!(take_events, module)?)?;
    module.add_function(wrap_pyfunction!(totals, module)?)
}
