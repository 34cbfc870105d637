//! GPU memory in transfers: pinned staging for any backend, and CUDA IPC for `local`.

mod ipc;
mod staging;

pub use ipc::{Ipc, serve};
pub use staging::Staging;

use ferrule_transfer::{Error, Kind};

fn convert(error: ferrule_cuda_dl::Error) -> Error {
    match error {
        ferrule_cuda_dl::Error::Unavailable(why) => Error::new(Kind::Unavailable, why),
        ferrule_cuda_dl::Error::Failed(why) => Error::new(Kind::Failed, why),
    }
}
