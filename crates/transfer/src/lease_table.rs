//! The lease table: shared memory in which an owner lists its buffers and peers mark those that
//! they are using.
//!
//! A peer writes the slot into a cell of its row and then checks that the slot is open; the
//! owner closes the slot and then looks through the cells. One of them sees the other.
//!
//! The kernel tracks which processes are alive: the owner holds a POSIX lock on byte 0, and each
//! peer one on the byte after its row's number. Such locks end with their process and are not
//! inherited by a fork. They also end when the process closes any descriptor of the file, so
//! each process opens a table once.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::{Error, Key, Kind, Layout, Memory, PerProcess, Result, process_id};

const HEADER: usize = 8;
const ROWS: usize = 4096;
const CELLS: usize = 32;
const SLOTS: usize = 1 << 20;
const SLOT_WORDS: usize = 4;
const WORDS: usize = HEADER + ROWS * CELLS + SLOTS * SLOT_WORDS;
/// The file is sparse: only pages in use take memory.
const BYTES: usize = WORDS * 8;

/// Words of the header.
const ROWS_USED: usize = 0;
const SCRATCH_ADDRESS: usize = 1;
const SCRATCH: usize = 2;

pub struct Table {
    file: File,
    address: usize,
}

/// A buffer's entry: where it is in the owner's address space, and what peers may do.
#[derive(Clone, Copy)]
pub struct Grant {
    pub address: usize,
    pub len: usize,
    pub writable: bool,
}

impl Grant {
    /// Checks an access against the owner's own entry, whatever the handle says (invariant 5).
    pub fn admit(&self, layout: &Layout, write: bool) -> Result<()> {
        if write && !self.writable {
            return Err(Error::read_only());
        }
        layout.check_within(self.len)
    }
}

/// The name holds the layout's version and the owner's id.
pub fn file_name(owner: u128) -> String {
    format!("ferrule-leases-1-{owner:032x}")
}

/// This process's table, which is made on first use.
pub fn own_table() -> Result<&'static Table> {
    static TABLE: PerProcess<std::io::Result<Table>> = PerProcess::new();
    let table = TABLE.get(|| Table::create(process_id())).as_ref();
    table.map_err(|error| {
        Error::new(
            Kind::Unavailable,
            format!("no lease table could be made ({error})"),
        )
    })
}

fn halves(key: &Key) -> (u64, u64) {
    let whole = u128::from_le_bytes(key.0);
    (whole as u64, (whole >> 64) as u64)
}

impl Table {
    pub fn create(owner: u128) -> io::Result<Self> {
        let file = File::from(memfd_create(file_name(owner), MemfdFlags::CLOEXEC)?);
        file.set_len(BYTES as u64)?;
        let table = Self::map(file)?;
        table.lock_byte(libc::F_SETLK, 0)?;
        table.words()[SCRATCH_ADDRESS].store((table.address + SCRATCH * 8) as u64, SeqCst);
        Ok(table)
    }

