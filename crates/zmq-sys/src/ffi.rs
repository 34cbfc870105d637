//! Declarations from `zmq.h`, and the guarded forms in `guard.cpp`.

use std::ffi::{c_char, c_int, c_void};

pub const THROWN: c_int = 156_384_712 + 1000;

pub const IO_THREADS: c_int = 1;
pub const MAX_SOCKETS: c_int = 2;
pub const DONTWAIT: c_int = 1;
pub const SNDMORE: c_int = 2;
pub const MAXMSGSIZE: c_int = 22;
pub const LAST_ENDPOINT: c_int = 32;
pub const CURVE_SERVER: c_int = 47;
pub const CURVE_PUBLICKEY: c_int = 48;
pub const CURVE_SECRETKEY: c_int = 49;
pub const CURVE_SERVERKEY: c_int = 50;
pub const CONNECT_ROUTING_ID: c_int = 61;

#[repr(C, align(8))]
pub struct Message(pub [u8; 64]);

type Free = unsafe extern "C" fn(data: *mut c_void, hint: *mut c_void);

unsafe extern "C" {
    pub safe fn guarded_exception_text() -> *const c_char;
    pub safe fn guarded_libcxx_version() -> u32;
    pub safe fn guarded_zmq_ctx_new() -> *mut c_void;
    pub fn guarded_zmq_ctx_set(context: *mut c_void, option: c_int, value: c_int) -> c_int;
    pub fn guarded_zmq_socket(context: *mut c_void, kind: c_int) -> *mut c_void;
    pub fn guarded_zmq_close(socket: *mut c_void) -> c_int;
    pub fn guarded_zmq_setsockopt(
        socket: *mut c_void,
        option: c_int,
        value: *const c_void,
        size: usize,
    ) -> c_int;
    pub fn guarded_zmq_getsockopt(
        socket: *mut c_void,
        option: c_int,
        value: *mut c_void,
        size: *mut usize,
    ) -> c_int;
    pub fn guarded_zmq_bind(socket: *mut c_void, address: *const c_char) -> c_int;
    pub fn guarded_zmq_connect(socket: *mut c_void, address: *const c_char) -> c_int;
    pub fn guarded_zmq_socket_monitor(
        socket: *mut c_void,
        address: *const c_char,
        events: c_int,
    ) -> c_int;
    pub fn guarded_zmq_msg_send(message: *mut Message, socket: *mut c_void, flags: c_int) -> c_int;
    pub fn guarded_zmq_msg_recv(message: *mut Message, socket: *mut c_void, flags: c_int) -> c_int;

    pub safe fn zmq_version(major: &mut c_int, minor: &mut c_int, patch: &mut c_int);
    pub safe fn zmq_strerror(code: c_int) -> *const c_char;
    pub safe fn sodium_version_string() -> *const c_char;
    pub fn zmq_curve_keypair(public: *mut c_char, secret: *mut c_char) -> c_int;

    pub fn zmq_msg_init(message: *mut Message) -> c_int;
    pub fn zmq_msg_init_size(message: *mut Message, size: usize) -> c_int;
    pub fn zmq_msg_init_data(
        message: *mut Message,
        data: *mut c_void,
        size: usize,
        free: Free,
        hint: *mut c_void,
    ) -> c_int;
    pub fn zmq_msg_close(message: *mut Message) -> c_int;
    pub fn zmq_msg_data(message: *mut Message) -> *mut c_void;
    pub fn zmq_msg_size(message: *const Message) -> usize;
    pub fn zmq_msg_more(message: *const Message) -> c_int;
}
