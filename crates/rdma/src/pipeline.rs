//! Keeping a connection's queue full for the length of one transfer.
//!
//! Host memory is registered only while it is in flight, unless it is a buffer's: nothing tells
//! when the caller frees it, so a cached registration could point at pages that are no longer its
//! own. A GPU's allocations have ids, so `gpu_pins` can cache theirs.
//!
//! After an error, the caller destroys the queue pair before it reports anything, so that the NIC
//! cannot touch the caller's memory (invariant 3).

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ferrule_transfer::{Context, Error, Item};
use ferrule_verbs_sys::{QueuePair, Request};

use crate::memory::{Pinned, Staging, gpu_of};
use crate::nic::Nic;
use crate::split::{End, cut, requests};
use crate::wire::Grant;
use crate::{gpu_pins, registered, stats};

/// Below this, copying costs less than the two system calls of a registration.
const DIRECT_FROM: usize = 512 << 10;
/// One window is registered while the one before it moves.
pub const WINDOW: usize = 32 << 20;
pub const MOST_PINNED: usize = 2 * WINDOW;
/// Likewise one slice of the ring is copied while the others move.
const SLICE: usize = Staging::RING / 4;
/// A small request completes in microseconds, and sleeping costs more than that.
const SPIN: Duration = Duration::from_micros(30);
const SLEEP_MS: u16 = 5;
/// How often a wait that sees no completion calls `on_stall`.
const STALL: Duration = Duration::from_millis(500);

pub enum Stop {
    /// The connection failed, or the owner's NIC refused a request.
    Broken(io::Error),
    Other(Error),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

pub type Result<T> = std::result::Result<T, Stop>;

/// Gets the time for which nothing has completed, and ends the wait by failing. The NIC itself
/// gives a silent peer up only after `rdma_timeout`.
pub type OnStall<'c> = &'c dyn Fn(Duration) -> Result<()>;

/// Local memory that requests are using.
enum Hold<'a> {
    Window {
        len: usize,
        _pinned: Arc<Pinned>,
    },
    /// `item`'s bytes from `start` on are at `position` in the ring.
    Slice {
        item: &'a Item,
        start: usize,
        len: usize,
        position: usize,
    },
}

pub struct Limits {
    pub depth: u32,
    pub largest: u32,
}

pub struct Pipeline<'c, 'a> {
    nic: &'c Nic,
    pair: &'c mut QueuePair,
    limits: &'c Limits,
    context: &'c Context,
    on_stall: OnStall<'c>,
    /// Requests are numbered in order, which is also how they complete.
    queued: u64,
    completed: u64,
    unposted: Vec<Request>,
    /// Each with the count of completions at which it is free.
    holds: VecDeque<(u64, Hold<'a>)>,
    pinned_bytes: usize,
    /// False for a GPU that this NIC may not reach, and once a registration is refused (memlock, a
    /// file mapping, a GPU without GPUDirect).
    may_pin: bool,
    staging: Staging,
    /// Positions in the ring only grow. Those from `tail` to `head` are in use.
    head: usize,
    tail: usize,
}

impl<'c, 'a> Pipeline<'c, 'a> {
    pub fn new(
        nic: &'c Nic,
        pair: &'c mut QueuePair,
        limits: &'c Limits,
        context: &'c Context,
        on_stall: OnStall<'c>,
    ) -> Result<Self> {
        Ok(Self {
            staging: Staging::take(nic)?,
            nic,
            pair,
            limits,
            context,
            on_stall,
            queued: 0,
            completed: 0,
            unposted: Vec::new(),
            holds: VecDeque::new(),
            pinned_bytes: 0,
            may_pin: true,
            head: 0,
            tail: 0,
        })
    }

    /// Makes all local memory pass through the ring.
    pub fn stage_everything(&mut self) {
        self.may_pin = false;
    }

    /// A position that [`Self::has_reached`] once all that has been added is complete.
    pub fn mark(&self) -> u64 {
        self.queued
    }

    pub fn has_reached(&self, mark: u64) -> bool {
        self.completed >= mark
    }

    pub fn wait_for(&mut self, mark: u64) -> Result<()> {
        self.advance_while(|this| !this.has_reached(mark))
    }

    /// An empty write, which the peer's NIC answers if it can be reached.
    pub fn ping(&mut self) -> Result<()> {
        self.queue(Request {
            write: 1,
            ..Request::default()
        })
    }

    /// Reads one byte and discards it. That fails if the buffer is gone, and completes only
    /// after earlier writes have left the peer's NIC for its memory.
    pub fn touch(&mut self, grant: &Grant, offset: usize) -> Result<()> {
        let local = self.staged_at(Staging::SCRATCH);
        self.queue_runs(false, local, grant, [(offset, 1)].into_iter())
    }

    /// Moves `len` bytes of `item`, from position `start` on. `len` is at most a window.
    pub fn add(
        &mut self,
        item: &'a Item,
        grant: &Grant,
        mut start: usize,
        len: usize,
    ) -> Result<()> {
        let end = start + len;
        if len >= DIRECT_FROM && item.local_layout().is_contiguous() {
            while self.may_pin && start < end {
                start += self.add_direct(item, grant, start, end - start)?;
            }
        }
        cut((start, end - start), SLICE)
            .try_for_each(|(start, len)| self.add_staged(item, grant, start, len))
    }

    /// Waits for all that has been added.
    pub fn finish(mut self) -> Result<()> {
        self.wait_for(self.mark())?;
        self.staging.give_back(self.nic);
        Ok(())
    }

