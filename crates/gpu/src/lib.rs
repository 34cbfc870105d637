//! GPU memory in transfers: pinned staging for any backend, and CUDA IPC for `local`.

mod exporter;
mod imports;
mod ipc;
mod staging;
mod wire;

pub use exporter::serve;
pub use ipc::{Ipc, bytes_staged_by_owners};
pub use staging::Staging;

use ferrule_transfer::{Error, Kind};

/// The name of the owner's service.
const SERVICE: &str = "cuda-ipc";

/// Whatever goes wrong before a byte has moved, another backend may still work.
fn refused(cause: impl std::fmt::Display) -> Error {
    let message = format!(
        "CUDA IPC is refused: {cause} It needs the owner's GPU or a peer of it to be visible. It \
         cannot share memory from cudaMallocAsync, nor expandable_segments before torch 2.5 or \
         Linux 5.6"
    );
    Error::new(Kind::Refused, message)
}

fn convert(error: ferrule_cuda_dl::Error) -> Error {
    match error {
        ferrule_cuda_dl::Error::Unavailable(why) => Error::new(Kind::Unavailable, why),
        ferrule_cuda_dl::Error::Failed(why) => Error::new(Kind::Failed, why),
    }
}
