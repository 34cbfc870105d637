//! What this process's `rdma` backend holds and has done.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) static REGISTRATIONS: AtomicU64 = AtomicU64::new(0);
pub(crate) static QUEUE_PAIRS: AtomicU64 = AtomicU64::new(0);
pub(crate) static REQUESTS: AtomicU64 = AtomicU64::new(0);
pub(crate) static LARGEST_REQUEST: AtomicU64 = AtomicU64::new(0);
pub(crate) static MOST_IN_FLIGHT: AtomicU64 = AtomicU64::new(0);
pub(crate) static BYTES_DIRECT: AtomicU64 = AtomicU64::new(0);
pub(crate) static BYTES_STAGED: AtomicU64 = AtomicU64::new(0);
/// Registrations ever made, where `REGISTRATIONS` are those that stand.
pub(crate) static PINS: AtomicU64 = AtomicU64::new(0);

pub fn snapshot() -> [(&'static str, u64); 8] {
    [
        ("pins", &PINS),
        ("registrations", &REGISTRATIONS),
        ("queue_pairs", &QUEUE_PAIRS),
        ("requests", &REQUESTS),
        ("largest_request", &LARGEST_REQUEST),
        ("most_in_flight", &MOST_IN_FLIGHT),
        ("bytes_direct", &BYTES_DIRECT),
        ("bytes_staged", &BYTES_STAGED),
    ]
    .map(|(name, counter)| (name, counter.load(Relaxed)))
}

/// Counts as one for as long as it lives.
pub(crate) struct Counted(&'static AtomicU64);

impl Counted {
    pub fn new(gauge: &'static AtomicU64) -> Self {
        gauge.fetch_add(1, Relaxed);
        Self(gauge)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
