//! Reliable connections and one-sided operations over verbs: the `rdma` backend.
//!
//! A reader asks the owner's control thread to register a buffer and to connect a queue pair.
//! After that it needs nothing of the owner but its NIC. Comments cite the five invariants in
//! `docs/buffers.md`.
//!
//! | Modules | Hold |
//! |---|---|
//! | `options`, `survey`, `nic`, `choose`, `fabric` | this process's ports, and their ranking |
//! | `memory`, `registered`, `gpu_pins` | registrations: of any memory, of buffers, of GPU allocations |
//! | `owner`, `wire` | the owner's service, and its messages |
//! | `reader`, `stripe` | a transfer, and sharing it among routes |
//! | `routes`, `peer` | pairing ports into routes; connections to one owner |
//! | `pipeline`, `split` | the requests of one connection |

#![deny(unsafe_code)]

mod choose;
mod fabric;
mod gpu_pins;
#[allow(unsafe_code)]
mod memory;
mod nic;
mod options;
mod owner;
mod peer;
mod pipeline;
mod reader;
mod registered;
mod routes;
mod split;
pub mod stats;
mod stripe;
mod survey;
mod wire;

pub use fabric::Fabric;
pub use memory::has_peermem;
pub use options::{Filter, GpuDirect, Options};
pub use owner::serve;
pub use reader::{Reader, Traffic};
pub use survey::{Finding, survey};

use ferrule_transfer::{Error, Kind};

/// The name of the owner's service.
const SERVICE: &str = "rdma";

/// This backend cannot serve the pair of processes, so another may be tried.
fn unavailable(why: impl Into<String>) -> Error {
    Error::new(Kind::Unavailable, why)
}