    /// A registration that holds the first of `len` bytes at `offset` in `item`'s local memory.
    fn pin(&self, item: &Item, offset: usize, len: usize) -> io::Result<Arc<Pinned>> {
        let (memory, writable) = (item.local(), !item.is_write());
        let address = memory.address() + offset;
        if let Some(pinned) = registered::borrow(self.nic, address, len, writable) {
            return Ok(pinned);
        }
        // The GPU's window for the PCI bus may have no room for a whole allocation.
        let cached = gpu_of(memory)?.and_then(|gpu| gpu_pins::get(self.nic, gpu, address).ok());
        let for_now =
            || Pinned::for_requests(self.nic, memory, (offset, len), writable).map(Arc::new);
        cached.map_or_else(for_now, Ok)
    }

    /// Queues as many of the bytes as one registration holds, and gives their number.
    fn add_direct(
        &mut self,
        item: &Item,
        grant: &Grant,
        start: usize,
        len: usize,
    ) -> Result<usize> {
        self.advance_while(|this| this.pinned_bytes + len > MOST_PINNED)?;
        self.post()?;
        let offset = item.local_layout().offset() + start;
        let Ok(pinned) = self.pin(item, offset, len) else {
            self.may_pin = false;
            return Ok(0);
        };
        let address = item.local().address() + offset;
        let len = len.min(pinned.address + pinned.len - address);
        let runs = item.remote_layout().runs(start, len);
        self.queue_runs(item.is_write(), pinned.end_at(address), grant, runs)?;
        self.holds.push_back((
            self.queued,
            Hold::Window {
                len,
                _pinned: pinned,
            },
        ));
        self.pinned_bytes += len;
        stats::BYTES_DIRECT.fetch_add(len as u64, Relaxed);
        self.post().map(|()| len)
    }

    fn add_staged(
        &mut self,
        item: &'a Item,
        grant: &Grant,
        start: usize,
        len: usize,
    ) -> Result<()> {
        // A slice does not wrap round the ring's end.
        let position = match self.head % Staging::RING + len <= Staging::RING {
            true => self.head,
            false => self.head.next_multiple_of(Staging::RING),
        };
        self.advance_while(|this| position + len - this.tail > Staging::RING)?;
        self.head = position + len;
        let at = position % Staging::RING;
        if item.is_write() {
            item.gather(start, self.staging.part(at, len))?;
        }
        self.queue_runs(
            item.is_write(),
            self.staged_at(at),
            grant,
            item.remote_layout().runs(start, len),
        )?;
        self.holds.push_back((
            self.queued,
            Hold::Slice {
                item,
                start,
                len,
                position,
            },
        ));
        stats::BYTES_STAGED.fetch_add(len as u64, Relaxed);
        // Small requests wait to share a doorbell.
        if len == SLICE { self.post() } else { Ok(()) }
    }

    fn staged_at(&self, at: usize) -> End {
        let ring = &self.staging.registration;
        End {
            address: ring.base + at as u64,
            key: ring.lkey,
        }
    }

    fn queue_runs(
        &mut self,
        write: bool,
        local: End,
        grant: &Grant,
        runs: impl Iterator<Item = (usize, usize)>,
    ) -> Result<()> {
        let remote = End {
            address: grant.base,
            key: grant.rkey,
        };
        requests(write, local, remote, runs, self.limits.largest).try_for_each(|r| self.queue(r))
    }

    fn queue(&mut self, request: Request) -> Result<()> {
        self.advance_while(|this| this.queued - this.completed >= this.limits.depth.into())?;
        self.unposted.push(request);
        self.queued += 1;
        Ok(())
    }

    fn post(&mut self) -> Result<()> {
        let Some(largest) = self.unposted.iter().map(|request| request.len).max() else {
            return Ok(());
        };
        self.pair.post(&self.unposted)?;
        stats::REQUESTS.fetch_add(self.unposted.len() as u64, Relaxed);
        stats::LARGEST_REQUEST.fetch_max(largest.into(), Relaxed);
        stats::MOST_IN_FLIGHT.fetch_max(self.queued - self.completed, Relaxed);
        self.unposted.clear();
        Ok(())
    }

    fn advance_while(&mut self, blocked: impl Fn(&Self) -> bool) -> Result<()> {
        // When nothing was first seen to complete, and when `on_stall` last returned.
        let mut silence: Option<(Instant, Instant)> = None;
        while blocked(self) {
            self.context.check()?;
            self.post()?;
            let count = self.completions()?;
            if count == 0 {
                let (since, checked) =
                    silence.get_or_insert_with(|| (Instant::now(), Instant::now()));
                if checked.elapsed() >= STALL {
                    (self.on_stall)(since.elapsed())?;
                    *checked = Instant::now();
                }
                continue;
            }
            silence = None;
            self.completed += count as u64;
            let completed = self.completed;
            while let Some((_, hold)) = self.holds.pop_front_if(|(until, _)| *until <= completed) {
                self.release(hold)?;
            }
        }
        Ok(())
    }

    fn completions(&mut self) -> io::Result<usize> {
        let started = Instant::now();
        while started.elapsed() < SPIN {
            match self.pair.poll()? {
                0 => std::hint::spin_loop(),
                count => return Ok(count),
            }
        }
        self.pair.wait(SLEEP_MS)
    }

    fn release(&mut self, hold: Hold<'_>) -> Result<()> {
        match hold {
            Hold::Window { len, .. } => self.pinned_bytes -= len,
            Hold::Slice {
                item,
                start,
                len,
                position,
            } => {
                if !item.is_write() {
                    item.scatter(start, self.staging.part(position % Staging::RING, len))?;
                }
                self.tail = position + len;
            }
        }
        Ok(())
    }
}
