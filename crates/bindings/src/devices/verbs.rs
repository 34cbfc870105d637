//! RDMA devices, and the two ends of the `rdma` backend.

use std::sync::Arc;

use ferrule_rdma::{Fabric, Finding, Options, Reader};
use ferrule_transfer::PerProcess;
use pyo3::prelude::*;

use crate::transfer::{PyTransport, to_python};

/// Devices, GID index, traffic class and service level.
type Overrides = (Vec<(String, Option<u8>)>, Option<u32>, u8, u8);

fn options((devices, gid_index, traffic_class, service_level): Overrides) -> Options {
    Options {
        devices,
        gid_index,
        traffic_class,
        service_level,
    }
}

fn fabric(py: Python<'_>, overrides: Overrides) -> PyResult<&'static Fabric> {
    py.detach(|| Fabric::get(&options(overrides)))
        .map_err(|error| to_python(py, error))
}

#[derive(IntoPyObject)]
struct Port {
    port: u8,
    link_layer: &'static str,
    gid_index: u32,
    address: String,
    gigabits: u32,
    mtu: u32,
    largest_message: u32,
}

#[derive(IntoPyObject)]
struct Device {
    name: String,
    driver: Option<String>,
    ports: Vec<Port>,
    problems: Vec<String>,
}

fn describe(found: Finding) -> Device {
    let ports = found.nics.iter().map(|nic| Port {
        port: nic.number,
        link_layer: nic.link_layer(),
        gid_index: nic.gid.index,
        address: nic.address(),
        gigabits: nic.gigabits,
        mtu: 128 << nic.port.mtu.min(5),
        largest_message: nic.port.max_message,
    });
    Device {
        ports: ports.collect(),
        name: found.name,
        driver: found.driver,
        problems: found.problems,
    }
}

#[pyfunction]
fn rdma_providers() -> Vec<String> {
    ferrule_verbs_sys::providers()
}

/// The devices, and why none can be used, if that is so.
#[pyfunction]
fn rdma_survey(py: Python<'_>, overrides: Overrides) -> (Vec<Device>, Option<String>) {
    py.detach(|| {
        let findings = ferrule_rdma::survey(&options(overrides));
        let why_none = Fabric::why_none(&findings);
        (findings.into_iter().map(describe).collect(), why_none)
    })
}

#[pyfunction]
fn rdma_serve(py: Python<'_>, overrides: Overrides) -> PyResult<()> {
    fabric(py, overrides).map(ferrule_rdma::serve)
}

#[pyfunction]
fn rdma_transport(py: Python<'_>, overrides: Overrides) -> PyResult<PyTransport> {
    static READER: PerProcess<Arc<Reader>> = PerProcess::new();
    let fabric = fabric(py, overrides)?;
    Ok(PyTransport(
        READER.get(|| Arc::new(Reader::new(fabric))).clone(),
    ))
}

#[pyfunction]
fn rdma_forget_inherited() {
    ferrule_verbs_sys::forget_inherited();
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(rdma_forget_inherited, module)?)?;
    module.add_function(wrap_pyfunction!(rdma_providers, module)?)?;
    module.add_function(wrap_pyfunction!(rdma_serve, module)?)?;
    module.add_function(wrap_pyfunction!(rdma_survey, module)?)?;
    module.add_function(wrap_pyfunction!(rdma_transport, module)?)
}
