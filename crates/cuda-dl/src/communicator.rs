//! One rank of an NCCL communicator.
//!
//! It is non-blocking: a blocking one waits for ever on a peer that died, and cannot be aborted
//! meanwhile. So after `join` and after `start`, the caller polls `idle` before the next call.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use crate::api::cuda::Bytes;
use crate::api::nccl::*;
use crate::{Error, Gpu, Nccl, Result};

/// The layout of `ncclConfig_t` that is declared.
const CONFIG_VERSION: u32 = 21400;

/// An operation on GPU memory. Those that only move data count bytes, so they serve any dtype.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    Broadcast {
        data: usize,
        len: usize,
        root: i32,
    },
    AllGather {
        into: usize,
        from: usize,
        len: usize,
    },
    Send {
        data: usize,
        len: usize,
        peer: i32,
    },
    Receive {
        data: usize,
        len: usize,
        peer: i32,
    },
    AllReduce {
        data: usize,
        count: usize,
        dtype: ncclDataType_t,
        op: ncclRedOp_t,
    },
}

impl Call {
    /// A reduction over `count` elements of a dtype that torch names so, if NCCL has one.
    pub fn all_reduce(data: usize, count: usize, dtype: &str, op: &str) -> Option<Self> {
        let (dtype, op, parts) = match (dtype, op) {
            // Adding bytes would wrap round, and leave values that are not 0 or 1.
            ("bool", "sum" | "max") => ("uint8", "max", 1),
            ("bool", "prod" | "min") => ("uint8", "min", 1),
            ("complex32", "sum" | "avg") => ("float16", op, 2),
            ("complex64", "sum" | "avg") => ("float32", op, 2),
            ("complex128", "sum" | "avg") => ("float64", op, 2),
            _ => (dtype, op, 1),
        };
        let dtype = match dtype {
            "int8" => ncclInt8,
            "uint8" => ncclUint8,
            "int32" => ncclInt32,
            "uint32" => ncclUint32,
            "int64" => ncclInt64,
            "uint64" => ncclUint64,
            "float16" => ncclFloat16,
            "float32" => ncclFloat32,
            "float64" => ncclFloat64,
            "bfloat16" => ncclBfloat16,
            "float8_e4m3fn" => ncclFloat8e4m3,
            "float8_e5m2" => ncclFloat8e5m2,
            _ => return None,
        };
        let op = match op {
            "sum" => ncclSum,
            "prod" => ncclProd,
            "max" => ncclMax,
            "min" => ncclMin,
            "avg" => ncclAvg,
            _ => return None,
        };
        let count = count * parts;
        Some(Self::AllReduce {
            data,
            count,
            dtype,
            op,
        })
    }
}

/// Dropping it aborts whatever is outstanding, and frees it. Until it is `idle` again, only the
/// thread that called `join` or `start` may drop it: up to 2.18, NCCL's abort stops only the work
/// that the calling thread began.
pub struct Communicator {
    nccl: &'static Nccl,
    pub gpu: &'static Gpu,
    handle: usize,
    /// Where NCCL was told to put the handle. Releases 2.14 to 2.17 keep that address, and use it
    /// from their own thread until the communicator is ready or aborted.
    _slot: Box<AtomicPtr<c_void>>,
}

impl Communicator {
    pub fn join(
        nccl: &'static Nccl,
        gpu: &'static Gpu,
        id: [u8; 128],
        rank: i32,
        size: i32,
    ) -> Result<Self> {
        let _entered = gpu.enter()?;
        let mut config = ncclConfig_t {
            // Not `size_of`: NCCL copies this many bytes, and a newer field lies in the padding.
            size: offset_of!(ncclConfig_t, blocking) + size_of::<c_int>(),
            magic: NCCL_API_MAGIC,
            version: CONFIG_VERSION,
            blocking: 0,
        };
        let slot = Box::<AtomicPtr<c_void>>::default();
        // SAFETY: NCCL copies the configuration and sets the handle before it returns. The slot
        // lasts as long as the communicator.
        let code = unsafe {
            (nccl.api.ncclCommInitRankConfig)(slot.as_ptr(), size, Bytes(id), rank, &raw mut config)
        };
        // A call that fails may still give a communicator, which must then be aborted.
        let handle = slot.load(Relaxed) as usize;
        let made = (handle != 0).then(|| Self {
            nccl,
            gpu,
            handle,
            _slot: slot,
        });
        nccl.check("ncclCommInitRankConfig", code)?;
        made.ok_or_else(|| Error::Failed("NCCL made no communicator.".into()))
    }

