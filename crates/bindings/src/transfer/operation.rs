//! Starting work, and waiting for it without the GIL.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ferrule_transfer::local::Local;
use ferrule_transfer::tcp::{Tcp, default_streams};
use ferrule_transfer::{Memory, Operation, Transport, submit};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use super::block::PyItem;
use super::{OrRaise, to_python};

/// How often a wait looks for Ctrl-C.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// A time too long to represent is no limit.
pub fn duration(seconds: Option<f64>) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds?.max(0.0)).ok()
}

#[pyclass(frozen, name = "Transport", module = "ferrule._native.transfer")]
pub struct PyTransport(pub Arc<dyn Transport>);

#[pymethods]
impl PyTransport {
    #[staticmethod]
    fn local() -> Self {
        Self(Arc::new(Local))
    }

    #[staticmethod]
    fn tcp(streams: Option<usize>) -> Self {
        Self(Arc::new(Tcp {
            streams: streams.unwrap_or_else(default_streams),
        }))
    }

    fn submit(
        &self,
        py: Python<'_>,
        items: Vec<Bound<'_, PyItem>>,
        timeout: Option<f64>,
    ) -> PyResult<Option<PyOperation>> {
        let items: Vec<_> = items.iter().map(|item| item.get().0.clone()).collect();
        let pins = items.iter().map(|item| item.local().clone()).collect();
        PyOperation::start(py, pins, || submit(&self.0, items, duration(timeout)))
    }
}

#[pyclass(frozen, name = "Operation", module = "ferrule._native.transfer")]
pub struct PyOperation {
    operation: Arc<Operation>,
    /// The last references to the work's memory. pyo3 frees what a native thread lets go of at
    /// some later time, and without a GIL perhaps on another thread, while the caller may resize
    /// or close that memory as soon as the work has ended.
    pins: Mutex<Vec<Memory>>,
}

impl PyOperation {
    /// None means that the work has already succeeded.
    pub fn start(
        py: Python<'_>,
        pins: Vec<Memory>,
        start: impl FnOnce() -> Arc<Operation> + Send,
    ) -> PyResult<Option<Self>> {
        let (outcome, operation) = py.detach(|| {
            let operation = start();
            (operation.outcome(), operation)
        });
        match outcome {
            Some(outcome) => outcome.map(|()| None).or_raise(py),
            None => Ok(Some(Self {
                operation,
                pins: Mutex::new(pins),
            })),
        }
    }
}

#[pymethods]
impl PyOperation {
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let (started, timeout) = (Instant::now(), duration(timeout).unwrap_or(Duration::MAX));
        loop {
            let left = timeout.saturating_sub(started.elapsed());
            let ended = py.detach(|| self.operation.wait(left.min(SIGNAL_CHECK)));
            if ended || left <= SIGNAL_CHECK {
                return Ok(ended);
            }
            py.check_signals()?;
        }
    }

    fn conclude(&self, py: Python<'_>) -> Option<PyErr> {
        let outcome = self.operation.outcome()?;
        let pins = self.pins.lock_py_attached(py);
        pins.unwrap_or_else(PoisonError::into_inner).clear();
        outcome.err().map(|error| to_python(py, error))
    }

    fn watch(&self, token: u64) {
        self.operation.watch(token);
    }
}
