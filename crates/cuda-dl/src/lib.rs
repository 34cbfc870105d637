//! The CUDA driver and NCCL, loaded on first use.
//!
//! Only the driver API is used: NVIDIA's runtime library is proprietary and tied to a toolkit.

mod allocation;
mod api;
mod communicator;
mod driver;
mod gpu;
mod library;
mod nccl;
mod share;
mod staging;
mod virtual_memory;

pub use allocation::{Allocated, Allocation};
pub use api::{Declarations, declarations};
pub use communicator::{Call, Communicator};
pub use driver::{Driver, driver, driver_in_use};
pub use gpu::{Event, Gpu};
pub use nccl::{Nccl, nccl};
pub use share::{DmaBuf, Import};
pub use virtual_memory::{Mapping, Shareable};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A library, a driver or a device is missing.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Failed(String),
}

pub type Result<T> = std::result::Result<T, Error>;
