//! Requests that want a reply, and who reads the replies.
//!
//! One thread at a time reads a connection, and delivers every reply that it finds. A waiting
//! caller takes that role if it is free, and otherwise sleeps until the reader has delivered.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use crate::collector::Expectation;
use crate::conn::{Conn, State};
use crate::frame::{Frame, Header, Kind};
use crate::lock;
use crate::node::Node;
use crate::rings::Sight;
use crate::spin::Spin;
use crate::stream::Stream;

/// Reads of one connection in a row, before its reader looks at the clock or at others.
pub(crate) const READS_PER_TURN: usize = 16;
/// A caller that does not wait empties its ring this often, or the replies would overflow it.
const CALLS_PER_READ: u64 = 256;
/// While waiting for one of several calls, how often the others are checked for a failure.
const FAILURE_CHECK: Duration = Duration::from_millis(15);

#[derive(Default)]
pub(crate) struct Slot {
    /// The reply's kind, or 0 before it arrives.
    kind: AtomicU8,
    content: Mutex<Content>,
}

#[derive(Default)]
struct Content {
    frame: Option<Frame>,
    /// What the node announces when the reply arrives.
    token: Option<u64>,
    expectations: Vec<Weak<Expectation>>,
}

impl Slot {
    pub fn fill(&self, frame: Frame, node: &Node, state: &mut State) {
        let kind = frame.header.kind;
        let mut content = lock(&self.content);
        content.frame = Some(frame);
        self.kind.store(kind as u8, Ordering::Release);
        if let Some(token) = content.token {
            // The watchers of a connection's end are not counted.
            state.watched = state.watched.saturating_sub(1);
            node.announce(token);
        }
        state.awaited -= usize::from(!content.expectations.is_empty());
        for expectation in content.expectations.iter().filter_map(Weak::upgrade) {
            expectation.note(kind != Kind::Reply);
        }
    }
}

/// The claim to one reply. Dropping it discards the reply.
pub struct Ticket {
    pub(crate) conn: Arc<Conn>,
    slot: Arc<Slot>,
    expects_reply: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Waited {
    All,
    /// The ticket at this index has something other than a result.
    Failed(usize),
    NotYet,
}

impl Conn {
    /// Sends a request, as [`Conn::send`] does.
    pub fn call(self: &Arc<Self>, rank: u32, parts: &[&[u8]]) -> Ticket {
        let (ticket, id) = self.reserve(true);
        self.send(
            Header {
                kind: Kind::Request,
                rank,
                id,
            },
            parts,
        );
        if id % CALLS_PER_READ == 0 {
            drop(self.poll_ring());
        }
        ticket
    }

    /// A ticket that completes when the connection ends.
    pub fn ending(self: &Arc<Self>) -> Ticket {
        self.reserve(false).0
    }

    fn reserve(self: &Arc<Self>, expects_reply: bool) -> (Ticket, u64) {
        let slot = Arc::new(Slot::default());
        let mut state = lock(&self.state);
        state.last_id += 1;
        let id = state.last_id;
        if let Some(end) = state.end.clone() {
            slot.fill(end, &self.node, &mut state);
        } else {
            state.slots.insert(id, slot.clone());
            state.used |= expects_reply;
            if expects_reply && !state.hot {
                state.hot = true;
                self.update_interest(&mut state);
                self.node.note_hot(self.clone());
            }
        }
        (
            Ticket {
                conn: self.clone(),
                slot,
                expects_reply,
            },
            id,
        )
    }

    /// Reads and delivers what has arrived, unless another thread is doing so.
    pub(crate) fn poll_replies(&self) -> MutexGuard<'_, State> {
        let state = lock(&self.state);
        if state.reading {
            return state;
        }
        self.read_turn(state, None).0
    }

    /// As [`Conn::poll_replies`], but only if the ring has bytes.
    pub(crate) fn poll_ring(&self) -> MutexGuard<'_, State> {
        let state = lock(&self.state);
        if state.reading || !state.stream.as_deref().is_some_and(Stream::ring_has_unread) {
            return state;
        }
        self.read_turn(state, None).0
    }

    /// The reactor's periodic poll of a hot connection. Returns whether it is still hot.
    pub(crate) fn cool(&self) -> bool {
        let mut state = lock(&self.state);
        state.hot = std::mem::take(&mut state.used) && state.end.is_none();
        let hot = state.hot;
        self.update_interest(&mut state);
        drop(state);
        if hot {
            drop(self.poll_replies());
        }
        hot
    }

    /// Takes the reader's role for one turn, after waiting up to `wait` for bytes.
    fn read_turn<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        wait: Option<Duration>,
    ) -> (MutexGuard<'a, State>, bool) {
        let Some(stream) = state.stream.clone() else {
            return (state, false);
        };
        state.reading = true;
        if wait.is_some() {
            self.update_interest(&mut state);
        }
        drop(state);
        let ready = wait.is_none_or(|timeout| self.wait_for_bytes(&stream, timeout));
        if ready {
            let (mut reader, mut frames) = (lock(&self.reader), 0);
            let mut deliver = |frame| {
                frames += 1;
                self.deliver(frame);
            };
            for _ in 0..READS_PER_TURN {
                match reader.read(&stream, &mut deliver) {
                    Ok(true) => continue,
                    Ok(false) => {}
                    Err(error) => self.abort(&error.to_string()),
                }
                break;
            }
            self.budget.note_batch(frames);
        }
        let mut state = lock(&self.state);
        state.reading = false;
        self.update_interest(&mut state);
        self.notify(&state);
        (state, ready)
    }

    /// For the reader. False after the timeout, and after a signal.
    fn wait_for_bytes(&self, stream: &Stream, timeout: Duration) -> bool {
        if let Some(rings) = stream.incoming_ring() {
            if rings.has_unread() {
                return true;
            }
            if !timeout.is_zero() {
                if self.budget.allows_spin() {
                    rings.open();
                    let (mut spin, mut sight) = (Spin::begin(), rings.look());
                    while !sight.has_bytes() && spin.pause(sight == Sight::PeerOnThisCore) {
                        sight = rings.look();
                    }
                    self.budget.settle(&spin, sight.has_bytes());
                }
                if rings.has_unread() || rings.close() {
                    return true;
                }
            }
        }
        stream.ready(PollFlags::IN, timeout)
    }

    fn deliver(&self, frame: Frame) {
        let Header { kind, id, .. } = frame.header;
        if matches!(kind, Kind::Bye | Kind::Refused) {
            return self.finish(frame);
        }
        let mut state = lock(&self.state);
        if let Some(heartbeat) = &mut state.heartbeat {
            heartbeat.last_received = Instant::now();
            if kind == Kind::Request {
                // The node answers these itself, which shows that the route and the key work.
                drop(state);
                return self.send(
                    Header {
                        kind: Kind::Reply,
                        rank: 0,
                        id,
                    },
                    &[],
                );
            }
        }
        if matches!(kind, Kind::Reply | Kind::Raised | Kind::Dropped)
            && let Some(slot) = state.slots.remove(&id)
        {
            slot.fill(frame, &self.node, &mut state);
        }
    }
}