    /// Whether NCCL has finished the last call's work on the host. A lost peer shows up here.
    pub fn idle(&mut self) -> Result<bool> {
        let mut state = ncclSuccess;
        // SAFETY: the communicator is live, and the result has room.
        let code =
            unsafe { (self.nccl.api.ncclCommGetAsyncError)(self.handle as _, &raw mut state) };
        self.nccl.check("ncclCommGetAsyncError", code)?;
        self.nccl.check("NCCL", state)
    }

    /// Starts `calls` as one group. They are on `stream` once the communicator is `idle`.
    ///
    /// # Safety
    /// `stream` must be 0 or a live stream of this GPU, and the calls' memory must stay valid
    /// until the stream has got past them or the communicator is dropped.
    pub unsafe fn start(&mut self, calls: &[Call], stream: usize) -> Result<()> {
        let _entered = self.gpu.enter()?;
        let (nccl, api) = (self.nccl, &self.nccl.api);
        let (comm, stream) = (self.handle as ncclComm_t, stream as cudaStream_t);
        let at = |address: usize| address as *mut c_void;
        // SAFETY: the caller's promise. The group is closed even if a call in it fails.
        unsafe {
            nccl.check("ncclGroupStart", (api.ncclGroupStart)())?;
            let queued = calls.iter().try_for_each(|call| {
                let (name, code) = match *call {
                    Call::Broadcast { data, len, root } => (
                        "ncclBroadcast",
                        (api.ncclBroadcast)(at(data), at(data), len, ncclUint8, root, comm, stream),
                    ),
                    Call::AllGather { into, from, len } => (
                        "ncclAllGather",
                        (api.ncclAllGather)(at(from), at(into), len, ncclUint8, comm, stream),
                    ),
                    Call::Send { data, len, peer } => (
                        "ncclSend",
                        (api.ncclSend)(at(data), len, ncclUint8, peer, comm, stream),
                    ),
                    Call::Receive { data, len, peer } => (
                        "ncclRecv",
                        (api.ncclRecv)(at(data), len, ncclUint8, peer, comm, stream),
                    ),
                    Call::AllReduce {
                        data,
                        count,
                        dtype,
                        op,
                    } => (
                        "ncclAllReduce",
                        (api.ncclAllReduce)(at(data), at(data), count, dtype, op, comm, stream),
                    ),
                };
                nccl.check(name, code).map(drop)
            });
            queued.and(nccl.check("ncclGroupEnd", (api.ncclGroupEnd)()).map(drop))
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // A forked child must leave the driver alone.
        if let Ok(_entered) = crate::driver().and_then(|_| self.gpu.enter()) {
            // SAFETY: the communicator is live, and this is its last use.
            unsafe { (self.nccl.api.ncclCommAbort)(self.handle as _) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reduction(dtype: &str, op: &str) -> Option<(usize, ncclDataType_t, ncclRedOp_t)> {
        match Call::all_reduce(0, 3, dtype, op)? {
            Call::AllReduce {
                count, dtype, op, ..
            } => Some((count, dtype, op)),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn dtypes_that_nccl_lacks_are_reduced_soundly_or_not_at_all() {
        assert_eq!(reduction("bool", "sum"), Some((3, ncclUint8, ncclMax)));
        assert_eq!(
            reduction("complex64", "avg"),
            Some((6, ncclFloat32, ncclAvg))
        );
        assert_eq!(reduction("complex64", "prod"), None);
        assert_eq!(reduction("bool", "avg"), None);
        assert_eq!(reduction("int16", "sum"), None);
    }
}
