//! A ring's memory: a sealed memfd that both processes map, and keep no descriptor of.

use std::io::{Error, ErrorKind, Result};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use ferrule_segment::Mapping;

use crate::protocol::{Control, Memory};

const CONTROL_WORDS: usize = 32;
const SLOTS: usize = 8 << 10;
const SIZE: usize = (CONTROL_WORDS + SLOTS) * size_of::<u64>();
/// The most rings that a process maps, which bounds their memory at 34 MiB.
const MOST_MAPPED: usize = 512;

static MAPPED: AtomicUsize = AtomicUsize::new(0);
/// Grows in each forked child. Asking for the process's id would cost a system call a message.
static FORKS: AtomicUsize = AtomicUsize::new(0);

extern "C" fn note_fork() {
    FORKS.fetch_add(1, Relaxed);
    MAPPED.store(0, Relaxed);
}

fn count_forks() -> Result<usize> {
    static STATUS: OnceLock<i32> = OnceLock::new();
    // SAFETY: the handler only writes atomics, which a forked child may do.
    match *STATUS.get_or_init(|| unsafe { libc::pthread_atfork(None, None, Some(note_fork)) }) {
        0 => Ok(FORKS.load(Relaxed)),
        code => Err(Error::from_raw_os_error(code)),
    }
}

/// The core that this thread is running on.
pub fn current_core() -> u64 {
    // SAFETY: it takes no argument and has no precondition.
    unsafe { libc::sched_getcpu() }.cast_unsigned().into()
}

/// A forked child does not inherit the mapping. There every word reads as zero, so the ring is
/// closed to a writer.
pub struct Shared {
    mapping: ManuallyDrop<Mapping>,
    forks: usize,
}

impl Shared {
    /// New memory, and the descriptor by which the peer is to map it.
    pub fn create() -> Result<(Self, OwnedFd)> {
        let fd = ferrule_segment::create_named("ferrule-ring", SIZE as u64)?;
        let shared = Self::map(fd.as_fd())?;
        ferrule_segment::commit(fd.as_fd(), 0, SIZE as u64)?;
        Ok((shared, fd))
    }

    /// Refuses a file of another size, and one that could shrink.
    pub fn map(fd: BorrowedFd<'_>) -> Result<Self> {
        let forks = count_forks()?;
        let mapping = Mapping::new(fd, true)?;
        if mapping.size() != SIZE {
            return Err(Error::new(ErrorKind::InvalidData, "it is not a ring"));
        }
        let is_allowed = MAPPED.fetch_add(1, Relaxed) < MOST_MAPPED;
        let shared = Self {
            mapping: ManuallyDrop::new(mapping),
            forks,
        };
        if !is_allowed {
            return Err(ErrorKind::QuotaExceeded.into());
        }
        // SAFETY: `word` and `drop` leave the range alone in a forked child.
        unsafe { shared.mapping.keep_to_this_process() }?;
        Ok(shared)
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.forks != FORKS.load(Relaxed)
    }

    #[inline]
    fn word(&self, index: usize) -> Option<&AtomicU64> {
        let address = self.mapping.address() as *const [AtomicU64; CONTROL_WORDS + SLOTS];
        // SAFETY: the mapping has this size, is aligned to a page, cannot shrink and lives as long
        // as `self`. Any bits are a valid atomic, whenever the peer writes them.
        (!self.is_inherited()).then(|| &unsafe { &*address }[index])
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.is_inherited() {
            MAPPED.fetch_sub(1, Relaxed);
            // SAFETY: nothing uses the field after this.
            unsafe { ManuallyDrop::drop(&mut self.mapping) };
        }
    }
}

impl Memory for Shared {
    const SLOTS: u64 = SLOTS as u64;

    #[inline]
    fn load(&self, word: Control, order: Ordering) -> u64 {
        self.word(word as usize).map_or(0, |word| word.load(order))
    }

    #[inline]
    fn store(&self, word: Control, value: u64, order: Ordering) {
        if let Some(word) = self.word(word as usize) {
            word.store(value, order);
        }
    }

    #[inline]
    fn replace(&self, word: Control, old: u64, new: u64, order: Ordering) -> bool {
        self.word(word as usize)
            .is_some_and(|word| word.compare_exchange(old, new, order, Relaxed).is_ok())
    }

    #[inline]
    fn flip(&self, word: Control, bits: u64, order: Ordering) -> u64 {
        self.word(word as usize)
            .map_or(0, |word| word.fetch_xor(bits, order))
    }

    #[inline]
    fn get(&self, slot: usize) -> u64 {
        self.word(CONTROL_WORDS + slot)
            .map_or(0, |word| word.load(Relaxed))
    }

    #[inline]
    fn set(&self, slot: usize, value: u64) {
        if let Some(word) = self.word(CONTROL_WORDS + slot) {
            word.store(value, Relaxed);
        }
    }
}
