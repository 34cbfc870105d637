//! From cuda.h. Functions go by their exported symbols, which its macros would add `_v2` to.

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Bytes<const N: usize>(pub [u8; N]);

types! {
    CUresult = c_uint;
    CUdevice = c_int;
    CUdeviceptr = c_ulonglong;
    CUcontext = *mut c_void;
    CUstream = *mut c_void;
    CUevent = *mut c_void;
    CUdevice_attribute = c_uint;
    CUmemRangeHandleType = c_uint;
    CUipcMemHandle = Bytes<64>;
}

constants! {
    CUDA_SUCCESS: CUresult = 0;
    CUDA_ERROR_NOT_INITIALIZED: CUresult = 3;
    CUDA_ERROR_STUB_LIBRARY: CUresult = 34;
    CUDA_ERROR_NOT_READY: CUresult = 600;
    CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: CUdevice_attribute = 124;
    CU_EVENT_DISABLE_TIMING: c_uint = 2;
    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
    CU_MEMHOSTALLOC_PORTABLE: c_uint = 1;
    CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: CUmemRangeHandleType = 1;
    CU_STREAM_NON_BLOCKING: c_uint = 1;
}

functions! {
    fn cuInit(c_uint) -> CUresult;
    fn cuDriverGetVersion(*mut c_int) -> CUresult;
    fn cuGetErrorName(CUresult, *mut *const c_char) -> CUresult;
    fn cuGetErrorString(CUresult, *mut *const c_char) -> CUresult;
    fn cuDeviceGetCount(*mut c_int) -> CUresult;
    fn cuDeviceGet(*mut CUdevice, c_int) -> CUresult;
    fn cuDeviceGetName(*mut c_char, c_int, CUdevice) -> CUresult;
    fn cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice) -> CUresult;
    fn cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice) -> CUresult;
    fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> CUresult;
    fn cuCtxPushCurrent_v2(CUcontext) -> CUresult;
    fn cuCtxPopCurrent_v2(*mut CUcontext) -> CUresult;
    fn cuStreamCreate(*mut CUstream, c_uint) -> CUresult;
    fn cuStreamSynchronize(CUstream) -> CUresult;
    fn cuEventCreate(*mut CUevent, c_uint) -> CUresult;
    fn cuEventRecord(CUevent, CUstream) -> CUresult;
    fn cuEventQuery(CUevent) -> CUresult;
    fn cuEventDestroy_v2(CUevent) -> CUresult;
    fn cuMemHostAlloc(*mut *mut c_void, usize, c_uint) -> CUresult;
    fn cuMemFreeHost(*mut c_void) -> CUresult;
    fn cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream) -> CUresult;
    fn cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr) -> CUresult;
    fn cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr) -> CUresult;
    fn cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint) -> CUresult;
    fn cuIpcCloseMemHandle(CUdeviceptr) -> CUresult;
    optional fn cuMemGetHandleForAddressRange(
        *mut c_void, CUdeviceptr, usize, CUmemRangeHandleType, c_ulonglong
    ) -> CUresult;
}

pub fn declarations() -> super::Declarations {
    super::Declarations {
        functions: FUNCTIONS,
        values: [TYPES, CONSTANTS].concat(),
    }
}
