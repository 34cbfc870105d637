//! From nccl.h.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::offset_of;

use super::cuda::Bytes;

/// The configuration as NCCL 2.14 had it. Later releases read `size` and `version`, and give
/// their newer fields the defaults.
#[repr(C)]
pub struct ncclConfig_t {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
}

types! {
    ncclResult_t = c_uint;
    ncclDataType_t = c_uint;
    ncclRedOp_t = c_uint;
    ncclComm_t = *mut c_void;
    cudaStream_t = *mut c_void;
    ncclUniqueId = Bytes<128>;
}

constants! {
    NCCL_API_MAGIC: c_uint = 0xcafe_beef;
    ncclSuccess: ncclResult_t = 0;
    ncclInProgress: ncclResult_t = 7;
    ncclSum: ncclRedOp_t = 0;
    ncclProd: ncclRedOp_t = 1;
    ncclMax: ncclRedOp_t = 2;
    ncclMin: ncclRedOp_t = 3;
    ncclAvg: ncclRedOp_t = 4;
    ncclInt8: ncclDataType_t = 0;
    ncclUint8: ncclDataType_t = 1;
    ncclInt32: ncclDataType_t = 2;
    ncclUint32: ncclDataType_t = 3;
    ncclInt64: ncclDataType_t = 4;
    ncclUint64: ncclDataType_t = 5;
    ncclFloat16: ncclDataType_t = 6;
    ncclFloat32: ncclDataType_t = 7;
    ncclFloat64: ncclDataType_t = 8;
    ncclBfloat16: ncclDataType_t = 9;
    ncclFloat8e4m3: ncclDataType_t = 10;
    ncclFloat8e5m2: ncclDataType_t = 11;
}

functions! {
    fn ncclGetVersion(*mut c_int) -> ncclResult_t;
    fn ncclGetErrorString(ncclResult_t) -> *const c_char;
    fn ncclGetLastError(ncclComm_t) -> *const c_char;
    fn ncclGetUniqueId(*mut ncclUniqueId) -> ncclResult_t;
    fn ncclCommInitRankConfig(
        *mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut ncclConfig_t
    ) -> ncclResult_t;
    fn ncclCommGetAsyncError(ncclComm_t, *mut ncclResult_t) -> ncclResult_t;
    fn ncclCommAbort(ncclComm_t) -> ncclResult_t;
    fn ncclGroupStart() -> ncclResult_t;
    fn ncclGroupEnd() -> ncclResult_t;
    fn ncclBroadcast(
        *const c_void, *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t
    ) -> ncclResult_t;
    fn ncclAllReduce(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t
    ) -> ncclResult_t;
    fn ncclAllGather(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, cudaStream_t
    ) -> ncclResult_t;
    fn ncclSend(
        *const c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t
    ) -> ncclResult_t;
    fn ncclRecv(
        *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t
    ) -> ncclResult_t;
}

macro_rules! offsets {
    ($($field:ident),*) => {
        &[$((
            concat!("offsetof(ncclConfig_t, ", stringify!($field), ")"),
            offset_of!(ncclConfig_t, $field) as i64,
        )),*]
    };
}

pub fn declarations() -> super::Declarations {
    super::Declarations {
        functions: FUNCTIONS,
        values: [TYPES, CONSTANTS, offsets!(size, magic, version, blocking)].concat(),
    }
}
