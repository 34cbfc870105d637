//! Memory that peers on this host can map: `ferrule.buffer.allocate`.
//!
//! An allocation is a segment whose descriptor stays open, so that a peer can open it through
//! `/proc`. That takes the same permission as the lease table, and none to trace.
//!
//! Any thread may free an allocation. The lock of the list is a leaf.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};

use ferrule_segment::{Mapping, Reservation};

use crate::{Memory, PerProcess, lock, random};

/// How much new memory is taken or cleared at a time. It is a multiple of any page size.
const TASK: usize = 2 << 20;

/// How a peer finds an allocation. It travels in the handle of each buffer that lies in it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Location {
    /// In the owner's process.
    pub descriptor: i32,
    /// A random name, since descriptors and addresses are reused.
    pub id: u64,
    /// Where the owner has mapped it.
    pub address: usize,
}

/// The segment's name, against which a peer checks what a handle claims (invariant 5).
pub(crate) fn file_name(id: u64, address: usize) -> String {
    format!("ferrule-buffer-{id:016x}-{address:016x}")
}

pub struct Allocation {
    file: OwnedFd,
    mapping: Mapping,
    id: u64,
    /// What [`forks`] gave before it was mapped.
    forks: Option<u64>,
}

/// This process's allocations, by address. A forked child treats its parent's as plain memory.
fn allocations() -> &'static Mutex<BTreeMap<usize, Weak<Allocation>>> {
    static ALLOCATIONS: PerProcess<Mutex<BTreeMap<usize, Weak<Allocation>>>> = PerProcess::new();
    ALLOCATIONS.get(Mutex::default)
}

impl Allocation {
    /// Addresses for `len` bytes, which must not be touched before [`Allocation::commit`].
    pub fn new(len: usize) -> io::Result<Arc<Self>> {
        let (id, forks) = (u64::from_le_bytes(random()), forks());
        // Nothing can be mapped with a size of zero.
        let range = Reservation::new(len.max(1))?;
        let name = file_name(id, range.address());
        let file = ferrule_segment::create_named(&name, len.max(1) as u64)?;
        let mapping = range.fill(file.as_fd())?;
        let allocation = Arc::new(Self {
            file,
            mapping,
            id,
            forks,
        });
        lock(allocations()).insert(allocation.address(), Arc::downgrade(&allocation));
        Ok(allocation)
    }

    /// Puts zeroed memory behind a range that starts on a page. A lack of memory is an error
    /// here; at the first touch it would be a SIGBUS.
    pub fn commit(&self, range: Range<usize>) -> io::Result<()> {
        let task_at = |at: usize| TASK.min(range.end - at);
        // In small calls, since a signal makes some kernels undo the whole of one.
        for at in range.clone().step_by(TASK) {
            ferrule_segment::commit(self.file.as_fd(), at as u64, task_at(at) as u64)?;
        }
        // The kernel clears a page at its first touch. Until then, peers cannot map many at once.
        ferrule_copy::parallel_for(range.len().div_ceil(TASK), |task| {
            let at = range.start + task * TASK;
            ferrule_segment::prefault(self.address() + at, task_at(at));
        });
        Ok(())
    }

    /// The allocation that holds all of `memory`, if one does.
    pub(crate) fn holding(memory: &Memory) -> Option<Arc<Self>> {
        if memory.device().is_some() {
            return None;
        }
        let listed = lock(allocations());
        let allocation = listed.range(..=memory.address()).next_back()?.1.upgrade()?;
        // Ours may become the last reference, and freeing takes the lock.
        drop(listed);
        let end = allocation.address() + allocation.mapping.size();
        (memory.address() + memory.len() <= end).then_some(allocation)
    }

    pub fn address(&self) -> usize {
        self.mapping.address()
    }

    pub fn location(&self) -> Location {
        Location {
            descriptor: self.file.as_raw_fd(),
            id: self.id,
            address: self.address(),
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        lock(allocations()).remove(&self.address());
        // A peer keeps its mapping for a while, and with it the memory, unless that is taken away.
        // After a fork the other process may still be using it, so it is left to the last holder.
        if self.forks.is_some() && self.forks == forks() {
            let size = self.mapping.size().next_multiple_of(TASK);
            let _ = ferrule_segment::discard(self.file.as_fd(), 0, size as u64);
        }
    }
}

/// A number that changes with each fork, in parent and child, or `None` if forks cannot be seen.
fn forks() -> Option<u64> {
    type Handler = Option<extern "C" fn()>;
    unsafe extern "C" {
        /// What `pthread_atfork` calls. Only some CPUs have that one in a shared library.
        fn __register_atfork(
            before: Handler,
            parent: Handler,
            child: Handler,
            library: *mut c_void,
        ) -> c_int;
    }
    static FORKS: AtomicU64 = AtomicU64::new(0);
    static WATCHING: PerProcess<bool> = PerProcess::new();
    extern "C" fn count() {
        FORKS.fetch_add(1, SeqCst);
    }
    let (count, library) = (Some(count as extern "C" fn()), std::ptr::null_mut());
    // SAFETY: the handler only adds to an atomic, and Python never unloads an extension.
    let watching = WATCHING.get(|| unsafe { __register_atfork(count, count, count, library) == 0 });
    watching.then(|| FORKS.load(SeqCst))
}
