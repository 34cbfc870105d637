//! `ferrule._native.channel`: connections, inboxes and replies for `ferrule.actor`.

mod collector;
mod conn;
mod memory;
mod node;
mod plain;

use std::time::{Duration, Instant};

use ferrule_channel::Kind;
use pyo3::prelude::*;

/// A signal does not interrupt every kind of wait, so waits look for one this often.
const SIGNAL_CHECK: Duration = Duration::from_millis(100);

fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.clamp(0.0, 1e9)).unwrap_or_default()
}

/// Repeats `attempt`, without the GIL, until it gives a value or the time is up.
fn wait_for<T: Send>(
    py: Python<'_>,
    timeout: Option<f64>,
    attempt: impl Fn(Duration) -> Option<T> + Sync,
) -> PyResult<Option<T>> {
    let deadline = timeout.map(|seconds| Instant::now() + duration(seconds));
    loop {
        let left = deadline.map(|at| at.saturating_duration_since(Instant::now()));
        let slice = left.map_or(SIGNAL_CHECK, |left| left.min(SIGNAL_CHECK));
        if let Some(value) = py.detach(|| attempt(slice)) {
            return Ok(Some(value));
        }
        py.check_signals()?;
        if deadline.is_some_and(|at| Instant::now() >= at) {
            return Ok(None);
        }
    }
}

#[pyfunction]
fn key_pair() -> PyResult<(Vec<u8>, Vec<u8>)> {
    Ok(ferrule_channel::key_pair()?)
}

#[pyfunction]
fn seal_for(public: &[u8], plain: &[u8]) -> PyResult<Vec<u8>> {
    Ok(ferrule_channel::seal_for(public, plain)?)
}

#[pyfunction]
fn unseal(private: &[u8], sealed: &[u8]) -> PyResult<Vec<u8>> {
    Ok(ferrule_channel::unseal(private, sealed)?)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<collector::Collector>()?;
    module.add_class::<collector::Expectation>()?;
    module.add_class::<conn::Conn>()?;
    module.add_class::<conn::Spin>()?;
    module.add_class::<conn::Ticket>()?;
    module.add_class::<node::Inbox>()?;
    module.add_class::<node::Node>()?;
    module.add_function(wrap_pyfunction!(conn::send_all, module)?)?;
    module.add_function(wrap_pyfunction!(conn::wait_all, module)?)?;
    module.add_function(wrap_pyfunction!(node::adopt_orphans, module)?)?;
    module.add_function(wrap_pyfunction!(node::bind, module)?)?;
    module.add_function(wrap_pyfunction!(node::memory_file, module)?)?;
    module.add_function(wrap_pyfunction!(plain::dump_plain, module)?)?;
    module.add_function(wrap_pyfunction!(key_pair, module)?)?;
    module.add_function(wrap_pyfunction!(seal_for, module)?)?;
    module.add_function(wrap_pyfunction!(unseal, module)?)?;
    for (name, kind) in [
        ("REPLY", Kind::Reply),
        ("RAISED", Kind::Raised),
        ("BYE", Kind::Bye),
        ("LOST", Kind::Lost),
        ("JOINED", Kind::Joined),
        ("REFUSED", Kind::Refused),
        ("DROPPED", Kind::Dropped),
    ] {
        module.add(name, kind as u8)?;
    }
    Ok(())
}
