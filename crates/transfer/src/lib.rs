//! One-sided reads and writes of another process's memory.
//!
//! An owner registers [`Memory`] as a [`Region`]. A reader describes a transfer as [`Item`]s
//! and passes them to [`submit`] with a [`Transport`]. Comments cite the five invariants in
//! `docs/buffers.md`.
//!
//! The files beside this one are the core. The backends are `local/`, `tcp/` and the crates
//! `rdma` and `gpu`. They use the core, and the core reaches them only through [`Transport`],
//! [`Service`] and [`Device`]; `tests/layers.rs` checks this. [`control`] is the request channel
//! to an owner, which every backend shares and `tcp/` carries.

mod allocation;
pub mod chunks;
mod error;
pub mod events;
mod item;
mod layout;
mod lease_table;
pub mod local;
mod memory;
mod operation;
mod process;
pub mod reaper;
pub mod registry;
mod scheduler;
pub mod tcp;
mod transport;

pub use allocation::{Allocation, Location};
pub use error::{Error, Kind, Result};
pub use ferrule_process::{PerProcess, lock};
pub use item::{Direction, Item, Key, Owner, Remote};
pub use layout::Layout;
pub use memory::{Device, Memory, Runs, is_writable};
pub use operation::Operation;
pub use process::{host_id, process_id, random};
pub use registry::{Region, Service, register_service};
pub use scheduler::Context;
pub use tcp::control;
pub use transport::{Attempt, Transport, submit};
