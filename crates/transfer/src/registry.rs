//! The buffers that this process owns.
//!
//! Python threads, the control thread and transfer threads all use it. Lock order: `dropping`,
//! then `entries` or `services`.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::lease_table::own_table;
use crate::process::random;
use crate::{
    Allocation, Error, Key, Kind, Layout, Location, Memory, PerProcess, Result, events, lock,
};

/// Registered memory. Each `Arc` of it beyond the registry's own is a lease, which a drop waits
/// for (invariant 4).
pub struct Region {
    key: Key,
    memory: Memory,
    slot: usize,
    /// Held so that its descriptor stays open for as long as a peer may have a lease.
    allocation: Option<Arc<Allocation>>,
}

impl Region {
    pub fn key(&self) -> Key {
        self.key
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Its index in this process's lease table.
    pub fn slot(&self) -> usize {
        self.slot
    }

    /// The allocation that holds it, if there is one.
    pub fn location(&self) -> Option<Location> {
        self.allocation.as_deref().map(Allocation::location)
    }

    /// The owner's own check of a request (invariant 5).
    pub(crate) fn admit(&self, layout: &Layout, write: bool) -> Result<()> {
        if write && !self.memory.is_writable() {
            return Err(Error::read_only());
        }
        layout.check_within(self.memory.len())
    }
}

/// The owner's half of a backend that needs set-up, such as registering memory with a NIC.
pub trait Service: Send + Sync {
    /// Answers [`crate::control::call`], on the control thread, with a lease on `region`.
    fn call(&self, region: &Region, request: &[u8]) -> Result<Vec<u8>>;

    /// Ends all access to `region`. A drop repeats this until it returns true; no `call` follows.
    fn revoke(&self, region: &Region) -> Result<bool>;
}

struct Entry {
    region: Arc<Region>,
    open: bool,
    /// Posted when the drop begins.
    on_close: Option<u64>,
}

#[derive(Default)]
struct Entries {
    by_key: HashMap<Key, Entry>,
    free_slots: Vec<usize>,
}

#[derive(Default)]
struct Registry {
    entries: Mutex<Entries>,
    services: Mutex<HashMap<&'static str, Arc<dyn Service>>>,
    /// Held while a drop looks at leases, so that it does not count another drop's.
    dropping: Mutex<()>,
}

fn registry() -> &'static Registry {
    static REGISTRY: PerProcess<Registry> = PerProcess::new();
    REGISTRY.get(Registry::default)
}

pub fn register_service(name: &'static str, service: Arc<dyn Service>) {
    lock(&registry().services).insert(name, service);
}

pub(crate) fn service(name: &str) -> Result<Arc<dyn Service>> {
    let service = lock(&registry().services).get(name).cloned();
    service.ok_or_else(|| {
        Error::new(
            Kind::Unavailable,
            format!("the owner does not serve {name}"),
        )
    })
}

/// Makes `memory` reachable until it is dropped, and returns a lease on it.
pub fn register(memory: Memory, on_close: Option<u64>) -> Arc<Region> {
    let mut key = Key(random());
    // The lease table marks a free slot with zero.
    key.0[0] |= 1;
    let allocation = Allocation::holding(&memory);
    let mut entries = lock(&registry().entries);
    let slot = entries.free_slots.pop().unwrap_or(entries.by_key.len());
    let region = Arc::new(Region {
        key,
        memory,
        slot,
        allocation,
    });
    if let Ok(table) = own_table() {
        table.publish(slot, &key, &region.memory);
    }
    entries.by_key.insert(
        key,
        Entry {
            region: region.clone(),
            open: true,
            on_close,
        },
    );
    region
}

pub fn lease(key: &Key) -> Result<Arc<Region>> {
    let entries = lock(&registry().entries);
    let entry = entries.by_key.get(key).filter(|entry| entry.open);
    entry
        .map(|entry| entry.region.clone())
        .ok_or_else(Error::dropped)
}

/// The memory of a buffer that has not been released yet. Holding it does not delay a drop.
pub fn memory(key: &Key) -> Option<Memory> {
    let entries = lock(&registry().entries);
    Some(entries.by_key.get(key)?.region.memory.clone())
}

/// Refuses new transfers at once. Returns true once no peer can touch the memory, which it then
/// releases.
pub(crate) fn try_drop(key: &Key) -> Result<bool> {
    let registry = registry();
    let dropping = lock(&registry.dropping);
    let region = {
        let mut entries = lock(&registry.entries);
        let Some(entry) = entries.by_key.get_mut(key) else {
            return Ok(true);
        };
        entry.open = false;
        if let Some(token) = entry.on_close.take() {
            events::post(token);
        }
        let leased_by_peer = own_table().is_ok_and(|table| table.close(entry.region.slot));
        if leased_by_peer || Arc::strong_count(&entry.region) > 1 {
            return Ok(false);
        }
        entry.region.clone()
    };
    let services: Vec<_> = lock(&registry.services).values().cloned().collect();
    for service in services {
        if !service.revoke(&region)? {
            return Ok(false);
        }
    }
    let mut entries = lock(&registry.entries);
    entries.by_key.remove(key);
    entries.free_slots.push(region.slot);
    // Releasing the memory can run a Python finalizer, so the locks go first.
    drop((entries, dropping));
    Ok(true)
}

/// The number of buffers whose memory is held, and their bytes.
pub fn totals() -> (usize, usize) {
    let entries = lock(&registry().entries);
    let bytes = entries
        .by_key
        .values()
        .map(|entry| entry.region.memory.len())
        .sum();
    (entries.by_key.len(), bytes)
}
