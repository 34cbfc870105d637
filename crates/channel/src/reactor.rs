//! The node's own thread. It never needs Python, and with nothing to do it never wakes.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{SendFlags, SocketFlags, accept_with, send};
use rustix::process::{Signal, kill_current_process_group};

use crate::conn::Conn;
use crate::frame::{Header, Kind};
use crate::handshake::{AuthState, Handshake, is_same_user, tune_tcp};
use crate::lock;
use crate::node::Node;
use crate::poller::WAKER;

/// How often hot connections are looked at: the longest that a reply lies unread.
const TICK: Duration = Duration::from_millis(5);
/// With many of them the tick is this long for each, up to `LONGEST_TICK`. A call to a mesh takes
/// longer with its size, and at a fixed tick each connection would be read more often in a call.
const TICK_EACH: Duration = Duration::from_micros(250);
const LONGEST_TICK: Duration = Duration::from_millis(50);
/// Limits on unauthenticated peers: how many sockets they hold in all, and for how long each.
const MAX_UNAUTHENTICATED: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const BEATS_PER_TIMEOUT: u32 = 8;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Local,
    Remote,
    Lifeline,
}

pub(crate) enum Command {
    Watch(OwnedFd, Source),
    Handshake(Box<Handshake>),
    Heartbeat(Arc<Conn>),
    /// The connection with this id has bytes in its ring, for which its socket gives no event.
    Read(u64),
}

pub(crate) struct Reactor {
    node: Arc<Node>,
    sources: HashMap<u64, (OwnedFd, Source)>,
    /// By token. Tokens increase, so the oldest comes first.
    handshakes: BTreeMap<u64, Handshake>,
    heartbeats: Vec<Arc<Conn>>,
    /// A descriptor to give up when there is none left, so that a caller can be told of that.
    reserve: Option<File>,
    next_tick: Option<Instant>,
    next_sweep: Option<Instant>,
}

impl Reactor {
    pub fn new(node: Arc<Node>) -> Self {
        let (sources, handshakes, heartbeats) = Default::default();
        Self {
            node,
            sources,
            handshakes,
            heartbeats,
            reserve: File::open("/dev/null").ok(),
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
        } else if token == WAKER {
            self.run_commands();
        } else if let Some(handshake) = self.forget(token) {
            self.advance(token, handshake);
        } else {
            self.accept(token);
        }
    }

    fn run_commands(&mut self) {
        self.node.poller.reset_waker();
        self.expire_pool(Instant::now());
        let commands = std::mem::take(&mut *lock(&self.node.commands));
        for command in commands {
            let token = self.node.next_token();
            match command {
                Command::Watch(fd, source) => {
                    self.node
                        .poller
                        .add(&fd, token, EventFlags::IN)
                        .expect("a node that cannot watch its own sockets is of no use");
                    self.sources.insert(token, (fd, source));
                }
                Command::Handshake(handshake) => self.park(token, *handshake),
                Command::Read(id) => {
                    if let Some(conn) = self.node.find_conn(id) {
                        drop(conn.poll_replies());
                    }
                }
                Command::Heartbeat(conn) => {
                    self.heartbeats.push(conn);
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
                    self.advance(self.node.next_token(), Handshake::accepted(fd, local));
                    self.limit_unauthenticated(MAX_UNAUTHENTICATED);
                }
            }
            Err(Errno::MFILE | Errno::NFILE) => {
                // The listener stays readable, so free a descriptor, or else sleep and don't spin.
                if !(self.limit_unauthenticated(0) || self.refuse_one(token)) {
                    std::thread::sleep(TICK);
                }
            }
            Err(_) => {}
        }
    }

    /// Accepts one caller with the reserve descriptor and hangs up. Says whether it could.
    fn refuse_one(&mut self, token: u64) -> bool {
        self.reserve = None;
        let (listener, source) = &self.sources[&token];
        let accepted = accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        // Over TCP nothing can be said before the handshake.
        if let (Ok(fd), Source::Local) = (&accepted, source) {
            let mut bytes = Vec::new();
            let reason = b"its process has too many open files (ulimit -n)";
            Header::of(Kind::Refused).encode(&[b"", reason], |part| bytes.extend_from_slice(part));
            let _ = send(fd, &bytes, SendFlags::NOSIGNAL);
        }
        let refused = accepted.is_ok();
        drop(accepted);
        self.reserve = File::open("/dev/null").ok();
        refused
    }

