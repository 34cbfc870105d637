//! Sending, and waiting for replies.

use std::sync::{Arc, Mutex, PoisonError};

use ferrule_channel::{self as channel, Header, Kind, Waited};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::PyTuple;

use super::memory::{Buffers, Pinned, body};
use super::wait_for;

#[pyclass(frozen, module = "ferrule._native.channel")]
pub struct Conn(pub Arc<channel::Conn>);

#[pyclass(frozen, module = "ferrule._native.channel")]
pub struct Ticket {
    pub inner: channel::Ticket,
    /// Kept, so that an interrupt between the wait and its caller cannot lose the reply.
    outcome: Mutex<Option<Py<PyTuple>>>,
}

#[pyclass(module = "ferrule._native.channel")]
pub struct Spin(channel::Spin);

impl From<channel::Ticket> for Ticket {
    fn from(inner: channel::Ticket) -> Self {
        Self {
            inner,
            outcome: Mutex::default(),
        }
    }
}

/// Giving up the GIL costs more than a small write, above all when another thread then takes it.
fn run<R: Send>(py: Python<'_>, quick: bool, work: impl FnOnce() -> R + Send) -> R {
    if quick { work() } else { py.detach(work) }
}

fn request(rank: u32) -> Header {
    Header {
        kind: Kind::Request,
        rank,
        id: 0,
    }
}

#[pymethods]
impl Conn {
    fn call(
        &self,
        py: Python<'_>,
        head: &[u8],
        rank: u32,
        payload: &[u8],
        buffers: Buffers<'_>,
        limit: usize,
    ) -> PyResult<Option<Ticket>> {
        let conn = &self.0;
        Ok(
            Pinned::new(buffers)?.with_parts(head, payload, |parts, size| {
                conn.has_room(size, limit)
                    .then(|| run(py, conn.is_quick(size), || conn.call(rank, parts)).into())
            }),
        )
    }

    fn post(
        &self,
        py: Python<'_>,
        head: &[u8],
        rank: u32,
        payload: &[u8],
        buffers: Buffers<'_>,
        limit: usize,
    ) -> PyResult<bool> {
        let conn = &self.0;
        Ok(
            Pinned::new(buffers)?.with_parts(head, payload, |parts, size| {
                conn.has_room(size, limit)
                    .then(|| run(py, conn.is_quick(size), || conn.send(request(rank), parts)))
                    .is_some()
            }),
        )
    }

    fn reply(
        &self,
        py: Python<'_>,
        id: u64,
        raised: bool,
        payload: &[u8],
        buffers: Buffers<'_>,
    ) -> PyResult<()> {
        let (conn, kind) = (&self.0, if raised { Kind::Raised } else { Kind::Reply });
        Pinned::new(buffers)?.with_parts(b"", payload, |parts, size| {
            run(py, conn.is_quick(size), || {
                conn.send(Header { kind, rank: 0, id }, parts)
            });
        });
        Ok(())
    }

    fn wait_for_room(&self, py: Python<'_>, size: usize, limit: usize) -> PyResult<()> {
        wait_for(py, None, |slice| {
            self.0.wait_for_room(size, limit, slice).then_some(())
        })
        .map(drop)
    }

    fn ending(&self) -> Ticket {
        self.0.ending().into()
    }

    fn abort(&self, reason: &str) {
        self.0.abort(reason);
    }

    #[getter]
    fn queued(&self) -> usize {
        self.0.queued()
    }

    #[getter]
    fn sent_by_ring(&self) -> u64 {
        self.0.sent_by_ring()
    }
}

#[pymethods]
impl Ticket {
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Py<PyTuple>>> {
        let inner = &self.inner;
        if !inner.is_complete()
            && wait_for(py, timeout, |slice| inner.wait(slice).then_some(()))?.is_none()
        {
            return Ok(None);
        }
        let outcome = self.outcome.lock_py_attached(py);
        let mut outcome = outcome.unwrap_or_else(PoisonError::into_inner);
        if outcome.is_none() {
            let Some(frame) = inner.take() else {
                return Err(pyo3::exceptions::PyMemoryError::new_err(
                    "The reply was lost.",
                ));
            };
            let (payload, buffers) = body(py, inner.node(), frame.parts)?;
            let parts = (frame.header.kind as u8, payload, buffers);
            *outcome = Some(parts.into_pyobject(py)?.unbind());
        }
        Ok(outcome.as_ref().map(|outcome| outcome.clone_ref(py)))
    }

    fn watch(&self, token: u64) {
        self.inner.watch(token);
    }

    fn begin_spin(&self) -> Option<Spin> {
        self.inner.begin_spin().map(Spin)
    }

    fn spin(&self, py: Python<'_>, mut spin: PyRefMut<'_, Spin>) -> bool {
        let spin = &mut spin.0;
        py.detach(|| self.inner.spin(spin))
    }
}

/// Sends one message to every connection, or to none if one of them lacks room.
#[pyfunction]
pub fn send_all(
    py: Python<'_>,
    conns: Vec<Bound<'_, Conn>>,
    head: &[u8],
    payload: &[u8],
    buffers: Buffers<'_>,
    limit: usize,
    replies: bool,
) -> PyResult<Option<Vec<Ticket>>> {
    let conns: Vec<_> = conns.iter().map(|conn| &conn.get().0).collect();
    Ok(
        Pinned::new(buffers)?.with_parts(head, payload, |parts, size| {
            if !conns.iter().all(|conn| conn.has_room(size, limit)) {
                return None;
            }
            let send = |(conn, rank): (&&Arc<channel::Conn>, u32)| {
                if replies {
                    return Some(conn.call(rank, parts).into());
                }
                conn.send(request(rank), parts);
                None
            };
            let quick = conns.iter().all(|conn| conn.is_quick(size));
            Some(run(py, quick, || {
                conns.iter().zip(0..).filter_map(send).collect()
            }))
        }),
    )
}

/// The index of a ticket that failed, -1 once all have results, or `None` after the timeout.
#[pyfunction]
pub fn wait_all(
    py: Python<'_>,
    tickets: Vec<Bound<'_, Ticket>>,
    timeout: Option<f64>,
) -> PyResult<Option<isize>> {
    let tickets: Vec<_> = tickets.iter().map(|ticket| &ticket.get().inner).collect();
    wait_for(py, timeout, |slice| {
        match channel::Ticket::wait_all(&tickets, slice) {
            Waited::All => Some(-1),
            Waited::Failed(index) => Some(index.cast_signed()),
            Waited::NotYet => None,
        }
    })
}
