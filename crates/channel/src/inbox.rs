//! A named queue of requests. Its one consumer sleeps on the senders' sockets themselves.
//!
//! While the consumer is awake it polls the rings of its latest senders too. Only the consumer opens
//! a ring, and it closes them all before it sleeps.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use crate::calls::READS_PER_TURN;
use crate::conn::Conn;
use crate::frame::{Frame, Header, Kind};
use crate::lock;
use crate::poller::{Poller, WAKER};
use crate::rings::{Rings, Sight};
use crate::spin::{Budget, Spin};
use crate::stream::Stream;

const READ_AHEAD_TURNS: usize = 256;
/// The most rings that are open at once, since each look goes through them all.
const MOST_POLLED: usize = 16;

pub struct Inbox {
    poller: Poller,
    senders: Mutex<Senders>,
    ready: Mutex<VecDeque<(Arc<Conn>, Frame)>>,
    budget: Budget,
    /// The spin that is under way. An event loop's lasts for several calls of `receive`.
    spin: Mutex<Option<Spin>>,
}

#[derive(Default)]
struct Senders {
    conns: HashMap<u64, (Arc<Conn>, Arc<Stream>)>,
    /// Those whose rings are open, oldest first.
    polled: VecDeque<(u64, Arc<Stream>)>,
    closed: Option<String>,
}

impl Senders {
    fn open_rings(&self) -> impl Iterator<Item = (u64, &Rings)> {
        let polled = self.polled.iter();
        polled.filter_map(|(token, stream)| Some((*token, stream.rings.as_ref()?)))
    }
}

pub enum Received {
    Frame(Arc<Conn>, Frame),
    /// The time ran out, or a signal may have come.
    Nothing,
    Closed,
}

/// Sends `Bye`. The node's thread then discards what the peer sends until the peer hangs up:
/// closing a TCP socket with unread bytes would reset it, and could lose the last replies.
pub(crate) fn send_bye(conn: &Conn, reason: &str) {
    conn.send(Header::of(Kind::Bye), &[b"", reason.as_bytes()]);
    let mut state = lock(&conn.state);
    state.reading = false;
    conn.update_interest(&mut state);
}

