//! The declarations of shim.c, and the functions of libibverbs that take only opaque pointers.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::ptr::NonNull;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub ports: u32,
    pub queue_depth: u32,
    /// How many RDMA READs a queue pair may have outstanding, and how many it can answer at once.
    pub reads_issued: u32,
    pub reads_served: u32,
    /// Non-zero for InfiniBand and RoCE; zero for iWARP, EFA and usNIC.
    pub infiniband_transport: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Port {
    pub active: u32,
    pub ethernet: u32,
    pub needs_grh: u32,
    pub lid: u32,
    /// An `ibv_mtu`: 1 is 256 bytes, and each step doubles it.
    pub mtu: u32,
    pub max_message: u32,
    /// The length of the GID table.
    pub gids: u32,
    /// The length of the table of partition keys.
    pub pkeys: u32,
}

/// The route from a queue pair to its peer. `gid` and `lid` are the peer's.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Path {
    pub gid: [u8; 16],
    pub port: u32,
    pub gid_index: u32,
    pub global: u32,
    pub lid: u32,
    pub mtu: u32,
    pub traffic_class: u32,
    pub service_level: u32,
    pub pkey_index: u32,
    /// A request is tried seven times, each for 4.096 µs times 2 to this power.
    pub timeout: u32,
    pub peer_number: u32,
    pub peer_sequence: u32,
    pub sequence: u32,
    pub reads_issued: u32,
    pub reads_served: u32,
}

/// One RDMA READ or WRITE. One of no bytes needs no keys.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub local: u64,
    pub remote: u64,
    pub len: u32,
    pub lkey: u32,
    pub rkey: u32,
    pub write: u32,
}

type Raw = *mut c_void;

unsafe extern "C" {
    pub fn ibv_free_device_list(list: *mut Raw);
    pub fn ibv_get_device_name(device: Raw) -> *const c_char;
    pub fn ibv_open_device(device: Raw) -> Raw;
    pub fn ibv_close_device(context: Raw) -> c_int;
    pub fn ibv_alloc_pd(context: Raw) -> Raw;
    pub fn ibv_dealloc_pd(pd: Raw) -> c_int;
    pub fn ibv_dereg_mr(mr: Raw) -> c_int;

    pub fn fv_provider(index: usize) -> *const c_char;
    pub fn fv_devices() -> *mut Raw;
    pub fn fv_limits(context: Raw, out: *mut Limits) -> c_int;
    pub fn fv_port(context: Raw, number: u8, out: *mut Port) -> c_int;
    pub fn fv_gid(context: Raw, port: u32, index: u32, gid: *mut u8, roce_v2: *mut u32) -> c_int;
    pub fn fv_pkey(context: Raw, port: u8, index: u16) -> u16;
    pub fn fv_register(
        pd: Raw,
        fd: c_int,
        start: u64,
        len: usize,
        iova: u64,
        writable: c_int,
        remote: c_int,
        relaxed: c_int,
        lkey: *mut u32,
        rkey: *mut u32,
    ) -> Raw;
    pub fn fv_queue_create(pd: Raw, depth: u32, sleeps: c_int, number: *mut u32) -> Raw;
    pub fn fv_queue_destroy(queue: Raw) -> c_int;
    pub fn fv_connect(queue: Raw, path: *const Path) -> c_int;
    pub fn fv_post(queue: Raw, requests: *const Request, count: usize) -> c_int;
    pub fn fv_poll(queue: Raw, failure: *mut *const c_char) -> c_int;
    pub fn fv_wait(queue: Raw, milliseconds: c_int, failure: *mut *const c_char) -> c_int;
}

/// A live object of libibverbs.
pub struct Handle(NonNull<c_void>);

// SAFETY: libibverbs' objects may be used from any thread, and its calls lock for themselves.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// Takes the result of a call that gives null and sets errno when it fails.
    pub fn new(raw: Raw) -> io::Result<Self> {
        NonNull::new(raw)
            .map(Self)
            .ok_or_else(io::Error::last_os_error)
    }

    pub fn raw(&self) -> Raw {
        self.0.as_ptr()
    }
}

pub fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        // Some providers return -1 and set errno.
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}