    /// If more than `most` peers are unauthenticated, drops the oldest of the least authenticated.
    /// Returns whether it dropped one.
    fn limit_unauthenticated(&mut self, most: usize) -> bool {
        let unauthenticated = || {
            self.handshakes
                .iter()
                .filter(|(_, peer)| peer.auth_state() < AuthState::Trusted)
        };
        if self.handshakes.len() <= most || unauthenticated().count() <= most {
            return false;
        }
        let worst = unauthenticated().min_by_key(|(_, peer)| peer.auth_state());
        worst
            .map(|(&token, _)| token)
            .and_then(|token| self.forget(token))
            .is_some()
    }

    fn advance(&mut self, token: u64, handshake: Handshake) {
        let dialer = handshake.dialer.clone();
        match (handshake.advance(&self.node), dialer) {
            (Ok(Some(handshake)), _) => self.park(token, handshake),
            (Err(error), Some(conn)) => conn.fail_to_connect(&error),
            _ => {}
        }
    }

    fn park(&mut self, token: u64, handshake: Handshake) {
        let flags = if handshake.is_connecting() {
            EventFlags::OUT
        } else {
            EventFlags::IN
        };
        let added = self.node.poller.add(&handshake.fd, token, flags);
        match (added, &handshake.dialer) {
            (Ok(()), _) => {
                self.handshakes.insert(token, handshake);
                self.sweep_by(Instant::now() + Duration::from_secs(1));
            }
            (Err(error), Some(conn)) => conn.fail_to_connect(&error.into()),
            (Err(_), None) => {}
        }
    }

    fn forget(&mut self, token: u64) -> Option<Handshake> {
        let handshake = self.handshakes.remove(&token)?;
        let _ = self.node.poller.remove(&handshake.fd);
        Some(handshake)
    }

    fn tick(&mut self, now: Instant) {
        let mut conns = std::mem::take(&mut *lock(&self.node.hot));
        conns.retain(|conn| conn.cool());
        let mut hot = lock(&self.node.hot);
        hot.append(&mut conns);
        let tick = (TICK_EACH * hot.len() as u32).clamp(TICK, LONGEST_TICK);
        self.next_tick = (!hot.is_empty()).then_some(now + tick);
    }

    fn sweep_by(&mut self, at: Instant) {
        self.next_sweep = Some(self.next_sweep.map_or(at, |planned| planned.min(at)));
    }

    fn expire_pool(&mut self, now: Instant) {
        if let Some(due) = self.node.pool.expire(now) {
            self.sweep_by(due);
        }
    }

    fn sweep(&mut self, now: Instant) {
        self.next_sweep = None;
        self.expire_pool(now);
        let is_over = |handshake: &Handshake| match &handshake.dialer {
            Some(conn) => lock(&conn.state).end.is_some(),
            None => {
                handshake.auth_state() < AuthState::Trusted
                    && now > handshake.since + HANDSHAKE_TIMEOUT
            }
        };
        let over: Vec<_> = self
            .handshakes
            .iter()
            .filter(|(_, g)| is_over(g))
            .map(|(&token, _)| token)
            .collect();
        for token in over {
            self.forget(token);
        }
        if !self.handshakes.is_empty() {
            self.sweep_by(now + Duration::from_secs(1));
        }
        for conn in std::mem::take(&mut self.heartbeats) {
            if let Some(due) = beat(&conn, now) {
                self.sweep_by(due);
                self.heartbeats.push(conn);
            }
        }
    }
}

/// Sends a heartbeat if one is due, and ends the connection if the peer has been silent too long.
/// Returns when to look again.
fn beat(conn: &Conn, now: Instant) -> Option<Instant> {
    // Read first: if this process was suspended, the peer's heartbeats are waiting in the socket.
    let mut state = conn.poll_replies();
    let heartbeat = state.heartbeat.as_mut()?;
    let (timeout, interval) = (heartbeat.timeout, heartbeat.timeout / BEATS_PER_TIMEOUT);
    let deadline = heartbeat.last_received + timeout;
    let due = now + interval / 2 >= heartbeat.last_sent + interval;
    if due {
        heartbeat.last_sent = now;
    }
    let next = deadline.min(heartbeat.last_sent + interval);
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
