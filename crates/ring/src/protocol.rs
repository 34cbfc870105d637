//! The two ends of a ring, over any [`Memory`], so that loom checks the code that ships.
//!
//! A record is a word with its length in bytes, and then those bytes, padded to whole words.
//! Positions count words and never wrap in practice.

#![forbid(unsafe_code)]

use std::io;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

const WORD: usize = size_of::<u64>();
/// The lowest bit of [`Control::State`].
const OPEN: u64 = 1;

/// The words that the ends agree through. Each number is an index, and those that the reader
/// writes have a cache line to themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// Twice the writer's position, plus one while the ring is open.
    State = 0,
    /// A hint: the bytes written to the socket.
    Sent = 1,
    /// A hint: the core on which the writer last ran.
    Core = 2,
    /// The reader's position.
    Head = 16,
    /// The bytes read from the socket.
    Received = 17,
}

/// Control words, which are atomic, and slots for records. All start as zero.
pub trait Memory {
    const SLOTS: u64;

    fn load(&self, word: Control, order: Ordering) -> u64;
    fn store(&self, word: Control, value: u64, order: Ordering);
    /// Compare-and-swap. Returns whether it swapped; a failure is relaxed.
    fn replace(&self, word: Control, old: u64, new: u64, order: Ordering) -> bool;
    /// Flips these bits, and returns the value from before.
    fn flip(&self, word: Control, bits: u64, order: Ordering) -> u64;
    fn get(&self, slot: usize) -> u64;
    fn set(&self, slot: usize, value: u64);
}

fn slot<M: Memory>(position: u64) -> usize {
    (position % M::SLOTS) as usize
}

pub struct Writer<M> {
    memory: M,
    tail: u64,
}

impl<M: Memory> Writer<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, tail: 0 }
    }

    /// Writes all of `bytes` or none, which must then go by the socket. `sent` is the number of
    /// bytes that the socket has taken so far.
    pub fn write(&mut self, bytes: &[u8], sent: u64) -> bool {
        let memory = &self.memory;
        let open = self.tail << 1 | OPEN;
        if memory.load(Control::State, Relaxed) != open
            || memory.load(Control::Received, Acquire) != sent
        {
            return false;
        }
        let used = self.tail.wrapping_sub(memory.load(Control::Head, Acquire));
        let needed = 1 + bytes.len().div_ceil(WORD) as u64;
        if needed > M::SLOTS.saturating_sub(used) {
            return false;
        }
        memory.set(slot::<M>(self.tail), bytes.len() as u64);
        let (words, rest) = bytes.as_chunks();
        for (word, position) in words.iter().zip(self.tail + 1..) {
            memory.set(slot::<M>(position), u64::from_ne_bytes(*word));
        }
        let tail = self.tail + needed;
        if !rest.is_empty() {
            let mut last = [0; WORD];
            last[..rest.len()].copy_from_slice(rest);
            memory.set(slot::<M>(tail - 1), u64::from_ne_bytes(last));
        }
        let published = memory.replace(Control::State, open, tail << 1 | OPEN, Release);
        if published {
            self.tail = tail;
        }
        published
    }

    /// Tells a reader that is spinning to turn to the socket, which has now taken `sent` bytes.
    pub fn note_sent(&self, sent: u64) {
        self.memory.store(Control::Sent, sent, Relaxed);
    }

    pub fn note_core(&self, core: u64) {
        self.memory.store(Control::Core, core, Relaxed);
    }
}

pub struct Reader<M> {
    memory: M,
    head: u64,
    /// While the ring is closed: the writer's last position.
    closed_at: Option<u64>,
}

impl<M: Memory> Reader<M> {
    pub fn new(memory: M) -> Self {
        Self {
            memory,
            head: 0,
            closed_at: Some(0),
        }
    }

    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Whether the ring is closed and was found empty, so that only [`Reader::open`] has any use.
    pub fn is_idle(&self) -> bool {
        self.closed_at == Some(self.head)
    }

    /// Lets the writer use the ring, which wakes nobody. `received` is as for [`Reader::read`].
    pub fn open(&mut self, received: u64) {
        if self.is_idle() {
            self.memory.store(Control::Received, received, Release);
        }
        if self.closed_at.take().is_some() {
            self.memory.flip(Control::State, OPEN, Relaxed);
        }
    }

    /// Sends later bytes by the socket. Returns whether earlier ones are still to be read here.
    #[must_use = "a reader that sleeps with bytes in the ring is never woken for them"]
    pub fn close(&mut self) -> bool {
        let close = || self.memory.flip(Control::State, OPEN, Relaxed) >> 1;
        *self.closed_at.get_or_insert_with(close) != self.head
    }

    pub fn has_unread(&self) -> bool {
        let tail = || self.memory.load(Control::State, Relaxed) >> 1;
        self.closed_at.unwrap_or_else(tail) != self.head
    }

    /// Whether the writer claims to have put more than `received` bytes into the socket.
    pub fn is_behind(&self, received: u64) -> bool {
        self.memory.load(Control::Sent, Relaxed) > received
    }

    /// The core on which the writer claims to have last run.
    pub fn writer_core(&self) -> u64 {
        self.memory.load(Control::Core, Relaxed)
    }

    /// Appends what the ring holds to `bytes`. `received` is the number of bytes read from the
    /// socket so far. Call it after each such read: these bytes come before that read's.
    pub fn read(&mut self, bytes: &mut Vec<u8>, received: u64) -> io::Result<()> {
        if self.is_idle() {
            return Ok(());
        }
        let corrupt = || io::Error::new(io::ErrorKind::InvalidData, "the peer corrupted its ring");
        let memory = &self.memory;
        let tail = memory.load(Control::State, Acquire) >> 1;
        if tail.wrapping_sub(self.head) > M::SLOTS || self.closed_at.is_some_and(|at| at != tail) {
            return Err(corrupt());
        }
        while self.head < tail {
            let len = memory.get(slot::<M>(self.head));
            let words = len.div_ceil(WORD as u64);
            if words >= tail - self.head {
                return Err(corrupt());
            }
            let start = bytes.len();
            bytes.resize(start + words as usize * WORD, 0);
            let copies = bytes[start..].as_chunks_mut().0;
            for (copy, position) in copies.iter_mut().zip(self.head + 1..) {
                *copy = memory.get(slot::<M>(position)).to_ne_bytes();
            }
            bytes.truncate(start + len as usize);
            self.head += 1 + words;
        }
        memory.store(Control::Head, self.head, Release);
        memory.store(Control::Received, received, Release);
        Ok(())
    }
}
