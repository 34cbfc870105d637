//! The `local` backend: one copy between processes of a host. The kernel makes it, unless the
//! buffer lies in an allocation, which the reader maps.

mod mapped;
mod peer;

use std::sync::{Arc, OnceLock};

use crate::chunks::{Chunker, Piece, is_small};
use crate::lease_table::{Grant, Table, own_table};
use crate::{
    Attempt, Context, Error, Item, Key, Kind, Layout, Owner, Region, Remote, Result, Transport,
    registry,
};
use mapped::Mapped;
use peer::Peer;

/// The share of a copy that one thread takes at a time.
const CHUNK: usize = 1 << 20;
/// The kernel copies this much in about the time that a helper thread takes to wake.
const LEAST_CHUNK: usize = 256 << 10;
/// The chunks that are planned at a time.
const WAVE: usize = 1024;
/// Up to this size, waking a thread and being woken by it would add half to a copy's time.
const SMALL: usize = 1 << 20;
/// Local runs shorter than this are packed first: the kernel is slow to walk many ranges.
const SHORT_RUN: usize = 256;

/// The descriptor through which peers open this process's lease table.
pub fn table_descriptor() -> Result<i32> {
    own_table().map(Table::descriptor)
}

/// Finds out whether this process may copy `owner`'s memory, with no help from the owner.
/// Memory that is `mapped` needs no permission to trace.
pub fn connect(owner: &Arc<Owner>, mapped: bool) -> Result<()> {
    if owner.is_this_process() {
        return Ok(());
    }
    let peer = Peer::get(owner)?;
    if mapped { Ok(()) } else { peer.try_copying() }
}

/// Whether the kernel makes every copy between this buffer and contiguous host memory. Memory that
/// does not allow the copy then gives an error, and no fault.
pub fn is_copied_by_kernel(remote: &Remote) -> bool {
    remote.location.is_none() && !remote.owner.is_this_process()
}

/// Under Yama's `ptrace_scope=1`, lets `pid` and its descendants copy this process's memory, in
/// place of whichever process was named before.
pub fn admit(pid: u32) -> std::io::Result<()> {
    // SAFETY: it takes only numbers.
    match unsafe {
        libc::prctl(
            libc::PR_SET_PTRACER,
            libc::c_ulong::from(pid),
            0usize,
            0usize,
            0usize,
        )
    } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

enum Hold {
    Own { _region: Arc<Region> },
    Peer { peer: Arc<Peer>, cell: usize },
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Self::Peer { peer, cell } = self {
            peer.table.unmark(peer.row, *cell);
        }
    }
}

/// While this lives, the buffer's drop waits (invariant 4).
pub struct Lease {
    hold: Hold,
    grant: Grant,
}

/// Leases a buffer of this host. It fails if the handle claims more than the owner registered,
/// so an item that was checked against `remote` lies within the leased memory.
pub fn lease(remote: &Remote) -> Result<Lease> {
    let lease = take_lease(remote)?;
    lease.check_alive()?;
    lease
        .grant
        .admit(&Layout::contiguous(0, remote.len), remote.writable)?;
    Ok(lease)
}

/// Tells whether another process's buffer still exists. Unlike a lease, it delays no drop.
pub struct Watch {
    peer: Arc<Peer>,
    slot: usize,
    key: Key,
}

impl Watch {
    pub fn new(remote: &Remote) -> Result<Self> {
        Ok(Self {
            peer: Peer::get(&remote.owner)?,
            slot: remote.slot,
            key: remote.key,
        })
    }

    pub fn exists(&self) -> bool {
        let table = &self.peer.table;
        table.look_up(self.slot, &self.key).is_ok() && table.owner_is_alive()
    }
}

/// Succeeds with an owner that has ended too, since its table stays as it was.
fn take_lease(remote: &Remote) -> Result<Lease> {
    if remote.owner.is_this_process() {
        let region = registry::lease(&remote.key)?;
        let memory = region.memory();
        let grant = Grant {
            address: memory.address(),
            len: memory.len(),
            writable: memory.is_writable(),
        };
        return Ok(Lease {
            hold: Hold::Own { _region: region },
            grant,
        });
    }
    let peer = Peer::get(&remote.owner)?;
    let hold = Hold::Peer {
        cell: peer.table.mark(peer.row, remote.slot),
        peer: peer.clone(),
    };
    match peer.table.look_up(remote.slot, &remote.key) {
        Ok(grant) => Ok(Lease { hold, grant }),
        Err(error) => peer.check_alive().and(Err(error)),
    }
}

impl Lease {
    fn check_alive(&self) -> Result<()> {
        match &self.hold {
            Hold::Own { .. } => Ok(()),
            Hold::Peer { peer, .. } => peer.check_alive(),
        }
    }
}

/// The way to one buffer's bytes, for the length of a transfer.
struct Access {
    lease: Lease,
    /// Another process's buffer, if this one maps it.
    mapped: Option<Mapped>,
    /// The size of the whole transfer, which decides whether the copy goes past the cache.
    total: usize,
}

