//! The `tcp` backend, over ZMQ. Its connections also carry drops, and other backends' set-up.
//!
//! libzmq runs both ends under CURVE, and the reader's end of a transfer on several connections.
//! Everything else goes through `zmtp/`, which speaks the same protocol with no I/O threads.

mod connection;
pub mod control;
mod exchange;
mod fork;
#[cfg(test)]
mod fuzz;
mod handler;
mod link;
mod server;
mod spin;
mod wire;
mod zero_copy;
mod zmtp;

use std::io;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::time::Duration;

use ferrule_zmq_sys::{self as zmq, Setting};

use crate::chunks::{MAX_PIECES, is_small};
use crate::error::no_descriptor;
use crate::{Attempt, Context, Error, Item, Kind, PerProcess, Result, Transport, lock, scheduler};
use connection::{Connection, ask, retry_if_closed};
use exchange::{CHUNK, Exchange};
pub use fork::close_inherited;
use link::Driver;
pub use server::listen;
use wire::Request;

/// Up to this size, a transfer's time is mostly its round trip.
const SMALL: usize = 32 << 10;
/// A connection is worth opening for this many bytes.
const BYTES_PER_STREAM: usize = 8 << 20;

static PEER_TIMEOUT_MS: AtomicI32 = AtomicI32::new(10_000);

/// How long a peer's kernel may stay silent before new connections count it as lost.
pub fn set_peer_timeout(timeout: Duration) {
    PEER_TIMEOUT_MS.store(
        timeout.as_millis().clamp(1, i32::MAX as u128) as i32,
        Ordering::Relaxed,
    );
}

fn peer_timeout() -> Duration {
    Duration::from_millis(PEER_TIMEOUT_MS.load(Ordering::Relaxed) as u64)
}

/// How long a connection is quiet before the kernel starts to probe it.
fn keepalive_idle(peer_timeout: Duration) -> Duration {
    Duration::from_secs((peer_timeout.as_secs() / 2).clamp(1, 3600))
}

/// A stream keeps two cores busy at each end: one in the kernel or in CURVE, and one copying.
pub fn default_streams() -> usize {
    (std::thread::available_parallelism().map_or(1, usize::from) / 2).clamp(1, 4)
}

impl From<zmq::Error> for Error {
    fn from(error: zmq::Error) -> Self {
        match error.code {
            libc::EMFILE => no_descriptor("make a ZMQ socket"),
            _ => Self::new(Kind::Failed, format!("ZMQ failed: {error}.")),
        }
    }
}

/// Each frame that is received is allocated. glibc would hand the freed ones back to the kernel
/// and fault them in again, which doubles a transfer's time, until it has seen a block of this
/// size freed: that raises its thresholds. The block is never touched.
fn keep_freed_frames() {
    static RAISED: AtomicBool = AtomicBool::new(false);
    if !RAISED.swap(true, Ordering::Relaxed) {
        drop(std::hint::black_box(Vec::<u8>::with_capacity(16 << 20)));
    }
}

/// The process's ZMQ context. A failure is not kept: descriptors may be free by the next call.
fn context() -> Result<&'static zmq::Context> {
    static CONTEXT: PerProcess<Mutex<Option<&'static zmq::Context>>> = PerProcess::new();
    let mut known = lock(CONTEXT.get(Mutex::default));
    if let Some(context) = *known {
        return Ok(context);
    }
    // libzmq aborts the process if one of its threads gets no epoll descriptor. Each needs two.
    let threads = default_streams();
    let room: io::Result<Vec<_>> = (0..threads + 4).map(|_| io::pipe()).collect();
    drop(room.map_err(|_| no_descriptor("start ZMQ"))?);
    keep_freed_frames();
    let context = zmq::Context::new(threads as i32, 32_000)?;
    Ok(known.insert(Box::leak(Box::new(context))))
}

/// For tests: shows that a C++ exception in libzmq becomes an error.
#[doc(hidden)]
pub fn provoke_exception() -> Result<()> {
    Ok(context()?.provoke_exception()?)
}

fn new_socket(kind: zmq::Kind, address: SocketAddr) -> Result<zmq::Socket> {
    let socket = context()?.socket(kind)?;
    let timeout = PEER_TIMEOUT_MS.load(Ordering::Relaxed);
    socket.limit_frames(wire::MAX_FRAME)?;
    // A busy or stopped peer's kernel answers keepalive probes. Such a peer is lost only if data
    // waits for it all that time, which the kernel counts as it does a retransmission.
    for (setting, value) in [
        (Setting::Ipv6, address.is_ipv6().into()),
        (Setting::Keepalive, 1),
        (
            Setting::KeepaliveIdle,
            keepalive_idle(peer_timeout()).as_secs() as i32,
        ),
        (Setting::KeepaliveInterval, 1),
        (Setting::KeepaliveCount, fork::KEEPALIVE_MARK),
        (Setting::RetransmitTimeout, timeout),
        (Setting::ConnectTimeout, timeout),
    ] {
        socket.set(setting, value)?;
    }
    if matches!(kind, zmq::Kind::Dealer) {
        socket.set(Setting::HandshakeTimeout, 0)?;
    }
    Ok(socket)
}

pub struct Tcp {
    /// The most connections for one transfer.
    pub streams: usize,
}

fn exchange(items: &[Item], streams: usize, context: &Context) -> Result<()> {
    let owner = &items[0].remote().owner;
    let driver = Driver::new(owner, streams);
    let connections = (0..streams).map(|_| Connection::get(owner, driver, context));
    Exchange::new(connections.collect::<Result<_>>()?).finish(items, context)
}

impl Transport for Tcp {
    fn run(&self, items: &[Item], context: &Context) -> Result<()> {
        let owner = &items[0].remote().owner;
        let bytes = items.iter().map(Item::len).fold(0, usize::saturating_add);
        let groups = || items.chunk_by(|a, b| a.remote().key == b.remote().key);
        if (bytes > CHUNK || items.len() > MAX_PIECES) && groups().nth(1).is_some() {
            // The owner checks a chunk at a time. A dropped buffer late in a batch must be found
            // before the others change anything.
            let checks: Vec<_> = groups()
                .map(|group| exchange::range(&group[0], 0, 0))
                .collect();
            for checks in checks.chunks(MAX_PIECES) {
                ask(owner, &Request::Move(checks.to_vec()), &[], context)?;
            }
        }
        let streams = (bytes / BYTES_PER_STREAM).min(self.streams).max(1);
        let attempt = || exchange(items, streams, context);
        retry_if_closed(owner, attempt(), attempt)
    }

    fn try_now(&self, items: &[Item]) -> Attempt {
        let owner = &items[0].remote().owner;
        let driver = Driver::new(owner, 1);
        // One run that needs no packing takes little more than the kernel's copy.
        let one_run = matches!(items, [item] if item.local_layout().is_contiguous());
        let most = if one_run && driver == Driver::Caller {
            CHUNK
        } else {
            SMALL
        };
        let suits = is_small(items, most) && scheduler::is_idle(owner.id);
        let Some(connection) = suits.then(|| Connection::ready(owner, driver)).flatten() else {
            return Attempt::Declined;
        };
        let mut begun = Exchange::new(vec![connection]);
        match begun.try_finish(items) {
            Ok(false) => Attempt::Begun(Box::new(|items, context| {
                let again = || exchange(items, 1, context);
                retry_if_closed(
                    &items[0].remote().owner,
                    begun.finish(items, context),
                    again,
                )
            })),
            outcome => Attempt::Done(outcome.map(drop)),
        }
    }
}
