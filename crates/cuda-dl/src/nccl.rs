//! Loading libnccl.

use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::api::cuda::Bytes;
use crate::api::nccl::{Api, ncclInProgress, ncclResult_t, ncclSuccess};
use crate::library::{Library, file_of, text};
use crate::{Error, Result};

const SONAME: &str = "libnccl.so.2";

pub struct Nccl {
    pub(crate) api: Api,
}

/// The copy that the process has already loaded, or else the first of `candidates` (paths or
/// sonames) that loads. Two copies in one process would each claim the GPUs' resources.
/// A failure is not remembered.
pub fn nccl(candidates: &[String]) -> Result<&'static Nccl> {
    static NCCL: OnceLock<Nccl> = OnceLock::new();
    if let Some(nccl) = NCCL.get() {
        return Ok(nccl);
    }
    let mut causes = Vec::new();
    let try_open = |name: &String| Library::open(name).map_err(|cause| causes.push(cause)).ok();
    let library = Library::adopt(SONAME).or_else(|| candidates.iter().find_map(try_open));
    let library = library.ok_or_else(|| {
        Error::Unavailable(format!(
            "NCCL cannot be loaded ({}). Install a CUDA build of torch or `pip install \
             nvidia-nccl-cu12`, or set FERRULE_NCCL_LIBRARY to the path of {SONAME}.",
            causes.join("; ")
        ))
    })?;
    let api = Api::bind(&library)?;
    Ok(NCCL.get_or_init(|| Nccl { api }))
}

impl Nccl {
    /// Whether the call has finished. One that is still in progress has not failed.
    pub(crate) fn check(&self, function: &str, code: ncclResult_t) -> Result<bool> {
        if code == ncclSuccess || code == ncclInProgress {
            return Ok(code == ncclSuccess);
        }
        // SAFETY: both give strings that live as long as the library; the second ignores its argument.
        let (meaning, detail) = unsafe {
            (
                text((self.api.ncclGetErrorString)(code)),
                text((self.api.ncclGetLastError)(null_mut())),
            )
        };
        let message = format!("{function} failed: {meaning}. {}", detail.trim());
        Err(Error::Failed(message.trim_end().into()))
    }

    pub fn path(&self) -> String {
        file_of(self.api.ncclGetVersion as *const _)
    }

    pub fn version(&self) -> Result<String> {
        let mut code = 0;
        // SAFETY: the result has room.
        self.check("ncclGetVersion", unsafe {
            (self.api.ncclGetVersion)(&raw mut code)
        })?;
        Ok(format!(
            "{}.{}.{}",
            code / 10000,
            code / 100 % 100,
            code % 100
        ))
    }

    /// Starts NCCL's rendezvous in this process, and gives its address.
    pub fn unique_id(&self) -> Result<[u8; 128]> {
        let mut id = Bytes([0; 128]);
        // SAFETY: the result has room.
        self.check("ncclGetUniqueId", unsafe {
            (self.api.ncclGetUniqueId)(&raw mut id)
        })?;
        Ok(id.0)
    }
}
