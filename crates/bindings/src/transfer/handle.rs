//! Owners, their buffers, and leases on our own.

use std::sync::{Arc, Mutex};

use ferrule_torch_bridge::errors::value_error;
use ferrule_transfer::control::drop_buffer;
use ferrule_transfer::{Key, Location, Owner, Region, Remote, local, registry};
use pyo3::prelude::*;

use super::OrRaise;
use super::block::{Block, check_storage, copy_small};
use super::operation::{PyOperation, duration};

#[pyclass(frozen, name = "Owner", module = "ferrule._native.transfer")]
pub struct PyOwner(pub Arc<Owner>);

#[pymethods]
impl PyOwner {
    #[new]
    fn new(
        id: u128,
        host: String,
        pid: i32,
        table: Option<i32>,
        address: &str,
        server_key: Option<String>,
    ) -> PyResult<Self> {
        Ok(Self(Arc::new(Owner {
            id,
            host,
            pid,
            table,
            address: address.parse()?,
            server_key,
        })))
    }

    #[getter]
    fn host(&self) -> &str {
        &self.0.host
    }

    #[getter]
    fn pid(&self) -> i32 {
        self.0.pid
    }

    #[getter]
    fn address(&self) -> String {
        self.0.address.to_string()
    }

    #[getter]
    fn encrypted(&self) -> bool {
        self.0.server_key.is_some()
    }

    fn connect_local(&self, py: Python<'_>, mapped: bool) -> PyResult<()> {
        local::connect(&self.0, mapped).or_raise(py)
    }
}

/// The fields of a [`Location`], as a handle carries them.
type Ticket = (i32, u64, usize);

#[pyclass(frozen, name = "Remote", module = "ferrule._native.transfer")]
pub struct PyRemote(pub Arc<Remote>);

#[pymethods]
impl PyRemote {
    #[new]
    fn new(
        owner: &PyOwner,
        key: u128,
        slot: usize,
        len: usize,
        writable: bool,
        on_device: bool,
        location: Option<Ticket>,
    ) -> Self {
        let (owner, key) = (owner.0.clone(), Key(key.to_le_bytes()));
        Self(Arc::new(Remote {
            owner,
            key,
            slot,
            len,
            writable,
            on_device,
            location: location.map(|(descriptor, id, address)| Location {
                descriptor,
                id,
                address,
            }),
        }))
    }

    fn check_storage(&self, py: Python<'_>) -> PyResult<()> {
        registry::lease(&self.0.key).map_or(Ok(()), |region| check_storage(py, region.memory()))
    }

    fn copy_small(
        &self,
        memory: &Bound<'_, PyAny>,
        write: bool,
        offset: &Bound<'_, PyAny>,
    ) -> bool {
        offset
            .extract()
            .is_ok_and(|offset| copy_small(&self.0, memory, write, offset))
    }

    fn drop(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<PyOperation>> {
        let pins = registry::memory(&self.0.key).into_iter().collect();
        PyOperation::start(py, pins, || drop_buffer(self.0.clone(), duration(timeout)))
    }
}

/// Registers memory. The buffer's drop waits until this is released or garbage.
#[pyclass(frozen, name = "Lease", module = "ferrule._native.transfer")]
pub struct PyLease {
    #[pyo3(get)]
    key: u128,
    #[pyo3(get)]
    slot: usize,
    #[pyo3(get)]
    location: Option<Ticket>,
    region: Mutex<Option<Arc<Region>>>,
}

#[pymethods]
impl PyLease {
    #[new]
    fn new(py: Python<'_>, block: &Block, writable: bool, on_close: Option<u64>) -> PyResult<Self> {
        if !block.layout.is_contiguous() {
            return Err(value_error(py, "Only contiguous memory can be registered."));
        }
        let memory = block.memory.narrowed(block.layout.len(), writable);
        let region = registry::register(memory.or_raise(py)?, on_close);
        let (key, slot) = (u128::from_le_bytes(region.key().0), region.slot());
        Ok(Self {
            key,
            slot,
            location: region
                .location()
                .map(|at| (at.descriptor, at.id, at.address)),
            region: Mutex::new(Some(region)),
        })
    }

    fn release(&self) {
        drop(self.region.lock().map(|mut region| region.take()));
    }
}
