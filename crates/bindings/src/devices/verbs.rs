//! RDMA devices, and the two ends of the `rdma` backend.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ferrule_rdma::{Fabric, Filter, Finding, GpuDirect, Options, Reader};
use ferrule_transfer::PerProcess;
use pyo3::prelude::*;

use crate::transfer::{PyOwner, PyTransport, to_python};

/// `PortFilter` of `ferrule.buffer._rdma_settings`.
#[derive(FromPyObject)]
struct PortFilter {
    entries: Vec<(String, Option<u8>)>,
    by_prefix: bool,
    excludes: bool,
    source: String,
}

/// `Overrides` of the same module.
#[derive(FromPyObject)]
struct Overrides {
    ports: PortFilter,
    gid_index: Option<u32>,
    roce_gid_index: Option<u32>,
    pkey_index: Option<u16>,
    traffic_class: u8,
    service_level: u8,
    relaxed_ordering: bool,
    gpudirect: String,
    timeout: f64,
    retry_after: f64,
    max_ports: usize,
}

fn options(given: Overrides) -> Options {
    // A year is as good as for ever, and can still be added to a time.
    let duration = |seconds: f64| Duration::from_secs_f64(seconds.min(3e7));
    let PortFilter {
        entries,
        by_prefix,
        excludes,
        source,
    } = given.ports;
    Options {
        filter: Filter {
            entries,
            by_prefix,
            excludes,
            source,
        },
        gid_index: given.gid_index,
        roce_gid_index: given.roce_gid_index,
        pkey_index: given.pkey_index,
        traffic_class: given.traffic_class,
        service_level: given.service_level,
        relaxed_ordering: given.relaxed_ordering,
        gpu_direct: match given.gpudirect.as_str() {
            "never" => GpuDirect::Never,
            "always" => GpuDirect::Always,
            _ => GpuDirect::WithinSwitch,
        },
        timeout: duration(given.timeout),
        retry_after: duration(given.retry_after),
        max_ports: given.max_ports,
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
    pkey_index: u16,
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
        pkey_index: nic.pkey_index,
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

fn reader(py: Python<'_>, overrides: Overrides) -> PyResult<Arc<Reader>> {
    static READER: PerProcess<Arc<Reader>> = PerProcess::new();
    let fabric = fabric(py, overrides)?;
    Ok(READER.get(|| Arc::new(Reader::new(fabric))).clone())
}

#[pyfunction]
fn rdma_transport(py: Python<'_>, overrides: Overrides) -> PyResult<PyTransport> {
    Ok(PyTransport(reader(py, overrides)?))
}

#[derive(IntoPyObject)]
struct Traffic {
    port: String,
    owner_address: String,
    gigabits: u32,
    bytes: u64,
    problem: Option<String>,
}

/// What each pair of ports has carried between this process and `owner`.
#[pyfunction]
fn rdma_traffic(py: Python<'_>, overrides: Overrides, owner: &PyOwner) -> PyResult<Vec<Traffic>> {
    let routes = reader(py, overrides)?.traffic(&owner.0).into_iter();
    let convert = |route: ferrule_rdma::Traffic| Traffic {
        port: route.port,
        owner_address: route.owner_address,
        gigabits: route.gigabits,
        bytes: route.bytes,
        problem: route.problem,
    };
    Ok(routes.map(convert).collect())
}

/// The counters of this process's `rdma` backend.
#[pyfunction]
fn rdma_counters() -> HashMap<&'static str, u64> {
    ferrule_rdma::stats::snapshot().into()
}

#[pyfunction]
fn rdma_forget_inherited() {
    ferrule_verbs_sys::forget_inherited();
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(rdma_counters, module)?)?;
    module.add_function(wrap_pyfunction!(rdma_traffic, module)?)?;
    module.add_function(wrap_pyfunction!(rdma_forget_inherited, module)?)?;
    module.add_function(wrap_pyfunction!(rdma_providers, module)?)?;
    module.add_function(wrap_pyfunction!(rdma_serve, module)?)?;
    module.add_function(wrap_pyfunction!(rdma_survey, module)?)?;
    module.add_function(wrap_pyfunction!(rdma_transport, module)?)
}
