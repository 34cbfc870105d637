//! A named queue of requests. Its one consumer sleeps on the senders' sockets themselves.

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
use crate::stream::Stream;

const READ_AHEAD_TURNS: usize = 256;

pub struct Inbox {
    poller: Poller,
    senders: Mutex<Senders>,
    ready: Mutex<VecDeque<(Arc<Conn>, Frame)>>,
}

#[derive(Default)]
struct Senders {
    conns: HashMap<u64, (Arc<Conn>, Arc<Stream>)>,
    closed: Option<String>,
}

pub enum Received {
    Frame(Arc<Conn>, Frame),
    /// The time ran out, or a signal came.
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

    /// Whether [`Inbox::receive`] would return at once, without looking at the sockets.
    pub fn has_backlog(&self) -> bool {
        let has_frames = !lock(&self.ready).is_empty();
        has_frames || lock(&self.senders).closed.is_some()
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
            let events = self.poller.wait(&mut events, left);
            expired = events.is_empty() || left.is_some_and(|left| left.is_zero());
            events.iter().for_each(|event| self.read(event.data.u64()));
        }
    }

    /// Reads what the sockets hold, from any thread, until `limit` bytes wait for the consumer.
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
            if readable.is_empty() {
                break;
            }
            readable.into_iter().for_each(|token| self.read(token));
        }
        let waiting = lock(&self.ready).len();
        if waiting > 0 {
            self.poller.wake();
        }
        waiting
    }

    fn read(&self, token: u64) {
        if token == WAKER {
            return self.poller.reset_waker();
        }
        let Some((conn, stream)) = lock(&self.senders).conns.get(&token).cloned() else {
            return;
        };
        let mut reader = lock(&conn.reader);
        // Stop at the first whole frame: unread bytes in the socket are the sender's backpressure.
        for _ in 0..READS_PER_TURN {
            let mut found = false;
            let read = reader.read(&stream, &mut |frame| {
                found = true;
                lock(&self.ready).push_back((conn.clone(), frame));
            });
            match read {
                Ok(true) if !found => continue,
                Ok(_) => {}
                Err(error) => {
                    let _ = self.poller.remove(&stream.fd);
                    lock(&self.senders).conns.remove(&token);
                    conn.abort(&error.to_string());
                }
            }
            break;
        }
    }

    /// Fails every request that has no reply yet, and all later ones, with `reason`.
    pub(crate) fn close(&self, reason: &str) {
        let mut senders = lock(&self.senders);
        senders.closed.get_or_insert_with(|| reason.to_owned());
        let conns = std::mem::take(&mut senders.conns);
        drop(senders);
        for (conn, stream) in conns.into_values() {
            let _ = self.poller.remove(&stream.fd);
            send_bye(&conn, reason);
        }
        lock(&self.ready).clear();
        self.poller.wake();
    }
}
