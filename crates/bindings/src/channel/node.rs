//! The node and its inboxes.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::sync::Arc;

use ferrule_channel::{self as channel, Hello, Received, Secret, Target};
use pyo3::exceptions::PyEOFError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use super::collector::Collector;
use super::conn::Conn;
use super::duration;
use super::memory::{body, take_fd};

#[pyclass(frozen, module = "ferrule._native.channel")]
pub struct Node(Arc<channel::Node>);

#[pyclass(frozen, module = "ferrule._native.channel")]
pub struct Inbox(Arc<channel::Inbox>);

#[pyfunction]
pub fn bind(name: &str) -> PyResult<RawFd> {
    Ok(channel::Node::bind(name)?.into_raw_fd())
}

#[pyfunction]
pub fn adopt_orphans() -> PyResult<()> {
    Ok(channel::adopt_orphans()?)
}

#[pyfunction]
pub fn memory_file(name: &str) -> PyResult<RawFd> {
    Ok(channel::memory_file(name)?.into_raw_fd())
}

#[pymethods]
impl Node {
    #[new]
    #[pyo3(signature = (name, secret, listener, *, rings = false))]
    fn new(
        py: Python<'_>,
        name: &str,
        secret: &[u8],
        listener: RawFd,
        rings: bool,
    ) -> PyResult<Self> {
        Ok(Self(channel::Node::start(
            name,
            Secret::new(secret)?,
            take_fd(py, listener)?,
            ferrule_segment::prefer_huge_pages,
            rings,
        )?))
    }

    fn listen(&self, py: Python<'_>, listener: RawFd) -> PyResult<()> {
        Ok(self.0.listen(take_fd(py, listener)?)?)
    }

    fn die_with(&self, py: Python<'_>, lifeline: RawFd) -> PyResult<()> {
        take_fd(py, lifeline).map(|lifeline| self.0.die_with(lifeline))
    }

    fn connection(&self) -> Conn {
        Conn(self.0.connection())
    }

    #[pyo3(signature = (conn, proc, inbox, secret, *, wait = false, address = None, heartbeat = None))]
    #[expect(
        clippy::too_many_arguments,
        reason = "Python passes the options by keyword"
    )]
    fn dial(
        &self,
        conn: &Bound<'_, Conn>,
        proc: String,
        inbox: String,
        secret: &[u8],
        wait: bool,
        address: Option<(String, u16)>,
        heartbeat: Option<f64>,
    ) -> PyResult<()> {
        let parse = |(ip, port): (String, u16)| ip.parse::<IpAddr>().map(|ip| (ip, port));
        let address = address.map(parse).transpose()?.map(SocketAddr::from);
        let hello = Hello {
            inbox,
            wait,
            heartbeat: heartbeat.map(duration),
        };
        let target = Target {
            proc,
            hello,
            secret: Secret::new(secret)?,
        };
        let inner = &conn.get().0;
        conn.py().detach(|| self.0.dial(inner, address, target));
        Ok(())
    }

    fn open_inbox(&self, name: &str) -> PyResult<Inbox> {
        Ok(Inbox(self.0.open_inbox(name)?))
    }

    fn close_inbox(&self, py: Python<'_>, name: &str, reason: &str, remember: bool) {
        py.detach(|| self.0.close_inbox(name, reason, remember));
    }

    fn collector(&self) -> PyResult<Collector> {
        Ok(Collector(channel::Collector::new(&self.0)?))
    }

    fn announcements(&self, py: Python<'_>) -> Vec<u64> {
        py.detach(|| self.0.announcements())
    }

    fn drain(&self, py: Python<'_>, timeout: f64) -> bool {
        py.detach(|| self.0.drain(duration(timeout)))
    }
}

#[pymethods]
impl Inbox {
    fn receive<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let (conn, frame) = match self.0.pop() {
            Some(found) => found,
            None => match py.detach(|| self.0.receive(timeout.map(duration))) {
                Received::Frame(conn, frame) => (conn, frame),
                Received::Nothing => return py.check_signals().map(|()| None),
                Received::Closed => return Err(PyEOFError::new_err("The inbox is closed.")),
            },
        };
        let head = PyBytes::new(py, frame.parts.first().map_or(&[], Vec::as_slice));
        let (payload, buffers) = body(py, conn.node(), frame.parts)?;
        let channel::Header { kind, rank, id } = frame.header;
        (Conn(conn), id, rank, head, payload, buffers, kind as u8)
            .into_pyobject(py)
            .map(Some)
    }

    fn read_ahead(&self, py: Python<'_>, limit: usize) -> usize {
        py.detach(|| self.0.read_ahead(limit))
    }

    fn waiting_heads(&self, py: Python<'_>) -> Vec<Vec<u8>> {
        py.detach(|| self.0.waiting_heads())
    }

    #[getter]
    fn has_backlog(&self) -> bool {
        self.0.has_backlog()
    }

    #[getter]
    fn senders(&self) -> usize {
        self.0.senders()
    }

    fn fileno(&self) -> RawFd {
        self.0.fd().as_raw_fd()
    }
}
