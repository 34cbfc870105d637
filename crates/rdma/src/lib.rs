//! Reliable connections and one-sided operations over verbs: the `rdma` backend.
//!
//! A reader asks the owner's control thread to register a buffer and to connect a queue pair.
//! After that it needs nothing of the owner but its NIC. Comments cite the five invariants in
//! `docs/buffers.md`.

#![deny(unsafe_code)]

mod choose;
mod fabric;
#[allow(unsafe_code)]
mod memory;
mod nic;
mod owner;
mod pipeline;
mod reader;
mod split;
pub mod stats;
mod survey;
mod wire;

pub use fabric::{Fabric, Options};
pub use owner::serve;
pub use reader::Reader;
pub use survey::{Finding, survey};

use ferrule_transfer::{Error, Kind};

/// The name of the owner's service.
const SERVICE: &str = "rdma";

/// This backend cannot serve the pair of processes, so another may be tried.
fn unavailable(why: impl Into<String>) -> Error {
    Error::new(Kind::Unavailable, why)
}