impl Ticket {
    pub fn node(&self) -> &Arc<Node> {
        &self.conn.node
    }

    pub fn is_complete(&self) -> bool {
        self.slot.kind.load(Ordering::Acquire) != 0
    }

    fn has_failed(&self) -> bool {
        ![0, Kind::Reply as u8].contains(&self.slot.kind.load(Ordering::Acquire))
    }

    /// Takes the reply. Only the first call gets it.
    pub fn take(&self) -> Option<Frame> {
        lock(&self.slot.content).frame.take()
    }

    /// Returns whether the reply is there. A signal ends the wait early.
    pub fn wait(&self, timeout: Duration) -> bool {
        let conn = &*self.conn;
        let deadline = Instant::now() + timeout;
        let (mut left, mut go_on) = (timeout, true);
        let mut state = lock(&conn.state);
        while go_on && !self.is_complete() {
            if state.reading || state.stream.is_none() {
                state = conn.wait_for_change(state, left);
            } else {
                (state, go_on) = conn.read_turn(state, Some(left));
            }
            left = deadline.saturating_duration_since(Instant::now());
            go_on &= !left.is_zero();
        }
        self.is_complete()
    }

    /// For an event loop: a spin to pass to [`Ticket::spin`] in each turn, if that is likely to pay.
    pub fn begin_spin(&self) -> Option<Spin> {
        let has_ring = lock(&self.conn.state)
            .stream
            .as_ref()?
            .incoming_ring()
            .is_some();
        (has_ring && self.conn.budget.allows_spin()).then(Spin::begin)
    }

    /// Looks for the reply once. Returns false when it is there, or when it is time to sleep.
    pub fn spin(&self, spin: &mut Spin) -> bool {
        let conn = &*self.conn;
        let look = || {
            let stream = lock(&conn.state).stream.clone();
            let sight = stream.and_then(|stream| Some(stream.rings.as_ref()?.look()));
            if sight.is_some_and(Sight::has_bytes) {
                drop(conn.poll_replies());
            }
            sight == Some(Sight::PeerOnThisCore)
        };
        let peer_is_on_this_core = look();
        let in_time = !self.is_complete() && spin.pause(peer_is_on_this_core);
        if in_time && peer_is_on_this_core {
            look();
        }
        let answered = self.is_complete();
        if answered || !in_time {
            conn.budget.settle(spin, answered);
        }
        in_time && !answered
    }

    /// Waits until all have results or one has failed, whichever comes first.
    pub fn wait_all(tickets: &[&Self], timeout: Duration) -> Waited {
        let deadline = Instant::now() + timeout;
        for (index, ticket) in tickets.iter().enumerate() {
            while !ticket.is_complete() {
                let left = deadline.saturating_duration_since(Instant::now());
                if ticket.wait(left.min(FAILURE_CHECK)) {
                    break;
                }
                if let Some(failed) = tickets.iter().position(|other| other.has_failed()) {
                    return Waited::Failed(failed);
                }
                if left <= FAILURE_CHECK {
                    return Waited::NotYet;
                }
            }
            if ticket.has_failed() {
                return Waited::Failed(index);
            }
        }
        Waited::All
    }

    /// Has the node announce `token` once the reply is there.
    pub fn watch(&self, token: u64) {
        let mut state = lock(&self.conn.state);
        if self.is_complete() {
            self.conn.node.announce(token);
        } else if lock(&self.slot.content).token.replace(token).is_none() && self.expects_reply {
            state.watched += 1;
            self.conn.update_interest(&mut state);
        }
    }

    /// Tells `expectation` of the reply, now or when it comes. Returns whether it is yet to come.
    pub(crate) fn subscribe(&self, expectation: &Arc<Expectation>, state: &mut State) -> bool {
        if self.is_complete() {
            expectation.note(self.has_failed());
            return false;
        }
        let expectations = &mut lock(&self.slot.content).expectations;
        state.awaited += usize::from(expectations.is_empty());
        expectations.retain(|other| other.strong_count() > 0);
        expectations.push(Arc::downgrade(expectation));
        true
    }
}