    pub fn map(file: File) -> io::Result<Self> {
        if file.metadata()?.len() != BYTES as u64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping, of a file that is long enough.
        let address = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                BYTES,
                access,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                0,
            )
        };
        if address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            file,
            address: address as usize,
        })
    }

    pub fn descriptor(&self) -> i32 {
        self.file.as_raw_fd()
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping lives as long as `self`, and every process uses it atomically.
        unsafe { std::slice::from_raw_parts(self.address as *const AtomicU64, WORDS) }
    }

    fn row(&self, row: usize) -> &[AtomicU64] {
        &self.words()[HEADER + row * CELLS..][..CELLS]
    }

    fn slot(&self, slot: usize) -> Option<&[AtomicU64]> {
        (slot < SLOTS)
            .then(|| &self.words()[HEADER + ROWS * CELLS + slot * SLOT_WORDS..][..SLOT_WORDS])
    }

    fn lock_byte(&self, command: libc::c_int, byte: usize) -> io::Result<libc::flock> {
        let mut range = libc::flock {
            l_type: libc::F_WRLCK as _,
            l_whence: libc::SEEK_SET as _,
            l_start: byte as _,
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: both commands take a pointer to a flock.
        if unsafe { libc::fcntl(self.descriptor(), command, &raw mut range) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(range)
    }

    /// Whether a process holds the lock on `byte`. If the query fails, it counts as held.
    fn is_held(&self, byte: usize) -> bool {
        !self
            .lock_byte(libc::F_GETLK, byte)
            .is_ok_and(|range| range.l_type == libc::F_UNLCK as libc::c_short)
    }

    /// For the owner: opens a slot.
    pub fn publish(&self, slot: usize, key: &Key, memory: &Memory) {
        if let Some(slot) = self.slot(slot) {
            let key = halves(key);
            slot[1].store(key.1, SeqCst);
            slot[2].store(memory.address() as u64, SeqCst);
            slot[3].store(
                (memory.len() as u64) << 1 | u64::from(memory.is_writable()),
                SeqCst,
            );
            slot[0].store(key.0, SeqCst);
        }
    }

    /// For the owner: closes a slot, and says whether a live peer still has a lease on it.
    pub fn close(&self, slot: usize) -> bool {
        let Some(words) = self.slot(slot) else {
            return false;
        };
        words[0].store(0, SeqCst);
        let rows = (self.words()[ROWS_USED].load(SeqCst) as usize).min(ROWS);
        (0..rows).any(|row| {
            self.row(row)
                .iter()
                .any(|cell| cell.load(SeqCst) == slot as u64 + 1)
                && self.is_held(row + 1)
        })
    }

    /// For a peer: takes a row that is free or whose holder has died.
    pub fn claim_row(&self) -> Option<usize> {
        let row = (0..ROWS).find(|row| self.lock_byte(libc::F_SETLK, row + 1).is_ok())?;
        self.row(row).iter().for_each(|cell| cell.store(0, SeqCst));
        self.words()[ROWS_USED].fetch_max(row as u64 + 1, SeqCst);
        Some(row)
    }

    pub fn owner_is_alive(&self) -> bool {
        self.is_held(0)
    }

    /// A word in the owner's address space on which a peer may try out its access.
    pub fn scratch_address(&self) -> usize {
        self.words()[SCRATCH_ADDRESS].load(SeqCst) as usize
    }

    /// For a peer: the buffer's entry, which can change unless the peer has marked the slot.
    pub fn look_up(&self, slot: usize, key: &Key) -> Result<Grant> {
        let too_many = || {
            Error::new(
                Kind::Refused,
                format!("the owner has more than {SLOTS} buffers"),
            )
        };
        let slot = self.slot(slot).ok_or_else(too_many)?;
        let [low, high, address, size] = [0, 1, 2, 3].map(|word| slot[word].load(SeqCst));
        if low == 0 || (low, high) != halves(key) || slot[0].load(SeqCst) != low {
            return Err(Error::dropped());
        }
        Ok(Grant {
            address: address as usize,
            len: (size >> 1) as usize,
            writable: size & 1 == 1,
        })
    }

    /// For a peer: marks a slot as in use, and returns the cell that says so.
    pub fn mark(&self, row: usize, slot: usize) -> usize {
        let take = |cell: &AtomicU64| {
            cell.compare_exchange(0, (slot as u64).wrapping_add(1), SeqCst, SeqCst)
                .is_ok()
        };
        loop {
            if let Some(cell) = self.row(row).iter().position(take) {
                return cell;
            }
            // Only a few long transfers run at once, so a short one will soon free its cell.
            std::thread::sleep(std::time::Duration::from_micros(50));
        }
    }

    pub fn unmark(&self, row: usize, cell: usize) {
        self.row(row)[cell].store(0, SeqCst);
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no reference to it outlives `self`.
        unsafe { libc::munmap(self.address as *mut _, BYTES) };
    }
}
