//! One-sided reads and writes of another process's memory.
//!
//! An owner registers [`Memory`] as a [`Region`]. A reader describes a transfer as [`Item`]s
//! and hands them to a [`Transport`]. Comments cite the five invariants in `docs/buffers.md`.

mod chunks;
mod error;
pub mod events;
mod item;
mod janitor;
mod layout;
pub mod local;
mod memory;
mod operation;
mod process;
pub mod registry;
mod scheduler;
pub mod tcp;
mod transport;

pub use error::{Error, Kind, Result};
pub use ferrule_process::{PerProcess, lock};
pub use item::{Item, Key, Owner, Remote};
pub use layout::Layout;
pub use memory::{Device, Memory, is_writable};
pub use operation::Operation;
pub use process::{host_id, process_id, random};
pub use registry::{Region, Service, register_service};
pub use scheduler::Context;
pub use transport::{Attempt, Transport, drop_buffer, submit};
