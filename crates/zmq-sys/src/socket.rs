//! Contexts and sockets.

use std::ffi::{CString, c_int, c_void};
use std::ptr::{NonNull, null};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Error, Message, Result, check, errno, ffi, text};

/// A context is never terminated: that would block an exiting process on its peers.
pub struct Context(NonNull<c_void>);

// SAFETY: libzmq's contexts are thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

#[derive(Clone, Copy)]
pub enum Kind {
    Pair = 0,
    Dealer = 5,
    Router = 6,
}

/// The socket options that take an `int`. Times are in milliseconds, keepalive's in seconds.
#[derive(Clone, Copy)]
pub enum Setting {
    Linger = 17,
    ReconnectInterval = 18,
    Backlog = 19,
    SendQueue = 23,
    ReceiveQueue = 24,
    ReceiveTimeout = 27,
    Keepalive = 34,
    KeepaliveCount = 35,
    KeepaliveIdle = 36,
    KeepaliveInterval = 37,
    Ipv6 = 42,
    HandshakeTimeout = 66,
    ConnectTimeout = 79,
    RetransmitTimeout = 80,
}

impl Context {
    pub fn new(io_threads: c_int, max_sockets: c_int) -> Result<Self> {
        let raw = NonNull::new(ffi::guarded_zmq_ctx_new()).ok_or_else(Error::last)?;
        for (option, value) in [
            (ffi::IO_THREADS, io_threads),
            (ffi::MAX_SOCKETS, max_sockets),
        ] {
            // SAFETY: the context is live.
            check(unsafe { ffi::guarded_zmq_ctx_set(raw.as_ptr(), option, value) })?;
        }
        Ok(Self(raw))
    }

    /// A socket that discards its unsent messages when dropped.
    pub fn socket(&self, kind: Kind) -> Result<Socket> {
        // SAFETY: the context is live.
        let raw = unsafe { ffi::guarded_zmq_socket(self.0.as_ptr(), kind as c_int) };
        let socket = Socket(NonNull::new(raw).ok_or_else(Error::last)?);
        socket.set(Setting::Linger, 0)?;
        Ok(socket)
    }

    /// Makes libzmq throw `std::length_error`, to show that the guard catches it.
    pub fn provoke_exception(&self) -> Result<()> {
        let socket = self.socket(Kind::Router)?;
        let value = c"".as_ptr().cast();
        // SAFETY: std::string rejects this length before it reads a byte.
        check(unsafe {
            ffi::guarded_zmq_setsockopt(socket.raw(), ffi::CONNECT_ROUTING_ID, value, usize::MAX)
        })
    }
}

/// CURVE keys, in Z85 text.
pub struct KeyPair {
    pub public: String,
    secret: String,
}

impl KeyPair {
    pub fn generate() -> Result<Self> {
        let (mut public, mut secret) = ([0; 41], [0; 41]);
        // SAFETY: each array has room for 40 characters and a terminator.
        check(unsafe { ffi::zmq_curve_keypair(public.as_mut_ptr(), secret.as_mut_ptr()) })?;
        Ok(Self {
            public: text(public.as_ptr()),
            secret: text(secret.as_ptr()),
        })
    }
}

pub struct Socket(NonNull<c_void>);

// SAFETY: a socket may move between threads; it is not Sync, so one uses it at a time.
unsafe impl Send for Socket {}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::from_code(libc::EINVAL))
}

impl Socket {
    fn raw(&self) -> *mut c_void {
        self.0.as_ptr()
    }

    fn set_bytes(&self, option: c_int, value: &[u8]) -> Result<()> {
        // SAFETY: the socket is live, and libzmq copies the value.
        check(unsafe {
            ffi::guarded_zmq_setsockopt(self.raw(), option, value.as_ptr().cast(), value.len())
        })
    }

    pub fn set(&self, setting: Setting, value: c_int) -> Result<()> {
        self.set_bytes(setting as c_int, &value.to_ne_bytes())
    }

    /// A peer that announces a larger frame is disconnected.
    pub fn limit_frames(&self, bytes: usize) -> Result<()> {
        self.set_bytes(ffi::MAXMSGSIZE, &(bytes as i64).to_ne_bytes())
    }

    /// libzmq wants a key's text with its terminator.
    fn set_key(&self, option: c_int, key: &str) -> Result<()> {
        self.set_bytes(option, c_string(key)?.as_bytes_with_nul())
    }

    pub fn encrypt_as_server(&self, keys: &KeyPair) -> Result<()> {
        self.set_bytes(ffi::CURVE_SERVER, &c_int::to_ne_bytes(1))?;
        self.set_key(ffi::CURVE_SECRETKEY, &keys.secret)
    }

    pub fn encrypt_as_client(&self, keys: &KeyPair, server: &str) -> Result<()> {
        self.set_key(ffi::CURVE_SERVERKEY, server)?;
        self.set_key(ffi::CURVE_PUBLICKEY, &keys.public)?;
        self.set_key(ffi::CURVE_SECRETKEY, &keys.secret)
    }

