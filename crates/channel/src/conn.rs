//! One connection: its state, its sending side and its end. Replies are in `calls`.
//!
//! Locks are taken in the order `out`, `state`. `state` is never held across a wait.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use crate::calls::Slot;
use crate::frame::{Decoder, Frame, Header, Kind};
use crate::inbox::Inbox;
use crate::lock;
use crate::node::Node;
use crate::outbox::{Outbox, SMALL};
use crate::reactor::Command;
use crate::rings::Rings;
use crate::spin::Budget;
use crate::stream::{Reader, Stream};

pub struct Conn {
    pub(crate) id: u64,
    pub(crate) node: Arc<Node>,
    pub(crate) state: Mutex<State>,
    /// Signalled when replies were delivered, the reader left, or the queue shrank.
    changed: Condvar,
    pub(crate) reader: Mutex<Reader>,
    out: Mutex<Outbox>,
    queued: AtomicUsize,
    /// For the waits for its replies.
    pub(crate) budget: Budget,
}

pub(crate) struct Heartbeat {
    pub timeout: Duration,
    pub last_received: Instant,
    pub last_sent: Instant,
    /// On the accepting side, the inbox that is told when the peer is lost.
    pub inbox: Option<Arc<Inbox>>,
}

#[derive(Default)]
pub(crate) struct State {
    pub stream: Option<Arc<Stream>>,
    /// The frame that every call gets once the connection has ended.
    pub end: Option<Frame>,
    pub slots: HashMap<u64, Arc<Slot>>,
    pub last_id: u64,
    /// Slots whose completion the node must announce.
    pub watched: usize,
    /// Slots that an event loop waits for, and whether that loop could not take the socket.
    pub awaited: usize,
    pub left_to_node: bool,
    /// A thread is reading the socket, or an inbox owns its reading for good.
    pub reading: bool,
    /// Calls were made lately. The caller will probably read the replies itself, so the node's
    /// thread, which each of them would wake, only polls it on a timer.
    pub hot: bool,
    pub used: bool,
    pub heartbeat: Option<Heartbeat>,
    wants_write: bool,
    interest: Option<EventFlags>,
    waiters: usize,
}

impl Conn {
    pub(crate) fn new(node: &Arc<Node>) -> Arc<Self> {
        let conn = Arc::new(Self {
            id: node.next_token(),
            node: node.clone(),
            state: Mutex::default(),
            changed: Condvar::new(),
            reader: Mutex::new(Reader::new(Decoder::reusing(node.pool.clone()))),
            out: Mutex::default(),
            queued: AtomicUsize::new(0),
            budget: Budget::new(),
        });
        lock(&node.conns).insert(conn.id, conn.clone());
        conn
    }

    /// Bytes accepted for sending that the socket has not yet taken.
    pub fn queued(&self) -> usize {
        self.queued.load(Relaxed)
    }

    /// The frames that it has sent through shared memory. It is 0 once the connection has ended.
    pub fn sent_by_ring(&self) -> u64 {
        let state = lock(&self.state);
        let rings = state
            .stream
            .as_ref()
            .and_then(|stream| stream.rings.as_ref());
        rings.map_or(0, Rings::carried)
    }

    /// Whether `size` more bytes keep the queue within `limit`. An empty queue takes any frame.
    pub fn has_room(&self, size: usize, limit: usize) -> bool {
        let queued = self.queued();
        queued == 0 || queued.saturating_add(size) <= limit
    }

