//! What a reader knows of a buffer, and one range of a transfer.

#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::Arc;

use crate::{Error, Kind, Layout, Memory, Result};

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
}

/// Moves the bytes of `here`, in `local`, to or from those of `there`, in `remote`.
#[derive(Clone)]
pub struct Item {
    pub write: bool,
    pub remote: Arc<Remote>,
    pub there: Layout,
    pub local: Memory,
    pub here: Layout,
}

impl Item {
    pub fn check(&self) -> Result<()> {
        if self.write && !self.remote.writable {
            return Err(Error::read_only());
        }
        if !self.write && !self.local.writable {
            let message = "The dst is read-only memory. Read into a writable copy of it.";
            return Err(Error::new(Kind::ReadOnly, message));
        }
        if self.there.len() != self.here.len() {
            let (there, here) = (self.there.len(), self.here.len());
            let side = if self.write { "src" } else { "dst" };
            let message = format!(
                "The remote block has {there} bytes, but the {side} has {here}. They must be equal."
            );
            return Err(Error::new(Kind::Range, message));
        }
        self.here.check_within(self.local.len)?;
        self.there.check_within(self.remote.len)
    }

    pub fn len(&self) -> usize {
        self.here.len()
    }

    pub fn is_empty(&self) -> bool {
        self.here.is_empty()
    }

    /// Packs the local side, from position `start` on.
    pub fn gather(&self, start: usize, into: &mut [u8]) -> Result<()> {
        self.local.gather(&self.here, start, into)
    }

    /// Unpacks into the local side, from position `start` on.
    pub fn scatter(&self, start: usize, from: &[u8]) -> Result<()> {
        self.local.scatter(&self.here, start, from)
    }

    /// The local address, remote offset and size of each run that is contiguous on both sides.
    pub fn spans(&self, start: usize, len: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        let (mut heres, mut theres) = (self.here.runs(start, len), self.there.runs(start, len));
        let (mut here, mut there) = ((0, 0), (0, 0));
        std::iter::from_fn(move || {
            if here.1 == 0 {
                here = heres.next()?;
            }
            if there.1 == 0 {
                there = theres.next()?;
            }
            let len = here.1.min(there.1);
            let span = (self.local.address + here.0, there.0, len);
            (here, there) = ((here.0 + len, here.1 - len), (there.0 + len, there.1 - len));
            Some(span)
        })
    }
}
