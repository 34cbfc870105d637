//! This process's mappings of one peer's allocations.
//!
//! A mapping outlasts its transfer, since making it costs more than a small copy. It grants
//! nothing: each transfer takes a lease, and is checked against the owner's entry.
//!
//! Transfers and the reaper use the cache. Its lock is taken after that of the list of peers.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrule_segment::Mapping;

use super::peer::open_descriptor;
use crate::allocation::{Location, file_name};
use crate::error::no_descriptor;
use crate::lease_table::Grant;
use crate::{Error, Kind, Result, lock};

/// How much the kernel maps around a page that is read.
const FAULT_AROUND: usize = 64 << 10;

struct Entry {
    location: Location,
    mapping: Arc<Mapping>,
    used: Instant,
}

/// By the owner's descriptor, and whether the mapping is writable. An allocation that takes over a
/// freed one's descriptor also takes over its entry, so entries do not pile up.
#[derive(Default)]
pub struct Mappings(Mutex<HashMap<(i32, bool), Entry>>);

/// A buffer of another process, at an address of this one.
pub struct Mapped {
    pub address: usize,
    _mapping: Arc<Mapping>,
}

impl Mappings {
    /// The caller has a lease on `grant`, which keeps the allocation and its descriptor open.
    pub fn reach(&self, pid: i32, location: Location, grant: &Grant) -> Result<Mapped> {
        let mapping = self.get(pid, location, grant.writable).map_err(explain)?;
        let within = |offset: &usize| offset.saturating_add(grant.len) <= mapping.size();
        let offset = grant.address.checked_sub(location.address).filter(within);
        let offset = offset.ok_or_else(|| {
            let message = "The handle names memory that does not hold its buffer. Ask its owner \
                           for a new one.";
            Error::new(Kind::Failed, message)
        })?;
        Ok(Mapped {
            address: mapping.address() + offset,
            _mapping: mapping,
        })
    }

    fn get(&self, pid: i32, location: Location, writable: bool) -> io::Result<Arc<Mapping>> {
        let (key, used) = ((location.descriptor, writable), Instant::now());
        let mut entries = lock(&self.0);
        if let Some(entry) = entries.get_mut(&key)
            && entry.location == location
        {
            entry.used = used;
            return Ok(entry.mapping.clone());
        }
        entries.remove(&key);
        let name = file_name(location.id, location.address);
        let file = open_descriptor(pid, location.descriptor, &name, writable)?;
        let mapping = Arc::new(Mapping::new(file.as_fd(), writable)?);
        // SAFETY: only the list of peers and running transfers hold it, and a forked child
        // abandons both.
        unsafe { mapping.keep_to_this_process() }?;
        let entry = Entry {
            location,
            mapping: mapping.clone(),
            used,
        };
        entries.insert(key, entry);
        Ok(mapping)
    }

    /// Takes out those unused for `idle`. Unmapping is slow, so drop them with no lock held.
    pub fn take_idle(&self, idle: Duration) -> Vec<Arc<Mapping>> {
        let mut entries = lock(&self.0);
        let taken = entries.extract_if(|_, entry| entry.used.elapsed() >= idle);
        taken.map(|(_, entry)| entry.mapping).collect()
    }
}

fn explain(error: io::Error) -> Error {
    let hint = match error.raw_os_error() {
        Some(libc::EMFILE) => return no_descriptor("map the buffer"),
        Some(libc::ENOMEM) => "; see `ulimit -v` and vm.max_map_count",
        _ => "",
    };
    let message = format!("the buffer's memory cannot be mapped ({error}){hint}");
    Error::new(Kind::Refused, message)
}

/// Maps a range before it is written. A write would trap for each page, and a read does for many.
///
/// # Safety
/// The range must be readable.
pub unsafe fn fault_in(address: usize, len: usize) {
    for step in 0..len / FAULT_AROUND {
        // SAFETY: the byte is within the range.
        unsafe { ((address + step * FAULT_AROUND) as *const u8).read_volatile() };
    }
}