    pub fn wait_for_room(&self, size: usize, limit: usize, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        let mut state = lock(&self.state);
        while state.end.is_none() && !self.has_room(size, limit) {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return false;
            }
            state = self.wait_for_change(state, left);
        }
        true
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.node
    }

    /// Whether [`Conn::send`] would very likely return without waiting.
    pub fn is_quick(&self, size: usize) -> bool {
        size <= SMALL && self.out.try_lock().is_ok()
    }

    /// Writes or queues one frame, and keeps no reference to `parts`. After the end it is dropped.
    pub fn send(&self, header: Header, parts: &[&[u8]]) {
        let large = parts.iter().map(|part| part.len()).sum::<usize>() > SMALL;
        let mut out = lock(&self.out);
        let mut state = lock(&self.state);
        if state.end.is_some() {
            return;
        }
        let (stream, backed_up) = (state.stream.clone(), state.wants_write);
        if large {
            // Stop write events, which would keep waking the reactor while `out` is held.
            state.wants_write = false;
            self.update_interest(&mut state);
        }
        drop(state);
        if !large {
            out.push(stream.as_deref().filter(|_| !backed_up), header, parts);
        } else if let Err(error) = out.stream_out(stream.as_deref(), header, parts) {
            self.abort(&error.to_string());
        }
        self.note_queue(out);
    }

    /// For the node's thread, which must not wait for a sender.
    pub(crate) fn flush(&self) {
        let Ok(mut out) = self.out.try_lock() else {
            return std::thread::yield_now();
        };
        let stream = lock(&self.state).stream.clone();
        if let Some(stream) = stream {
            out.flush(&stream);
        }
        self.note_queue(out);
    }

    fn note_queue(&self, mut out: MutexGuard<'_, Outbox>) {
        if out.len() == 0 && self.queued() == 0 {
            return;
        }
        let mut state = lock(&self.state);
        if state.end.is_some() {
            out.discard();
        }
        self.queued.store(out.len(), Relaxed);
        state.wants_write = out.len() > 0;
        self.update_interest(&mut state);
        self.notify(&state);
    }

    /// Gives the connection its socket. `nonces` counts the records already written and read.
    pub(crate) fn attach(&self, mut stream: Stream, nonces: (u64, u64)) {
        stream.rings = (self.node.uses_rings && stream.cipher.is_none()).then(Rings::default);
        lock(&self.reader).nonce = nonces.1;
        let mut out = lock(&self.out);
        out.nonce = nonces.0;
        let stream = Arc::new(stream);
        let mut state = lock(&self.state);
        if state.end.is_some() {
            return;
        }
        state.stream = Some(stream.clone());
        self.update_interest(&mut state);
        self.notify(&state);
        drop(state);
        out.flush(&stream);
        self.note_queue(out);
    }

    /// Ends the connection now. Calls that have no reply yet fail with `reason`.
    pub fn abort(&self, reason: &str) {
        self.finish(Frame::notice(Kind::Lost, reason));
    }

    /// Ends a connection that could not be made, as refused if the peer's end is not the cause.
    pub(crate) fn fail_to_connect(&self, error: &io::Error) {
        let (kind, reason) = match Errno::from_io_error(error) {
            Some(Errno::MFILE | Errno::NFILE) => (
                Kind::Refused,
                "this process has too many open files (ulimit -n)".to_owned(),
            ),
            None if error.kind() == io::ErrorKind::PermissionDenied => {
                (Kind::Refused, error.to_string())
            }
            _ => (Kind::Lost, error.to_string()),
        };
        self.finish(Frame::notice(kind, &reason));
    }

    pub(crate) fn finish(&self, end: Frame) {
        let mut state = lock(&self.state);
        if state.end.is_some() {
            return;
        }
        state.end = Some(end.clone());
        self.update_interest(&mut state);
        if let Some(stream) = state.stream.take() {
            // Wakes a thread that is polling it, and ends it for forked children too.
            let _ = shutdown(&stream.fd, Shutdown::Both);
        }
        let mut slots: Vec<_> = std::mem::take(&mut state.slots).into_iter().collect();
        slots.sort_unstable_by_key(|(id, _)| *id);
        for (_, slot) in slots {
            slot.fill(end.clone(), &self.node, &mut state);
        }
        self.queued.store(0, Relaxed);
        self.notify(&state);
        let inbox = state.heartbeat.take().and_then(|heartbeat| heartbeat.inbox);
        drop(state);
        if let Ok(mut out) = self.out.try_lock() {
            out.discard();
        }
        let this = lock(&self.node.conns).remove(&self.id);
        if let (Some(inbox), Some(this)) = (inbox, this) {
            inbox.post(this, end);
        }
    }

    /// Tells the node's thread which events of this socket are its to handle.
    ///
    /// With no reader, the ring is open only while the node's timer is what finds the replies.
    pub(crate) fn update_interest(&self, state: &mut State) {
        let Some(stream) = &state.stream else { return };
        let mut flags = EventFlags::empty();
        let urgent = state.watched > 0 || (state.awaited > 0 && state.left_to_node);
        flags.set(EventFlags::IN, !state.reading && (!state.hot || urgent));
        flags.set(EventFlags::OUT, state.wants_write);
        if let Some(rings) = &stream.rings
            && !state.reading
            && state.end.is_none()
        {
            if !flags.contains(EventFlags::IN) && state.awaited == 0 {
                rings.open();
            } else if rings.close() {
                self.node.command(Command::Read(self.id));
            }
        }
        let wanted = Some(flags).filter(|flags| !flags.is_empty() && state.end.is_none());
        let poller = &self.node.poller;
        let result = match (state.interest, wanted) {
            (old, new) if old == new => return,
            (_, None) => poller.remove(&stream.fd),
            (None, Some(flags)) => poller.add(&stream.fd, self.id, flags),
            (Some(_), Some(flags)) => poller.modify(&stream.fd, self.id, flags),
        };
        match result {
            Ok(()) => state.interest = wanted,
            // Nothing would watch this socket. Shut it down, so that its calls fail and don't hang.
            Err(_) => drop(shutdown(&stream.fd, Shutdown::Both)),
        }
    }

    pub(crate) fn notify(&self, state: &State) {
        if state.waiters > 0 {
            self.changed.notify_all();
        }
    }

    pub(crate) fn wait_for_change<'a>(
        &self,
        mut state: MutexGuard<'a, State>,
        timeout: Duration,
    ) -> MutexGuard<'a, State> {
        state.waiters += 1;
        let woken = self.changed.wait_timeout(state, timeout);
        let mut state = woken.unwrap_or_else(|poisoned| poisoned.into_inner()).0;
        state.waiters -= 1;
        state
    }
}
