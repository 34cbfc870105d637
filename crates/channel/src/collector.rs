//! Replies for an event loop, which reads their sockets on its own thread.
//!
//! This is only a short cut. The node's thread still reads every reply that lies unread, so a loop
//! that is busy or has ended holds nobody up, and whoever delivers a reply wakes the loop.

use std::cell::Cell;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::epoll::EventFlags;

use crate::calls::Ticket;
use crate::conn::{Conn, State};
use crate::lock;
use crate::node::Node;
use crate::poller::{Poller, WAKER};

thread_local! {
    /// The collector that this thread is reading for, which therefore needs no waking.
    static COLLECTING: Cell<*const Collector> = const { Cell::new(std::ptr::null()) };
}

pub struct Collector {
    node: Arc<Node>,
    poller: Poller,
    due: Mutex<Vec<u64>>,
}

/// One wait for some tickets. Dropping it gives up the wait.
pub struct Expectation {
    collector: Arc<Collector>,
    token: u64,
    missing: AtomicUsize,
}

impl Expectation {
    /// One of the tickets is complete.
    pub(crate) fn note(&self, failed: bool) {
        let left = |missing: usize| missing.checked_sub(if failed { missing.max(1) } else { 1 });
        let before = self.missing.fetch_update(SeqCst, SeqCst, left);
        if before.is_ok_and(|missing| failed || missing == 1) {
            let collector = &self.collector;
            lock(&collector.due).push(self.token);
            if COLLECTING.get() != Arc::as_ptr(collector) {
                collector.poller.wake();
            }
        }
    }
}

impl Collector {
    pub fn new(node: &Arc<Node>) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            node: node.clone(),
            poller: Poller::new()?,
            due: Mutex::default(),
        }))
    }

    /// Readable when [`Collector::collect`] has work.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    /// Has `collect` give `token` once, when all the tickets have results or one has failed.
    pub fn expect(self: &Arc<Self>, tickets: &[&Ticket], token: u64) -> Arc<Expectation> {
        let expectation = Arc::new(Expectation {
            collector: self.clone(),
            token,
            missing: AtomicUsize::new(tickets.len()),
        });
        for ticket in tickets {
            // Listening closes the ring, and would leave its bytes to the node's thread.
            let mut state = ticket.conn.poll_ring();
            if ticket.subscribe(&expectation, &mut state) {
                self.listen(&ticket.conn, &mut state);
            }
        }
        expectation
    }

    /// Asks for one event, so that a socket which the loop has no more use for does not wake it.
    fn listen(&self, conn: &Conn, state: &mut State) {
        let flags = EventFlags::IN | EventFlags::ONESHOT;
        let listening = !state.reading
            && state.stream.as_ref().is_some_and(|stream| {
                self.poller
                    .modify(&stream.fd, conn.id, flags)
                    .or_else(|_| self.poller.add(&stream.fd, conn.id, flags))
                    .is_ok()
            });
        state.left_to_node = !listening;
        conn.update_interest(state);
    }

    /// Reads what has arrived, without waiting, and gives the tokens that are due.
    pub fn collect(&self) -> Vec<u64> {
        COLLECTING.set(self);
        let mut events = [MaybeUninit::uninit(); 64];
        for event in self.poller.wait(&mut events, Some(Duration::ZERO)) {
            let token = event.data.u64();
            if token == WAKER {
                self.poller.reset_waker();
            } else if let Some(conn) = self.node.find_conn(token) {
                let mut state = conn.poll_replies();
                if state.awaited > 0 {
                    self.listen(&conn, &mut state);
                }
            }
        }
        COLLECTING.set(std::ptr::null());
        std::mem::take(&mut lock(&self.due))
    }
}