impl Inbox {
    pub(crate) fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            poller: Poller::new()?,
            senders: Mutex::default(),
            ready: Mutex::default(),
            budget: Budget::new(),
            spin: Mutex::default(),
        }))
    }

    /// Readable when [`Inbox::receive`] has something other than a backlog.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    /// Takes over the reading of `conn`, which is marked as being read.
    pub(crate) fn adopt(&self, conn: Arc<Conn>) {
        let Some(stream) = lock(&conn.state).stream.clone() else {
            return;
        };
        let mut senders = lock(&self.senders);
        if let Some(reason) = &senders.closed {
            return send_bye(&conn, reason);
        }
        match self.poller.add(&stream.fd, conn.id, EventFlags::IN) {
            Ok(()) => drop(senders.conns.insert(conn.id, (conn, stream))),
            Err(error) => conn.abort(&error.to_string()),
        }
    }

    pub(crate) fn post(&self, conn: Arc<Conn>, frame: Frame) {
        lock(&self.ready).push_back((conn, frame));
        self.poller.wake();
    }

    /// Whether [`Inbox::receive`] must be called again before sleeping on [`Inbox::fd`]: it has
    /// something at hand, or rings that it has yet to close.
    pub fn has_backlog(&self) -> bool {
        let has_frames = !lock(&self.ready).is_empty();
        let senders = lock(&self.senders);
        has_frames || senders.closed.is_some() || !senders.polled.is_empty()
    }

    /// How many connections it has now.
    pub fn senders(&self) -> usize {
        lock(&self.senders).conns.len()
    }

    /// A frame that has already been read, without a system call.
    pub fn pop(&self) -> Option<(Arc<Conn>, Frame)> {
        lock(&self.ready).pop_front()
    }

    pub fn receive(&self, timeout: Option<Duration>) -> Received {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        let mut events = [MaybeUninit::uninit(); 32];
        let mut expired = false;
        loop {
            if let Some((conn, frame)) = self.pop() {
                return Received::Frame(conn, frame);
            }
            if lock(&self.senders).closed.is_some() {
                return Received::Closed;
            }
            if expired {
                return Received::Nothing;
            }
            let left = deadline.map(|at| at.saturating_duration_since(Instant::now()));
            let is_polling = !lock(&self.senders).polled.is_empty();
            let wait = if is_polling {
                Some(Duration::ZERO)
            } else {
                left
            };
            let events = self.poller.wait(&mut events, wait);
            expired = left.is_some_and(|left| left.is_zero());
            let from_rings = is_polling && self.read_rings();
            for token in events.iter().map(|event| event.data.u64()) {
                let frames = self.read(token);
                self.poll_ring_of(token, frames);
            }
            if from_rings || !events.is_empty() {
                if is_polling {
                    self.end_spin(true);
                    self.budget.note_batch(lock(&self.ready).len());
                }
            } else if !is_polling {
                expired = true;
            } else if !self.keep_spinning() {
                self.end_spin(false);
                self.close_rings(0);
                // A signal does not interrupt a spin, and must not wait for the next message.
                expired |= deadline.is_none();
            }
        }
    }

    /// Opens the ring of a sender that has just sent `frames`, if more are likely to come soon.
    fn poll_ring_of(&self, token: u64, frames: usize) {
        let senders = lock(&self.senders);
        let Some((conn, stream)) = senders.conns.get(&token) else {
            return;
        };
        let is_wanted = stream.incoming_ring().is_some()
            && senders.open_rings().all(|(open, _)| open != token)
            && (frames > 1 || self.budget.allows_spin());
        if !is_wanted {
            return;
        }
        let (conn, stream) = (conn.clone(), stream.clone());
        drop(senders);
        // Another thread may be reading ahead, and closing the inbox hands the reading on.
        let (reader, mut senders) = (lock(&conn.reader), lock(&self.senders));
        if let Some(rings) = &stream.rings
            && senders.conns.contains_key(&token)
        {
            rings.open();
            senders.polled.push_back((token, stream));
        }
        drop((senders, reader));
        self.close_rings(MOST_POLLED);
    }

    /// Reads the open rings. Returns whether any had bytes.
    fn read_rings(&self) -> bool {
        let mut unread = [WAKER; MOST_POLLED + 1];
        let mut count = 0;
        for (token, rings) in lock(&self.senders).open_rings() {
            unread[count] = token;
            count += usize::from(rings.has_unread());
        }
        for &token in &unread[..count] {
            self.read(token);
        }
        count > 0
    }

    /// Closes all but the latest `keep` rings, and reads what is left in them.
    fn close_rings(&self, keep: usize) {
        loop {
            let mut senders = lock(&self.senders);
            if senders.polled.len() <= keep {
                return;
            }
            let oldest = senders.polled.pop_front();
            drop(senders);
            if let Some((token, stream)) = oldest
                && stream.rings.as_ref().is_some_and(Rings::close)
            {
                self.read(token);
            }
        }
    }

    /// After a look that found nothing: pauses, or returns false if it is time to sleep.
    fn keep_spinning(&self) -> bool {
        if !self.budget.has_credit() {
            return false;
        }
        let peer_is_on_this_core = lock(&self.senders)
            .open_rings()
            .any(|(_, rings)| rings.look() == Sight::PeerOnThisCore);
        lock(&self.spin)
            .get_or_insert_with(Spin::begin)
            .pause(peer_is_on_this_core)
    }

    fn end_spin(&self, answered: bool) {
        if let Some(spin) = lock(&self.spin).take() {
            self.budget.settle(&spin, answered);
        }
    }

    /// Reads what has been sent, from any thread, until `limit` bytes wait for the consumer.
    /// Returns the number of frames that wait.
    pub fn read_ahead(&self, limit: usize) -> usize {
        let size = |frame: &Frame| frame.parts.iter().map(Vec::len).sum::<usize>();
        let mut events = [MaybeUninit::uninit(); 32];
        // Bounded, since a sender may write as fast as this reads.
        for _ in 0..READ_AHEAD_TURNS {
            if limit < usize::MAX
                && lock(&self.ready)
                    .iter()
                    .map(|(_, frame)| size(frame))
                    .sum::<usize>()
                    >= limit
            {
                break;
            }
            let events = self.poller.wait(&mut events, Some(Duration::ZERO));
            let tokens = events.iter().map(|event| event.data.u64());
            let readable: Vec<_> = tokens.filter(|&token| token != WAKER).collect();
            if !self.read_rings() && readable.is_empty() {
                break;
            }
            for token in readable {
                self.read(token);
            }
        }
        let waiting = lock(&self.ready).len();
        if waiting > 0 {
            self.poller.wake();
        }
        waiting
    }

    /// The head of each frame that has been read and waits for the consumer.
    pub fn waiting_heads(&self) -> Vec<Vec<u8>> {
        lock(&self.ready)
            .iter()
            .map(|(_, frame)| frame.parts.first().cloned().unwrap_or_default())
            .collect()
    }

    /// Returns the number of frames that it found.
    fn read(&self, token: u64) -> usize {
        if token == WAKER {
            self.poller.reset_waker();
            return 0;
        }
        let Some((conn, stream)) = lock(&self.senders).conns.get(&token).cloned() else {
            return 0;
        };
        let mut found = 0;
        let mut reader = lock(&conn.reader);
        // Stop at the first whole frame: unread bytes in the socket are the sender's backpressure.
        for _ in 0..READS_PER_TURN {
            let read = reader.read(&stream, &mut |frame| {
                found += 1;
                lock(&self.ready).push_back((conn.clone(), frame));
            });
            match read {
                Ok(true) if found == 0 => continue,
                Ok(_) => {}
                Err(error) => {
                    let _ = self.poller.remove(&stream.fd);
                    let mut senders = lock(&self.senders);
                    senders.conns.remove(&token);
                    senders.polled.retain(|&(open, _)| open != token);
                    drop(senders);
                    conn.abort(&error.to_string());
                }
            }
            break;
        }
        found
    }

    /// Fails every request that has no reply yet, and all later ones, with `reason`.
    pub(crate) fn close(&self, reason: &str) {
        let mut senders = lock(&self.senders);
        senders.closed.get_or_insert_with(|| reason.to_owned());
        let conns = std::mem::take(&mut senders.conns);
        senders.polled.clear();
        drop(senders);
        for (conn, stream) in conns.into_values() {
            let _ = self.poller.remove(&stream.fd);
            send_bye(&conn, reason);
        }
        lock(&self.ready).clear();
        self.poller.wake();
    }
}
