//! Waiting for replies in an event loop.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use ferrule_channel as channel;
use pyo3::prelude::*;

use super::conn::Ticket;

#[pyclass(frozen, module = "ferrule._native.channel")]
pub struct Collector(pub Arc<channel::Collector>);

#[pyclass(frozen, module = "ferrule._native.channel")]
pub struct Expectation(
    #[expect(dead_code, reason = "it only keeps the wait going")] Arc<channel::Expectation>,
);

#[pymethods]
impl Collector {
    fn expect(&self, tickets: Vec<Bound<'_, Ticket>>, token: u64) -> Expectation {
        let tickets: Vec<_> = tickets.iter().map(|ticket| &ticket.get().inner).collect();
        Expectation(self.0.expect(&tickets, token))
    }

    fn collect(&self, py: Python<'_>) -> Vec<u64> {
        py.detach(|| self.0.collect())
    }

    fn fileno(&self) -> RawFd {
        self.0.fd().as_raw_fd()
    }
}
