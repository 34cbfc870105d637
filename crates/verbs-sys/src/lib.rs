//! Bindings to the statically linked libibverbs: devices, registered memory and queue pairs.

mod device;
mod ffi;
mod fork;
mod memory;
mod queue;

pub use device::{Device, Gid, device_names, providers};
pub use ffi::{Limits, Path, Port, Request};
pub use fork::forget_inherited;
pub use memory::{Access, Registration, Source, memlock_limit, numa_node, raise_memlock_limit};
pub use queue::QueuePair;

/// The release of rdma-core that is linked in.
pub const VERSION: &str = env!("RDMA_CORE_VERSION");
