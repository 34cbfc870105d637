//! Registrations of the GPU allocations that this process's transfers have used. Making one takes
//! up to milliseconds, so each is kept until its allocation is freed or goes long unused.
//!
//! The driver never repeats an allocation's id, so a new allocation at an old address gets a
//! registration of its own. Transfers and the reaper share the cache, whose lock is a leaf.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrule_cuda_dl::{Allocation, Gpu};
use ferrule_transfer::reaper::{self, Cache};
use ferrule_transfer::{PerProcess, lock};

use crate::memory::Pinned;
use crate::nic::Nic;

/// Longer than the time between two weight syncs.
const KEPT_FOR: Duration = Duration::from_secs(600);

struct Entry {
    gpu: &'static Gpu,
    pinned: Arc<Pinned>,
    used: Instant,
}

/// By device and allocation.
type Entries = HashMap<(usize, Allocation), Entry>;

fn entries() -> &'static Mutex<Entries> {
    static ENTRIES: PerProcess<Mutex<Entries>> = PerProcess::new();
    ENTRIES.get(Mutex::default)
}

static CACHE: Cache = Cache {
    name: "GPU registrations",
    close_idle,
};

/// A registration keeps freed memory from being reused, so it must not outlast its allocation.
fn close_idle() -> bool {
    let mut entries = lock(entries());
    entries.retain(|(_, allocation), entry| {
        let found = entry.gpu.allocation(allocation.base);
        entry.used.elapsed() < KEPT_FOR && found.is_ok_and(|found| found == *allocation)
    });
    !entries.is_empty()
}

/// The registration of the allocation that holds `address`.
pub fn get(nic: &Nic, gpu: &'static Gpu, address: usize) -> io::Result<Arc<Pinned>> {
    let allocation = gpu.allocation(address).map_err(io::Error::other)?;
    let key = (nic.device_id(), allocation);
    if let Some(entry) = lock(entries()).get_mut(&key) {
        entry.used = Instant::now();
        return Ok(entry.pinned.clone());
    }
    let pinned = Pinned::for_allocation(nic, gpu, &allocation).inspect_err(|_| clear())?;
    let pinned = Arc::new(pinned);
    let entry = Entry {
        gpu,
        pinned: pinned.clone(),
        used: Instant::now(),
    };
    lock(entries()).insert(key, entry);
    reaper::watch(&CACHE);
    Ok(pinned)
}

/// Makes room after a refusal: a GPU shows only so much of its memory to the PCI bus.
pub fn clear() {
    lock(entries()).clear();
}
