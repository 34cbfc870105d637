//! The rings beside a Unix socket, one for each direction. `ferrule_ring` has their protocol.
//!
//! A direction gets its ring once it is busy. The writer makes it, and passes the descriptor along
//! with a frame. Nothing answers that: a ring that the reader cannot map is never opened.
//!
//! Both locks here are leaves.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ferrule_ring::{Reader, Shared, Writer, current_core};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recv, recvmsg, sendmsg,
};

use crate::lock;

/// A direction is busy once it carries this many small frames within this time.
const BUSY_FRAMES: u32 = 32;
const BUSY_WITHIN: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Rings {
    outgoing: Mutex<Outgoing>,
    incoming: Mutex<Option<Reader<Shared>>>,
    /// Copies from `incoming`, so that a reader that does not spin pays next to nothing: whether
    /// there is a ring, and whether it is not idle.
    is_mapped: AtomicBool,
    is_active: AtomicBool,
    /// The bytes that have been read from the socket.
    received: AtomicU64,
}

#[derive(Default)]
struct Outgoing {
    ring: Option<Writer<Shared>>,
    /// The bytes that the socket has taken, and the frames that the ring has.
    sent: u64,
    carried: u64,
    /// Until there is a ring: the frames since a time.
    recent: Option<(u32, Instant)>,
}

/// What a spinning reader sees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sight {
    InRing,
    InSocket,
    /// No bytes, and the peer cannot send any until this thread gives way.
    PeerOnThisCore,
    Nothing,
}

impl Sight {
    pub fn has_bytes(self) -> bool {
        matches!(self, Self::InRing | Self::InSocket)
    }
}

impl Outgoing {
    /// Counts a frame, and says whether it makes this direction busy.
    fn turns_busy(&mut self) -> bool {
        let (frames, since) = self.recent.get_or_insert_with(|| (0, Instant::now()));
        *frames += 1;
        if *frames < BUSY_FRAMES {
            return false;
        }
        let is_busy = since.elapsed() < BUSY_WITHIN;
        self.recent = None;
        is_busy
    }

    /// Sends `frame` with a new ring. Returns how much the socket took.
    fn offer(&mut self, socket: &OwnedFd, frame: &[u8]) -> io::Result<usize> {
        let (memory, file) = Shared::create()?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let files = [file.as_fd()];
        control.push(SendAncillaryMessage::ScmRights(&files));
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        let written = sendmsg(socket, &[IoSlice::new(frame)], &mut control, flags)?;
        self.ring = Some(Writer::new(memory));
        self.note_sent(written);
        Ok(written)
    }

    fn note_sent(&mut self, count: usize) {
        self.sent += count as u64;
        if let Some(ring) = &self.ring {
            ring.note_core(current_core());
            ring.note_sent(self.sent);
        }
    }
}

impl Rings {
    /// For one whole frame, with nothing queued before it. Returns how much of it has been sent.
    /// The rest is for a plain write to the socket, which also reports any error.
    pub fn send(&self, socket: &OwnedFd, frame: &[u8]) -> usize {
        let outgoing = &mut *lock(&self.outgoing);
        if let Some(ring) = &mut outgoing.ring {
            if !ring.write(frame, outgoing.sent) {
                return 0;
            }
            ring.note_core(current_core());
            outgoing.carried += 1;
            frame.len()
        } else if outgoing.turns_busy() {
            // With no memory or descriptor to spare now, it is tried again later.
            outgoing.offer(socket, frame).unwrap_or(0)
        } else {
            0
        }
    }

    /// The frames that have been sent through shared memory.
    pub fn carried(&self) -> u64 {
        lock(&self.outgoing).carried
    }

    pub fn note_sent(&self, count: usize) {
        lock(&self.outgoing).note_sent(count);
    }

    pub fn note_received(&self, count: usize) {
        self.received.fetch_add(count as u64, Relaxed);
    }

    /// Reads the socket, and takes the ring if the peer offers one.
    pub fn receive(&self, socket: &OwnedFd, buffer: &mut [u8]) -> rustix::io::Result<usize> {
        let got = match self.can_open() {
            true => recv(socket, buffer, RecvFlags::empty())?.0,
            false => self.receive_with_offer(socket, buffer)?,
        };
        self.note_received(got);
        Ok(got)
    }

    fn receive_with_offer(&self, socket: &OwnedFd, buffer: &mut [u8]) -> rustix::io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(buffer)];
        let got = recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(mut files) = message
                && let Some(file) = files.next()
                && let Ok(memory) = Shared::map(file.as_fd())
            {
                *lock(&self.incoming) = Some(Reader::new(memory));
                self.is_mapped.store(true, Relaxed);
            }
        }
        Ok(got)
    }

    /// `None` if there is no incoming ring, as in a forked child.
    fn with_incoming<R>(&self, work: impl FnOnce(&mut Reader<Shared>) -> R) -> Option<R> {
        let mut incoming = lock(&self.incoming);
        let ring = incoming.as_mut()?;
        let result = (!ring.memory().is_inherited()).then(|| work(ring));
        self.is_active.store(!ring.is_idle(), Relaxed);
        result
    }

    /// Whether the incoming ring is open, or has bytes left.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    /// Appends the ring's bytes, which come before those of the last read of the socket.
    pub fn read(&self, bytes: &mut Vec<u8>) -> io::Result<()> {
        self.with_incoming(|ring| ring.read(bytes, self.received.load(Relaxed)))
            .unwrap_or(Ok(()))
    }

    pub fn can_open(&self) -> bool {
        self.is_mapped.load(Relaxed)
    }

    /// From now on bytes may arrive without making the socket readable.
    ///
    /// No other thread may be reading: it could put these bytes before some that it has in hand.
    pub fn open(&self) {
        if self.can_open() {
            self.with_incoming(|ring| ring.open(self.received.load(Relaxed)));
        }
    }

    /// Call it before anyone sleeps on the socket. Returns whether there are bytes to read first.
    #[must_use]
    pub fn close(&self) -> bool {
        self.is_active() && self.with_incoming(Reader::close) == Some(true)
    }

    pub fn has_unread(&self) -> bool {
        self.is_active() && self.with_incoming(|ring| ring.has_unread()) == Some(true)
    }

    pub fn look(&self) -> Sight {
        let look = |ring: &mut Reader<Shared>| {
            if ring.has_unread() {
                Sight::InRing
            } else if ring.is_behind(self.received.load(Relaxed)) {
                Sight::InSocket
            } else if ring.writer_core() == current_core() {
                Sight::PeerOnThisCore
            } else {
                Sight::Nothing
            }
        };
        self.with_incoming(look).unwrap_or(Sight::Nothing)
    }
}
