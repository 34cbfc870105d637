//! The node's own thread. It never needs Python, and with nothing to do it never wakes.

use std::collections::{BTreeMap, HashMap};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{Signal, kill_current_process_group};

use crate::conn::Conn;
use crate::frame::{Header, Kind};
use crate::greeting::{Greeting, is_same_user, tune_tcp};
use crate::lock;
use crate::node::Node;
use crate::poller::BELL;

/// How often hot connections are looked at: the longest that a reply lies unread.
const TICK: Duration = Duration::from_millis(5);
/// What peers that have not proved themselves may hold: sockets in all, and time for each.
const MAX_STRANGERS: usize = 256;
const GREETING_TIME: Duration = Duration::from_secs(10);
const BEATS_PER_TIMEOUT: u32 = 8;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Local,
    Remote,
    Lifeline,
}

pub(crate) enum Order {
    Watch(OwnedFd, Source),
    Greet(Box<Greeting>),
    Pulse(Arc<Conn>),
}

pub(crate) struct Reactor {
    node: Arc<Node>,
    sources: HashMap<u64, (OwnedFd, Source)>,
    /// By token, which is by age.
    greetings: BTreeMap<u64, Greeting>,
    pulses: Vec<Arc<Conn>>,
    next_tick: Option<Instant>,
    next_sweep: Option<Instant>,
}

impl Reactor {
    pub fn new(node: Arc<Node>) -> Self {
        let (sources, greetings, pulses) = Default::default();
        Self {
            node,
            sources,
            greetings,
            pulses,
            next_tick: None,
            next_sweep: None,
        }
    }

    pub fn run(mut self) {
        let mut events = [MaybeUninit::uninit(); 64];
        loop {
            let wake = [self.next_tick, self.next_sweep]
                .into_iter()
                .flatten()
                .min();
            let timeout = wake.map(|at| at.saturating_duration_since(Instant::now()));
            for event in self.node.poller.wait(&mut events, timeout) {
                self.handle(event.data.u64(), event.flags);
            }
            let now = Instant::now();
            if self.next_tick.is_some_and(|at| at <= now) {
                self.tick(now);
            }
            if self.next_sweep.is_some_and(|at| at <= now) {
                self.sweep(now);
            }
        }
    }

    fn handle(&mut self, token: u64, flags: EventFlags) {
        if let Some(conn) = self.node.find_conn(token) {
            if flags != EventFlags::IN {
                conn.flush();
            }
            if flags != EventFlags::OUT {
                drop(conn.poll_replies());
            }
        } else if token == BELL {
            self.take_orders();
        } else if let Some(greeting) = self.forget(token) {
            self.advance(token, greeting);
        } else {
            self.accept(token);
        }
    }

    fn take_orders(&mut self) {
        self.node.poller.hush();
        self.free_spare(Instant::now());
        let orders = std::mem::take(&mut *lock(&self.node.orders));
        for order in orders {
            let token = self.node.next_token();
            match order {
                Order::Watch(fd, source) => {
                    self.node
                        .poller
                        .add(&fd, token, EventFlags::IN)
                        .expect("a node that cannot watch its own sockets is of no use");
                    self.sources.insert(token, (fd, source));
                }
                Order::Greet(greeting) => self.park(token, *greeting),
                Order::Pulse(conn) => {
                    self.pulses.push(conn);
                    self.sweep_by(Instant::now() + TICK);
                }
            }
        }
        if self.next_tick.is_none() && !lock(&self.node.hot).is_empty() {
            self.next_tick = Some(Instant::now() + TICK);
        }
    }

