//! Other processes' GPU buffers, mapped into this one.
//!
//! Opening and closing a mapping each take far longer than a small copy, so a mapping is kept
//! until its buffers have been dropped. It grants nothing by itself: a transfer also takes a lease.
//! Transfers and the reaper share the cache. Lock order: the cache, then a buffer's `mappings`.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ferrule_cuda_dl::{Allocation, Gpu, Import, Mapping, Shareable};
use ferrule_transfer::local::Watch;
use ferrule_transfer::reaper::{self, Cache};
use ferrule_transfer::{
    Context, Error, Key, Kind, PerProcess, Remote, Result, control, lock, random,
};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::wire::{Location, Request, Shared};
use crate::{SERVICE, refused};

/// Longer than the time between two weight syncs.
const KEPT_FOR: Duration = Duration::from_secs(600);

/// The allocations of one buffer, and of any other that lies in just those.
pub enum Mapped {
    Whole(Import),
    InPieces(Mapping),
}

pub struct Buffer {
    pub location: Location,
    /// By the ordinal of the GPU that maps it. A refusal is kept too.
    mappings: Mutex<HashMap<u32, Result<Arc<Mapped>>>>,
}

struct Entry {
    buffer: Arc<Buffer>,
    watch: Watch,
    used: Instant,
}

#[derive(Default)]
struct Entries {
    buffers: HashMap<Key, Entry>,
    /// By owner, mapping GPU and allocations. An allocation's id is never repeated.
    mapped: HashMap<(u128, u32, Vec<Allocation>), Weak<Mapped>>,
}

fn entries() -> &'static Mutex<Entries> {
    static ENTRIES: PerProcess<Mutex<Entries>> = PerProcess::new();
    ENTRIES.get(Mutex::default)
}

static CACHE: Cache = Cache {
    name: "CUDA IPC mappings",
    close_idle,
};

/// A mapping keeps memory that the owner has freed from being reused.
fn close_idle() -> bool {
    let is_stale =
        |_: &Key, entry: &mut Entry| entry.used.elapsed() > KEPT_FOR || !entry.watch.exists();
    let stale: Vec<_> = lock(entries()).buffers.extract_if(is_stale).collect();
    // Closing may wait for the GPU, so the lock is not held.
    drop(stale);
    let mut entries = lock(entries());
    entries.mapped.retain(|_, mapped| mapped.strong_count() > 0);
    !entries.buffers.is_empty() || !entries.mapped.is_empty()
}

fn ask(remote: &Remote, request: &Request, context: &Context) -> Result<Vec<u8>> {
    control::call(remote, SERVICE, &request.encode(), context)
}

fn malformed() -> Error {
    refused("The owner's reply is malformed.")
}

/// Where another process's buffer is. With `keep`, it and its mappings outlast the result.
pub fn find(remote: &Remote, keep: bool, context: &Context) -> Result<Arc<Buffer>> {
    if let Some(entry) = lock(entries()).buffers.get_mut(&remote.key) {
        entry.used = Instant::now();
        return Ok(entry.buffer.clone());
    }
    let location =
        Location::decode(&ask(remote, &Request::Locate, context)?).ok_or_else(malformed)?;
    let buffer = Arc::new(Buffer {
        location,
        mappings: Mutex::default(),
    });
    if keep {
        let entry = Entry {
            buffer: buffer.clone(),
            watch: Watch::new(remote)?,
            used: Instant::now(),
        };
        lock(entries()).buffers.insert(remote.key, entry);
        reaper::watch(&CACHE);
    }
    Ok(buffer)
}

impl Buffer {
    /// Its address on `gpu`, which lasts as long as this. The buffer must be leased and not empty.
    pub fn address_on(
        &self,
        gpu: &'static Gpu,
        remote: &Remote,
        context: &Context,
    ) -> Result<usize> {
        let known = lock(&self.mappings).get(&gpu.ordinal()).cloned();
        let mapped = match known.unwrap_or_else(|| self.map(gpu, remote, context)) {
            Err(error) if error.kind != Kind::Refused => return Err(error),
            // Of two threads that raced, both use the first's.
            outcome => lock(&self.mappings)
                .entry(gpu.ordinal())
                .or_insert(outcome)
                .clone()?,
        };
        let base = match &*mapped {
            Mapped::Whole(import) => import.base,
            Mapped::InPieces(mapping) => mapping.base,
        };
        let first = self.location.allocations.first().ok_or_else(malformed)?;
        Ok(base + (self.location.address - first.base))
    }

    fn map(&self, gpu: &'static Gpu, remote: &Remote, context: &Context) -> Result<Arc<Mapped>> {
        let name = (
            remote.owner.id,
            gpu.ordinal(),
            self.location.allocations.clone(),
        );
        if let Some(mapped) = lock(entries()).mapped.get(&name).and_then(Weak::upgrade) {
            return Ok(mapped);
        }
        let mapped = Arc::new(match self.location.handle {
            Some(handle) => {
                // The driver refuses an allocation while a freed one at its address is mapped.
                let again = |_| {
                    close_idle();
                    gpu.import(handle)
                };
                Mapped::Whole(gpu.import(handle).or_else(again).map_err(refused)?)
            }
            None => Mapped::InPieces(self.map_pieces(gpu, remote, context)?),
        });
        lock(entries()).mapped.insert(name, Arc::downgrade(&mapped));
        reaper::watch(&CACHE);
        Ok(mapped)
    }

    fn map_pieces(&self, gpu: &'static Gpu, remote: &Remote, context: &Context) -> Result<Mapping> {
        let (allocations, token) = (&self.location.allocations, u64::from_le_bytes(random()));
        let mut mapping = gpu
            .reserve(allocations.iter().map(|it| it.len).sum())
            .map_err(refused)?;
        let mut append_all = || {
            let mut done = 0;
            while done < allocations.len() {
                let reply = ask(remote, &Request::Share { token, first: done }, context)?;
                let mut reply = &reply[..];
                loop {
                    let shared = Shared::decode(&mut reply).ok_or_else(malformed)?;
                    let len = allocations.get(done).ok_or_else(malformed)?.len;
                    mapping
                        .append(&fetch(shared, remote)?, len)
                        .map_err(refused)?;
                    done += 1;
                    if reply.is_empty() {
                        break;
                    }
                }
            }
            Ok(())
        };
        let appended: Result<()> = append_all();
        // Asking for none has the owner close the last descriptors.
        ask(
            remote,
            &Request::Share {
                token,
                first: allocations.len(),
            },
            context,
        )?;
        appended.map(|()| mapping)
    }
}

/// Taking another process's descriptor needs the same permission as copying its memory.
fn fetch(shared: Shared, remote: &Remote) -> Result<Shareable> {
    let number = match shared {
        Shared::Fabric(handle) => return Ok(Shareable::Fabric(handle)),
        Shared::Descriptor(number) => number,
    };
    let pid = Pid::from_raw(remote.owner.pid).ok_or_else(malformed)?;
    pidfd_open(pid, PidfdFlags::empty())
        .and_then(|owner| pidfd_getfd(owner, number, PidfdGetfdFlags::empty()))
        .map(Shareable::Descriptor)
        .map_err(|error| refused(format!("The kernel refuses pidfd_getfd ({error}).")))
}