impl Access {
    /// Takes the lease for items of one buffer, and checks them against the owner's entry.
    fn covering(items: &[Item], total: usize) -> Result<Self> {
        if items[0].remote().on_device {
            return Err(Error::new(
                Kind::Unavailable,
                "the buffer is in a device's memory",
            ));
        }
        let lease = take_lease(items[0].remote())?;
        // Each copy looks for the owner's death itself.
        if items.iter().all(Item::is_empty) {
            lease.check_alive()?;
        }
        for item in items {
            lease.grant.admit(item.remote_layout(), item.is_write())?;
        }
        let mapped = match (&lease.hold, items[0].remote().location) {
            (Hold::Peer { peer, .. }, Some(location)) => {
                let reached = peer.mappings.reach(peer.owner.pid, location, &lease.grant);
                Some(reached.or_else(|error| peer.check_alive().and(Err(error)))?)
            }
            _ => None,
        };
        Ok(Self {
            lease,
            mapped,
            total,
        })
    }

    /// Copies spans of local address, remote offset and size.
    ///
    /// # Safety
    /// The local side must be readable, and writable unless `write`. The remote side must be
    /// within the items that the lease covers.
    unsafe fn copy(
        &self,
        write: bool,
        spans: impl Iterator<Item = (usize, usize, usize)>,
    ) -> Result<()> {
        let base = match &self.mapped {
            Some(mapped) => mapped.address,
            None => self.lease.grant.address,
        };
        let spans = spans.map(|(local, offset, len)| (local, base + offset, len));
        if let (Hold::Peer { peer, .. }, None) = (&self.lease.hold, &self.mapped) {
            // SAFETY: the caller vouches for the local side.
            return unsafe { peer.copy(write, spans) };
        }
        // A mapping outlives its owner, so a copy would not notice the death by itself.
        self.lease.check_alive()?;
        let runs = spans.map(|(local, remote, len)| {
            if !write {
                return (local, remote, len);
            }
            if self.mapped.is_some() {
                // SAFETY: the caller vouches that the span is within the buffer.
                unsafe { mapped::fault_in(remote, len) };
            }
            (remote, local, len)
        });
        // SAFETY: the caller vouches for both sides. The lease keeps the buffer alive, and one
        // that takes writes is mapped writable.
        unsafe { ferrule_copy::copy_runs(runs, self.total) };
        Ok(())
    }

    /// Moves pieces of the items that this covers, which all go one way.
    fn move_chunk(&self, items: &[Item], pieces: &[Piece]) -> Result<()> {
        let write = items[0].is_write();
        let staged = |piece: &&Piece| {
            let item = &items[piece.item];
            item.local().device().is_some()
                || (!item.local_layout().is_contiguous() && item.local_layout().run() < SHORT_RUN)
        };
        for piece in pieces.iter().filter(staged) {
            let item = &items[piece.item];
            let mut packed = vec![0; piece.len];
            if write {
                item.gather(piece.start, &mut packed)?;
            }
            let mut next = packed.as_mut_ptr() as usize;
            let spans = item
                .remote_layout()
                .runs(piece.start, piece.len)
                .map(|(offset, len)| {
                    next += len;
                    (next - len, offset, len)
                });
            // SAFETY: the runs add up to the length of `packed`.
            unsafe { self.copy(write, spans) }?;
            if !write {
                item.scatter(piece.start, &packed)?;
            }
        }
        let direct = pieces.iter().filter(|piece| !staged(piece));
        // SAFETY: `Item::new` has checked that the local side is within memory that allows this.
        unsafe {
            self.copy(
                write,
                direct.flat_map(|piece| items[piece.item].spans(piece.start, piece.len)),
            )
        }
    }
}

fn transfer(items: &[Item], check: impl Fn() -> Result<()> + Sync) -> Result<()> {
    let groups =
        || items.chunk_by(|a, b| a.remote().key == b.remote().key && a.is_write() == b.is_write());
    let total = items.iter().map(Item::len).fold(0, usize::saturating_add);
    if groups().nth(1).is_some() {
        // A bad item must be found before the good ones change anything.
        groups().try_for_each(|group| Access::covering(group, total).map(drop))?;
    }
    for group in groups() {
        let access = Access::covering(group, total)?;
        let mut chunker = Chunker::default();
        let share = match access.mapped {
            None => (total / 4).clamp(LEAST_CHUNK, CHUNK),
            Some(_) => CHUNK,
        };
        let mut chunks = std::iter::from_fn(|| chunker.next(group, share)).peekable();
        while chunks.peek().is_some() {
            let wave: Vec<_> = chunks.by_ref().take(WAVE).collect();
            let failure = OnceLock::new();
            // The kernel locks a page table for each page that it pins, and one table maps two
            // chunks. So the threads work far apart, which took a tenth off 256 MiB.
            let parts = ferrule_copy::threads().min(wave.len());
            let each = wave.len().div_ceil(parts);
            ferrule_copy::parallel_for(parts * each, |turn| {
                if failure.get().is_none()
                    && let Some(chunk) = wave.get(turn % parts * each + turn / parts)
                    && let Err(error) = check().and_then(|()| access.move_chunk(group, chunk))
                {
                    failure.get_or_init(|| error);
                }
            });
            failure.into_inner().map_or(Ok(()), Err)?;
        }
    }
    Ok(())
}

pub struct Local;

impl Transport for Local {
    fn run(&self, items: &[Item], context: &Context) -> Result<()> {
        transfer(items, || context.check())
    }

    fn try_now(&self, items: &[Item]) -> Attempt {
        // Each remote run costs the kernel about as much as copying a page.
        let runs = |item: &Item| item.len() / item.remote_layout().run().max(1);
        match is_small(items, SMALL) && items.iter().map(runs).sum::<usize>() <= 256 {
            true => Attempt::Done(transfer(items, || Ok(()))),
            false => Attempt::Declined,
        }
    }
}
