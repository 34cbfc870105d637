//! What a reader knows of a buffer, and one range of a transfer.

#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::Arc;

use crate::{Error, Kind, Layout, Location, Memory, Result};

/// A buffer's capability: whoever has it may use the buffer, and nobody can guess it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(pub [u8; 16]);

/// A process that owns buffers, and how to reach it.
pub struct Owner {
    pub id: u128,
    pub host: String,
    pub pid: i32,
    /// The descriptor of its lease table, in its own process.
    pub table: Option<i32>,
    pub address: SocketAddr,
    /// Its CURVE public key, if it encrypts.
    pub server_key: Option<String>,
}

impl Owner {
    pub fn is_this_process(&self) -> bool {
        self.id == crate::process_id()
    }

    pub(crate) fn lost(&self, why: &str) -> Error {
        Error::new(
            Kind::OwnerLost,
            format!(
                "The buffer's owner (pid {} at {}) is lost: {why}. A buffer lasts only as long \
                 as the process that made it.",
                self.pid, self.address
            ),
        )
    }

    /// For a failed connection. Beyond loopback, `other_cause` looks just like the owner's death.
    pub(crate) fn unreachable(&self, why: &str, other_cause: &str) -> Error {
        if self.address.ip().is_loopback() {
            return self.lost(why);
        }
        Error::new(
            Kind::OwnerLost,
            format!(
                "The buffer's owner (pid {} at {}) cannot be reached: {why}. Either its process \
                 has ended, and the buffer with it, or {other_cause}.",
                self.pid, self.address
            ),
        )
    }
}

/// A buffer as its handle describes it. The owner trusts none of this but the key.
pub struct Remote {
    pub owner: Arc<Owner>,
    pub key: Key,
    /// Its place in the owner's lease table.
    pub slot: usize,
    pub len: usize,
    pub writable: bool,
    pub on_device: bool,
    /// The allocation that holds it, if peers on its host can map it.
    pub location: Option<Location>,
}

/// Which way an [`Item`] moves its bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// From the buffer into local memory.
    Read,
    /// From local memory into the buffer.
    Write,
}

/// A block of local memory, paired with an equally long block of a buffer.
///
/// Backends copy through raw addresses, so the fields are private: every item has passed the
/// checks of [`Item::new`].
#[derive(Clone)]
pub struct Item {
    write: bool,
    remote: Arc<Remote>,
    remote_layout: Layout,
    local: Memory,
    local_layout: Layout,
}

impl Item {
    /// Fails if the blocks differ in length, if either leaves its memory, or if the destination
    /// is read-only.
    pub fn new(
        direction: Direction,
        remote: Arc<Remote>,
        remote_layout: Layout,
        local: Memory,
        local_layout: Layout,
    ) -> Result<Self> {
        let write = direction == Direction::Write;
        let item = Self {
            write,
            remote,
            remote_layout,
            local,
            local_layout,
        };
        item.check().map(|()| item)
    }

    pub fn is_write(&self) -> bool {
        self.write
    }

    pub fn remote(&self) -> &Arc<Remote> {
        &self.remote
    }

    pub fn remote_layout(&self) -> &Layout {
        &self.remote_layout
    }

    pub fn local(&self) -> &Memory {
        &self.local
    }

    pub fn local_layout(&self) -> &Layout {
        &self.local_layout
    }

    fn check(&self) -> Result<()> {
        if self.write && !self.remote.writable {
            return Err(Error::read_only());
        }
        if !self.write && !self.local.is_writable() {
            let message = "The dst is read-only memory. Read into a writable copy of it.";
            return Err(Error::new(Kind::ReadOnly, message));
        }
        if self.remote_layout.len() != self.local_layout.len() {
            let (there, here) = (self.remote_layout.len(), self.local_layout.len());
            let side = if self.write { "src" } else { "dst" };
            let message = format!(
                "The remote block has {there} bytes, but the {side} has {here}. They must be equal."
            );
            return Err(Error::new(Kind::Range, message));
        }
        self.local_layout.check_within(self.local.len())?;
        self.remote_layout.check_within(self.remote.len)
    }

    pub fn len(&self) -> usize {
        self.local_layout.len()
    }

    pub fn is_empty(&self) -> bool {
        self.local_layout.is_empty()
    }

    /// Packs the local side, from position `start` on.
    pub fn gather(&self, start: usize, into: &mut [u8]) -> Result<()> {
        self.local.gather(&self.local_layout, start, into)
    }

    /// Unpacks into the local side, from position `start` on.
    pub fn scatter(&self, start: usize, from: &[u8]) -> Result<()> {
        self.local.scatter(&self.local_layout, start, from)
    }

    /// The local address, remote offset and size of each run that is contiguous on both sides.
    pub fn spans(&self, start: usize, len: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        let (mut heres, mut theres) = (
            self.local_layout.runs(start, len),
            self.remote_layout.runs(start, len),
        );
        let (mut here, mut there) = ((0, 0), (0, 0));
        std::iter::from_fn(move || {
            if here.1 == 0 {
                here = heres.next()?;
            }
            if there.1 == 0 {
                there = theres.next()?;
            }
            let len = here.1.min(there.1);
            let span = (self.local.address() + here.0, there.0, len);
            (here, there) = ((here.0 + len, here.1 - len), (there.0 + len, there.1 - len));
            Some(span)
        })
    }
}
