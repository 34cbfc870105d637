//! NCCL. `ferrule.collective` checks the arguments and does the waiting.

use std::sync::Mutex;

use ferrule_cuda_dl::{self as cuda, Error, Result, driver};
use ferrule_torch_bridge::View;
use ferrule_torch_bridge::errors::value_error;
use ferrule_transfer::lock;
use pyo3::prelude::*;

use super::nvidia;

#[pyclass(frozen, module = "ferrule._native.devices")]
struct Nccl(&'static cuda::Nccl);

#[pymethods]
impl Nccl {
    #[new]
    fn load(py: Python<'_>, candidates: Vec<String>) -> PyResult<Self> {
        nvidia(py, || cuda::nccl(&candidates).map(Self))
    }

    fn path(&self) -> String {
        self.0.path()
    }

    fn version(&self, py: Python<'_>) -> PyResult<String> {
        nvidia(py, || self.0.version())
    }

    fn unique_id(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        nvidia(py, || self.0.unique_id().map(Vec::from))
    }

    fn join(
        &self,
        py: Python<'_>,
        gpu: u32,
        id: [u8; 128],
        rank: i32,
        size: i32,
    ) -> PyResult<Communicator> {
        let joined = nvidia(py, || {
            cuda::Communicator::join(self.0, driver()?.gpu(gpu)?, id, rank, size)
        })?;
        Ok(Communicator(Mutex::new(Some(joined))))
    }
}

#[pyclass(frozen, module = "ferrule._native.devices")]
struct Call(cuda::Call);

#[pymethods]
impl Call {
    #[staticmethod]
    fn broadcast(view: &View, root: i32) -> Self {
        Self(cuda::Call::Broadcast {
            data: view.address,
            len: view.nbytes,
            root,
        })
    }

    #[staticmethod]
    fn all_gather(into: &View, source: &View) -> Self {
        Self(cuda::Call::AllGather {
            into: into.address,
            from: source.address,
            len: source.nbytes,
        })
    }

    #[staticmethod]
    fn send(view: &View, peer: i32) -> Self {
        Self(cuda::Call::Send {
            data: view.address,
            len: view.nbytes,
            peer,
        })
    }

    #[staticmethod]
    fn receive(view: &View, peer: i32) -> Self {
        Self(cuda::Call::Receive {
            data: view.address,
            len: view.nbytes,
            peer,
        })
    }

    #[staticmethod]
    fn all_reduce(py: Python<'_>, view: &View, op: &str) -> PyResult<Self> {
        let (dtype, count) = (view.dtype(py)?, view.shape.iter().product());
        cuda::Call::all_reduce(view.address, count, &dtype, op).map(Self).ok_or_else(|| {
            let message = format!(
                "NCCL cannot reduce {dtype} by {op:?}. Use \"sum\", \"prod\", \"max\", \"min\" or \
                 \"avg\", and a float dtype or an integer one of 8, 32 or 64 bits."
            );
            value_error(py, message)
        })
    }
}

#[pyclass(frozen, module = "ferrule._native.devices")]
struct Event(cuda::Event);

#[pymethods]
impl Event {
    fn reached(&self, py: Python<'_>) -> PyResult<bool> {
        nvidia(py, || self.0.reached())
    }
}

#[pyclass(frozen, module = "ferrule._native.devices")]
struct Communicator(Mutex<Option<cuda::Communicator>>);

impl Communicator {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl Send + FnOnce(&mut cuda::Communicator) -> Result<T>,
    ) -> PyResult<T> {
        let aborted = || Error::Failed("The communicator has been aborted.".into());
        // In a forked child the driver refuses, before a lock that may be held is touched.
        nvidia(py, || {
            driver().and_then(|_| call(lock(&self.0).as_mut().ok_or_else(aborted)?))
        })
    }
}

#[pymethods]
impl Communicator {
    fn idle(&self, py: Python<'_>) -> PyResult<bool> {
        self.with(py, cuda::Communicator::idle)
    }

    fn start(&self, py: Python<'_>, calls: Vec<PyRef<'_, Call>>, stream: usize) -> PyResult<()> {
        let calls: Vec<_> = calls.iter().map(|call| call.0).collect();
        // SAFETY: the one caller passes torch's current stream, and keeps the calls' views until
        // the stream is past them or `abort` has returned.
        self.with(py, |communicator| unsafe {
            communicator.start(&calls, stream)
        })
    }

    fn record(&self, py: Python<'_>, stream: usize) -> PyResult<Event> {
        self.with(py, |communicator| {
            // SAFETY: as for `start`.
            unsafe { communicator.gpu.record(stream) }.map(Event)
        })
    }

    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        nvidia(py, || driver().map(|_| *lock(&self.0) = None))
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Call>()?;
    module.add_class::<Communicator>()?;
    module.add_class::<Event>()?;
    module.add_class::<Nccl>()
}