    fn accept(&mut self, token: u64) {
        let Some((listener, source)) = self.sources.get(&token) else {
            return;
        };
        let local = *source == Source::Local;
        if *source == Source::Lifeline {
            let _ = kill_current_process_group(Signal::KILL);
            std::process::abort();
        }
        match accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Ok(fd) => {
                let usable = if local {
                    is_same_user(&fd)
                } else {
                    tune_tcp(&fd).is_ok()
                };
                if usable {
                    self.advance(self.node.next_token(), Greeting::accepted(fd, local));
                    self.limit_strangers(MAX_STRANGERS);
                }
            }
            Err(Errno::MFILE | Errno::NFILE) => {
                // The listener stays readable, so make room, and do not spin if there is none.
                if !self.limit_strangers(0) {
                    std::thread::sleep(TICK);
                }
            }
            Err(_) => {}
        }
    }

    /// Drops the oldest of the least known strangers if there are too many, and says if it did.
    fn limit_strangers(&mut self, most: usize) -> bool {
        let strangers = || {
            self.greetings
                .iter()
                .filter(|(_, peer)| peer.strangeness() > 0)
        };
        if self.greetings.len() <= most || strangers().count() <= most {
            return false;
        }
        let worst = strangers().rev().max_by_key(|(_, peer)| peer.strangeness());
        worst
            .map(|(&token, _)| token)
            .and_then(|token| self.forget(token))
            .is_some()
    }

    fn advance(&mut self, token: u64, greeting: Greeting) {
        let dialer = greeting.dialer.clone();
        match (greeting.advance(&self.node), dialer) {
            (Ok(Some(greeting)), _) => self.park(token, greeting),
            (Err(error), Some(conn)) => conn.abort(&error.to_string()),
            _ => {}
        }
    }

    fn park(&mut self, token: u64, greeting: Greeting) {
        let flags = if greeting.is_connecting() {
            EventFlags::OUT
        } else {
            EventFlags::IN
        };
        let added = self.node.poller.add(&greeting.fd, token, flags);
        match (added, &greeting.dialer) {
            (Ok(()), _) => {
                self.greetings.insert(token, greeting);
                self.sweep_by(Instant::now() + Duration::from_secs(1));
            }
            (Err(error), Some(conn)) => conn.abort(&error.to_string()),
            (Err(_), None) => {}
        }
    }

    fn forget(&mut self, token: u64) -> Option<Greeting> {
        let greeting = self.greetings.remove(&token)?;
        let _ = self.node.poller.remove(&greeting.fd);
        Some(greeting)
    }

    fn tick(&mut self, now: Instant) {
        let mut conns = std::mem::take(&mut *lock(&self.node.hot));
        conns.retain(|conn| conn.cool());
        let mut hot = lock(&self.node.hot);
        hot.append(&mut conns);
        self.next_tick = (!hot.is_empty()).then_some(now + TICK);
    }

    fn sweep_by(&mut self, at: Instant) {
        self.next_sweep = Some(self.next_sweep.map_or(at, |planned| planned.min(at)));
    }

    fn free_spare(&mut self, now: Instant) {
        if let Some(due) = self.node.spare.expire(now) {
            self.sweep_by(due);
        }
    }

    fn sweep(&mut self, now: Instant) {
        self.next_sweep = None;
        self.free_spare(now);
        let is_over = |greeting: &Greeting| match &greeting.dialer {
            Some(conn) => lock(&conn.state).end.is_some(),
            None => greeting.strangeness() > 0 && now > greeting.since + GREETING_TIME,
        };
        let over: Vec<_> = self
            .greetings
            .iter()
            .filter(|(_, g)| is_over(g))
            .map(|(&token, _)| token)
            .collect();
        for token in over {
            self.forget(token);
        }
        if !self.greetings.is_empty() {
            self.sweep_by(now + Duration::from_secs(1));
        }
        for conn in std::mem::take(&mut self.pulses) {
            if let Some(due) = beat(&conn, now) {
                self.sweep_by(due);
                self.pulses.push(conn);
            }
        }
    }
}

/// Sends a heartbeat if one is due, and judges the peer. Returns when to look again.
fn beat(conn: &Conn, now: Instant) -> Option<Instant> {
    // If this process was the one that stood still, the peer's beats are in the socket.
    let mut state = conn.poll_replies();
    let pulse = state.pulse.as_mut()?;
    let (timeout, interval) = (pulse.timeout, pulse.timeout / BEATS_PER_TIMEOUT);
    let deadline = pulse.heard + timeout;
    let due = now + interval / 2 >= pulse.sent + interval;
    if due {
        pulse.sent = now;
    }
    let next = deadline.min(pulse.sent + interval);
    drop(state);
    if now >= deadline {
        conn.abort(&format!(
            "nothing was heard from it for {} s",
            timeout.as_secs_f64()
        ));
        return None;
    }
    if due {
        conn.send(Header::of(Kind::Heartbeat), &[]);
    }
    Some(next)
}
