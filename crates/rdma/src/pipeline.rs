//! Keeping a connection's queue full for the length of one transfer.
//!
//! Local memory is registered only while it is in flight: nothing tells when the caller frees
//! it, so a cached registration could point at pages that are no longer its own.
//!
//! Dropping a pipeline deregisters all that its requests name, so after an error the NIC cannot
//! touch the caller's memory (invariant 3).

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ferrule_transfer::{Context, Error, Item};
use ferrule_verbs_sys::{QueuePair, Request};

use crate::memory::{Pinned, Staging};
use crate::nic::Nic;
use crate::split::{End, cut, requests};
use crate::stats;
use crate::wire::Grant;

/// Below this, copying costs less than the two system calls of a registration.
const DIRECT_FROM: usize = 512 << 10;
/// One window is registered while the one before it moves.
const WINDOW: usize = 32 << 20;
const MOST_PINNED: usize = 2 * WINDOW;
/// Likewise one slice of the ring is copied while the others move.
const SLICE: usize = Staging::RING / 4;
/// A small request completes in microseconds, and sleeping costs more than that.
const SPIN: Duration = Duration::from_micros(30);
const SLEEP_MS: u16 = 5;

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

type Result<T> = std::result::Result<T, Stop>;

/// Local memory that requests are using.
enum Hold<'a> {
    Window {
        len: usize,
        _pinned: Pinned,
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
    /// Requests are numbered in order, which is also how they complete.
    queued: u64,
    completed: u64,
    unposted: Vec<Request>,
    /// Each with the count of completions at which it is free.
    holds: VecDeque<(u64, Hold<'a>)>,
    pinned_bytes: usize,
    /// False once a registration is refused (memlock, a file mapping, a GPU without dma-buf).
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
    ) -> Result<Self> {
        Ok(Self {
            staging: Staging::take(nic)?,
            nic,
            pair,
            limits,
            context,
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

    pub fn add(&mut self, item: &'a Item, grant: &Grant) -> Result<()> {
        for (start, len) in cut((0, item.len()), WINDOW) {
            if !self.add_direct(item, grant, start, len)? {
                for (start, len) in cut((start, len), SLICE) {
                    self.add_staged(item, grant, start, len)?;
                }
            }
        }
        Ok(())
    }

    /// Waits for all that has been added.
    pub fn drain(&mut self) -> Result<()> {
        self.advance_while(|this| this.completed < this.queued)
    }

    pub fn finish(mut self) -> Result<()> {
        self.drain()?;
        self.staging.give_back(self.nic);
        Ok(())
    }

    fn add_direct(&mut self, item: &Item, grant: &Grant, start: usize, len: usize) -> Result<bool> {
        if !self.may_pin || len < DIRECT_FROM || !item.local_layout().is_contiguous() {
            return Ok(false);
        }
        self.advance_while(|this| this.pinned_bytes + len > MOST_PINNED)?;
        self.post()?;
        let range = (item.local_layout().offset() + start, len);
        let Ok(pinned) = Pinned::for_requests(self.nic, item.local(), range, !item.is_write())
        else {
            self.may_pin = false;
            return Ok(false);
        };
        let local = End {
            address: pinned.registration.base,
            key: pinned.registration.lkey,
        };
        self.queue_runs(
            item.is_write(),
            local,
            grant,
            item.remote_layout().runs(start, len),
        )?;
        self.holds.push_back((
            self.queued,
            Hold::Window {
                len,
                _pinned: pinned,
            },
        ));
        self.pinned_bytes += len;
        stats::BYTES_DIRECT.fetch_add(len as u64, Relaxed);
        Ok(true)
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
        while blocked(self) {
            self.context.check()?;
            self.post()?;
            self.completed += self.completions()? as u64;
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