    /// Listens, and returns the address with any wildcard port filled in.
    pub fn bind(&self, address: &str) -> Result<String> {
        let address = c_string(address)?;
        let mut bound = [0; 256];
        let mut size = bound.len();
        // SAFETY: the socket is live, and `size` is the room in `bound`.
        unsafe {
            retry(|| ffi::guarded_zmq_bind(self.raw(), address.as_ptr()))?;
            check(ffi::guarded_zmq_getsockopt(
                self.raw(),
                ffi::LAST_ENDPOINT,
                bound.as_mut_ptr().cast(),
                &mut size,
            ))?;
        }
        Ok(text(bound.as_ptr()))
    }

    pub fn connect(&self, address: &str) -> Result<()> {
        let address = c_string(address)?;
        // SAFETY: the socket is live.
        retry(|| unsafe { ffi::guarded_zmq_connect(self.raw(), address.as_ptr()) })?;
        Ok(())
    }

    /// Queues a frame without blocking. False means that no peer can take it.
    pub fn send(&self, mut frame: Message, more: bool) -> Result<bool> {
        let flags = ffi::DONTWAIT | if more { ffi::SNDMORE } else { 0 };
        // SAFETY: socket and frame are live; a sent frame is left empty, and safe to close.
        retry(|| unsafe { ffi::guarded_zmq_msg_send(&mut frame.0, self.raw(), flags) })
    }

    /// The next frame, or None when the socket's `ReceiveTimeout` passes or a signal arrives.
    pub fn receive(&self) -> Result<Option<Message>> {
        let mut frame = Message::empty();
        // SAFETY: socket and frame are live.
        if unsafe { ffi::guarded_zmq_msg_recv(&mut frame.0, self.raw(), 0) } >= 0 {
            return Ok(Some(frame));
        }
        match errno() {
            libc::EAGAIN | libc::EINTR => Ok(None),
            code => Err(Error::from_code(code)),
        }
    }
}

/// Repeats a call that a signal interrupted. False means that it would block.
fn retry(mut call: impl FnMut() -> c_int) -> Result<bool> {
    while call() < 0 {
        match errno() {
            libc::EINTR => {}
            libc::EAGAIN => return Ok(false),
            code => return Err(Error::from_code(code)),
        }
    }
    Ok(true)
}

impl Drop for Socket {
    fn drop(&mut self) {
        // SAFETY: the socket is live, and is not used again.
        unsafe { ffi::guarded_zmq_close(self.raw()) };
    }
}

pub enum Ending {
    /// The connection was refused, or timed out.
    Unreachable,
    /// It was made, and then either end closed it.
    Closed,
    /// The kernel gave no socket to connect with.
    NoSocket,
}

/// A socket that connects once, and a monitor that reports the connection's end, which libzmq
/// otherwise hides.
pub struct Monitor {
    pub socket: Socket,
    events: Socket,
}

impl Monitor {
    const RETRIED: u16 = 0x0004;
    const CLOSED: u16 = 0x0080;
    const DISCONNECTED: u16 = 0x0200;

    pub fn new(context: &Context, socket: Socket) -> Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let name = format!(
            "inproc://monitor-{}",
            SERIAL.fetch_add(1, Ordering::Relaxed)
        );
        // With reconnection off, libzmq 4.3.4 reports nothing when `socket(2)` fails. So it stays
        // on, with a pause of twelve days.
        socket.set(Setting::ReconnectInterval, c_int::MAX / 2)?;
        let events = context.socket(Kind::Pair)?;
        events.set(Setting::ReceiveTimeout, 0)?;
        let monitor = Self { socket, events };
        let address = c_string(&name)?;
        let wanted = Self::RETRIED | Self::CLOSED | Self::DISCONNECTED;
        // SAFETY: the socket is live.
        retry(|| unsafe {
            ffi::guarded_zmq_socket_monitor(monitor.socket.raw(), address.as_ptr(), wanted.into())
        })?;
        monitor.events.connect(&name)?;
        Ok(monitor)
    }

    /// How the connection ended, if it has. Each ending is reported once.
    pub fn ended(&self) -> Result<Option<Ending>> {
        Ok(self.events.receive()?.map(|event| {
            if event.starts_with(&Self::CLOSED.to_ne_bytes()) {
                Ending::Unreachable
            } else if event.starts_with(&Self::RETRIED.to_ne_bytes()) {
                Ending::NoSocket
            } else {
                Ending::Closed
            }
        }))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        // An event with nobody to receive it would block libzmq's I/O thread for ever.
        // SAFETY: the socket is live; a null address stops its monitor.
        unsafe { ffi::guarded_zmq_socket_monitor(self.socket.raw(), null(), 0) };
    }
}
