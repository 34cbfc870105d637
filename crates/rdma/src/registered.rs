//! The registrations of this process's buffers: one for each buffer and device that peers use.
//!
//! The control thread adds them, a drop removes them, and transfers borrow them for local memory
//! that lies in a buffer. The lock is a leaf.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::{Arc, Mutex};

use ferrule_transfer::{Key, PerProcess, Region, lock};

use crate::gpu_pins;
use crate::memory::Pinned;
use crate::nic::Nic;

#[derive(Default)]
struct Table {
    /// Each with its device's id.
    by_key: HashMap<Key, Vec<(usize, Arc<Pinned>)>>,
    /// Those that may be borrowed, by device, address and key.
    by_address: BTreeMap<(usize, usize, [u8; 16]), Arc<Pinned>>,
}

fn table() -> &'static Mutex<Table> {
    static TABLE: PerProcess<Mutex<Table>> = PerProcess::new();
    TABLE.get(Mutex::default)
}

/// Opens `region` to the peers of `nic`, and gives the base and the key by which they name it.
pub fn register(nic: &Nic, region: &Region) -> io::Result<(u64, u32)> {
    let (key, device) = (region.key(), nic.device_id());
    let names = |pinned: &Pinned| (pinned.registration.base, pinned.registration.rkey);
    if let Some(known) = lock(table()).by_key.get(&key)
        && let Some((_, pinned)) = known.iter().find(|(its_device, _)| *its_device == device)
    {
        return Ok(names(pinned));
    }
    // Pinning takes a while, during which other buffers may be dropped: hence no lock.
    let pin = || Pinned::for_peers(nic, region.memory());
    let pinned = Arc::new(pin().or_else(|_| {
        gpu_pins::clear();
        pin()
    })?);
    let mut table = lock(table());
    table
        .by_address
        .insert((device, pinned.address, key.0), pinned.clone());
    table
        .by_key
        .entry(key)
        .or_default()
        .push((device, pinned.clone()));
    Ok(names(&pinned))
}

/// The registration of the buffer that holds this range, if it has one. Its drop waits for this.
pub fn borrow(nic: &Nic, address: usize, len: usize, writable: bool) -> Option<Arc<Pinned>> {
    let (table, device) = (lock(table()), nic.device_id());
    let mut up_to = table
        .by_address
        .range((device, 0, [0; 16])..=(device, address, [255; 16]));
    let (_, pinned) = up_to.next_back()?;
    let holds = address + len <= pinned.address + pinned.len;
    (holds && (pinned.writable || !writable)).then(|| pinned.clone())
}

/// Deregisters a buffer, after which the NICs refuse its keys, even in mid-request (invariant 4).
/// Gives false while a transfer still borrows a registration.
pub fn release(key: Key) -> io::Result<bool> {
    let mut left = {
        let mut table = lock(table());
        let registrations = table.by_key.remove(&key).unwrap_or_default();
        for (device, pinned) in &registrations {
            table.by_address.remove(&(*device, pinned.address, key.0));
        }
        registrations
    };
    let mut failure = None;
    left.retain_mut(|(_, pinned)| match Arc::get_mut(pinned) {
        Some(pinned) => pinned
            .registration
            .release()
            .map_err(|error| failure = Some(error))
            .is_err(),
        None => true,
    });
    if left.is_empty() {
        return Ok(true);
    }
    lock(table()).by_key.insert(key, left);
    failure.map_or(Ok(false), Err)
}
