//! From cuda.h. Functions go by their exported symbols, which its macros would add `_v2` to.

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};
use std::mem::offset_of;

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Bytes<const N: usize>(pub [u8; N]);

/// `CUDA_MEMCPY2D`, whose source and destination have the same seven fields.
#[repr(C)]
#[derive(Default)]
pub struct Copy2d {
    pub src: Side,
    pub dst: Side,
    pub WidthInBytes: usize,
    pub Height: usize,
}

#[repr(C)]
#[derive(Default)]
pub struct Side {
    pub XInBytes: usize,
    pub Y: usize,
    pub MemoryType: CUmemorytype,
    pub Host: usize,
    pub Device: CUdeviceptr,
    pub Array: usize,
    pub Pitch: usize,
}

/// `CUmemAccessDesc`, with its `location` laid out flat.
#[repr(C)]
pub struct AccessDesc {
    pub location_type: c_uint,
    pub location_id: c_int,
    pub flags: c_uint,
}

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
    CUmemorytype = c_uint;
    CUpointer_attribute = c_uint;
    CUmemAllocationHandleType = c_uint;
    CUmemGenericAllocationHandle = c_ulonglong;
    CUDA_MEMCPY2D = Copy2d;
    CUmemAccessDesc = AccessDesc;
}

constants! {
    CUDA_SUCCESS: CUresult = 0;
    CUDA_ERROR_INVALID_VALUE: CUresult = 1;
    CUDA_ERROR_NOT_INITIALIZED: CUresult = 3;
    CUDA_ERROR_STUB_LIBRARY: CUresult = 34;
    CUDA_ERROR_NOT_READY: CUresult = 600;
    CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: CUdevice_attribute = 124;
    CU_EVENT_DISABLE_TIMING: c_uint = 2;
    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
    CU_MEMHOSTALLOC_PORTABLE: c_uint = 1;
    CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: CUmemRangeHandleType = 1;
    CU_MEMORYTYPE_UNIFIED: CUmemorytype = 4;
    CU_MEM_ACCESS_FLAGS_PROT_READWRITE: c_uint = 3;
    CU_MEM_HANDLE_TYPE_FABRIC: CUmemAllocationHandleType = 8;
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: CUmemAllocationHandleType = 1;
    CU_MEM_LOCATION_TYPE_DEVICE: c_uint = 1;
    CU_POINTER_ATTRIBUTE_BUFFER_ID: CUpointer_attribute = 7;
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
    fn cuDevicePrimaryCtxGetState(CUdevice, *mut c_uint, *mut c_int) -> CUresult;
    fn cuCtxPushCurrent_v2(CUcontext) -> CUresult;
    fn cuCtxPopCurrent_v2(*mut CUcontext) -> CUresult;
    fn cuStreamCreate(*mut CUstream, c_uint) -> CUresult;
    fn cuStreamSynchronize(CUstream) -> CUresult;
    fn cuEventCreate(*mut CUevent, c_uint) -> CUresult;
    fn cuEventRecord(CUevent, CUstream) -> CUresult;
    fn cuEventQuery(CUevent) -> CUresult;
    fn cuEventSynchronize(CUevent) -> CUresult;
    fn cuEventDestroy_v2(CUevent) -> CUresult;
    fn cuMemHostAlloc(*mut *mut c_void, usize, c_uint) -> CUresult;
    fn cuMemFreeHost(*mut c_void) -> CUresult;
    fn cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream) -> CUresult;
    fn cuMemcpy2DAsync_v2(*const CUDA_MEMCPY2D, CUstream) -> CUresult;
    fn cuMemAlloc_v2(*mut CUdeviceptr, usize) -> CUresult;
    fn cuMemFree_v2(CUdeviceptr) -> CUresult;
    fn cuPointerGetAttribute(*mut c_void, CUpointer_attribute, CUdeviceptr) -> CUresult;
    fn cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr) -> CUresult;
    fn cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr) -> CUresult;
    fn cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint) -> CUresult;
    fn cuIpcCloseMemHandle(CUdeviceptr) -> CUresult;
    fn cuMemRetainAllocationHandle(*mut CUmemGenericAllocationHandle, *mut c_void) -> CUresult;
    fn cuMemRelease(CUmemGenericAllocationHandle) -> CUresult;
    fn cuMemExportToShareableHandle(
        *mut c_void, CUmemGenericAllocationHandle, CUmemAllocationHandleType, c_ulonglong
    ) -> CUresult;
    fn cuMemImportFromShareableHandle(
        *mut CUmemGenericAllocationHandle, *mut c_void, CUmemAllocationHandleType
    ) -> CUresult;
    fn cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, c_ulonglong) -> CUresult;
    fn cuMemAddressFree(CUdeviceptr, usize) -> CUresult;
    fn cuMemMap(CUdeviceptr, usize, usize, CUmemGenericAllocationHandle, c_ulonglong) -> CUresult;
    fn cuMemUnmap(CUdeviceptr, usize) -> CUresult;
    fn cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize) -> CUresult;
    optional fn cuMemGetHandleForAddressRange(
        *mut c_void, CUdeviceptr, usize, CUmemRangeHandleType, c_ulonglong
    ) -> CUresult;
}

/// Each field as C names it, and as it is declared here.
macro_rules! offsets {
    ($type:ident: $($c:literal = $($field:ident).+),*) => {
        &[$((
            concat!("offsetof(", stringify!($type), ", ", $c, ")"),
            offset_of!($type, $($field).+) as i64,
        )),*]
    };
}

const COPY_FIELDS: &[(&str, i64)] = offsets!(CUDA_MEMCPY2D:
    "srcMemoryType" = src.MemoryType, "srcDevice" = src.Device, "srcPitch" = src.Pitch,
    "dstMemoryType" = dst.MemoryType, "dstDevice" = dst.Device, "dstPitch" = dst.Pitch,
    "WidthInBytes" = WidthInBytes, "Height" = Height
);
const ACCESS_FIELDS: &[(&str, i64)] = offsets!(CUmemAccessDesc:
    "location.type" = location_type, "location.id" = location_id, "flags" = flags
);

pub fn declarations() -> super::Declarations {
    super::Declarations {
        functions: FUNCTIONS,
        values: [
            TYPES,
            CONSTANTS,
            COPY_FIELDS,
            ACCESS_FIELDS,
            &[("sizeof(CUmemFabricHandle)", 64)],
        ]
        .concat(),
    }
}
