//! Framed messages between the processes of a job.
//!
//! Each process has one [`Node`]. A [`Conn`] joins a caller to one named [`Inbox`] of a node, and
//! carries requests one way and replies the other. A thread that waits for a frame reads the
//! socket itself, as an event loop does through a [`Collector`], so a round trip has no thread
//! hop. The node's own thread, the reactor, does the rest: it admits peers, writes what a full
//! socket refused, reads the replies that nobody is waiting for, and keeps the heartbeats.
//!
//! On one host a busy connection also gets rings in shared memory, which carry its small frames
//! while their reader is awake. Whoever sleeps on a socket closes its ring first.

#![forbid(unsafe_code)]

mod calls;
mod cipher;
mod collector;
mod conn;
mod frame;
mod handshake;
mod inbox;
mod node;
mod opening;
mod outbox;
mod poller;
mod pool;
mod reactor;
mod rings;
mod spin;
mod stream;

pub use calls::{Ticket, Waited};
pub use cipher::{key_pair, seal_for, unseal};
pub use collector::{Collector, Expectation};
pub use conn::Conn;
pub use frame::{Decoder, Frame, Header, Kind};
pub use inbox::{Inbox, Received};
pub use node::Node;
pub use opening::{Hello, Secret, Target};
pub use outbox::SMALL;
pub use pool::Advice;
pub use spin::Spin;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic in one thread must not take every connection of the process with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes this process the parent of every descendant whose own parent dies.
pub fn adopt_orphans() -> std::io::Result<()> {
    Ok(rustix::process::set_child_subreaper(Some(
        rustix::process::getpid(),
    ))?)
}

/// An empty file that lives only in memory. Not every build of Python has `os.memfd_create`.
pub fn memory_file(name: &str) -> std::io::Result<std::os::fd::OwnedFd> {
    let fd = rustix::fs::memfd_create(name, rustix::fs::MemfdFlags::CLOEXEC)?;
    rustix::fs::fchmod(&fd, rustix::fs::Mode::RUSR)?;
    Ok(fd)
}
