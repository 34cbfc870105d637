//! Connections to owners. One operation at a time has a connection, so giving up on an
//! operation, which closes it, harms no other.

#![forbid(unsafe_code)]

use std::collections::hash_map::{Entry, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrule_zmq_sys::{Ending, Message};

use super::link::{Driver, Link, Place, Reply};
use super::peer_timeout;
use super::spin::AdaptiveSpin;
use super::wire::Request;
use crate::error::no_descriptor;
use crate::process::{descriptor_limit, has_other_loopback, random};
use crate::reaper::{self, Cache, IDLE};
use crate::{Context, Error, Kind, Owner, PerProcess, Result, lock};

/// The longest that a wait goes on between looks at the deadline and at the connection's health.
const SLICE_MS: i32 = 20;
/// The most that one slice adds to the peer's silence. A longer one means that this process was
/// suspended, which says nothing about the peer.
const LONGEST_SLICE: Duration = Duration::from_millis(250);
/// The most that a connection takes: one for TCP, and one for each of three ZMQ sockets.
const DESCRIPTORS_EACH: usize = 4;
/// The most owners whose abandoned writes are remembered. A dead owner's entry is never cleared,
/// so the oldest is evicted.
const ABANDONING_OWNERS: usize = 4096;

#[derive(Default)]
struct Pool {
    idle: HashMap<(u128, SocketAddr, Driver), Vec<Connection>>,
    /// By owner: the connections that were closed with writes in flight, and when the last was.
    abandoned: HashMap<u128, (Vec<u64>, Instant)>,
}

impl Pool {
    fn retain(&mut self, keep: impl Fn(&Connection) -> bool) {
        self.idle.retain(|_, idle| {
            idle.retain(&keep);
            !idle.is_empty()
        });
    }

    fn abandon(&mut self, owner: u128, connection: u64) {
        let earlier = self.abandoned.remove(&owner);
        if self.abandoned.len() >= ABANDONING_OWNERS
            && let Some((&oldest, _)) = self.abandoned.iter().min_by_key(|(_, (_, when))| when)
        {
            self.abandoned.remove(&oldest);
        }
        let mut connections = earlier.map_or_else(Vec::new, |(connections, _)| connections);
        connections.push(connection);
        self.abandoned.insert(owner, (connections, Instant::now()));
    }

    /// Keeps idle connections to a quarter of the descriptors, by closing the oldest.
    fn evict_oldest(&mut self) {
        let idle = self.idle.values().flatten();
        let mut uses: Vec<_> = idle.map(|connection| connection.last_used).collect();
        uses.sort_unstable_by(|a, b| b.cmp(a));
        if let Some(&too_old) = uses.get(descriptor_limit() / 4 / DESCRIPTORS_EACH) {
            self.retain(|connection| connection.last_used > too_old);
        }
    }
}

static CACHE: Cache = Cache {
    name: "tcp connections",
    close_idle,
};

fn close_idle() -> bool {
    let mut pool = lock(pool());
    pool.retain(|connection| connection.last_used.elapsed() < IDLE && connection.link.is_open());
    !pool.idle.is_empty()
}

/// Repeats work once, on new connections, if the peer closed its connection. A firewall may have
/// reset it, or the owner may have timed this process out. A dead owner refuses the retry at once.
pub fn retry_if_closed<T>(
    owner: &Owner,
    first: Result<T>,
    again: impl FnOnce() -> Result<T>,
) -> Result<T> {
    match first {
        Err(error) if error.closed_by_peer => {
            lock(pool())
                .retain(|idle| (idle.owner.id, idle.owner.address) != (owner.id, owner.address));
            again()
        }
        outcome => outcome,
    }
}

fn pool() -> &'static Mutex<Pool> {
    static POOL: PerProcess<Mutex<Pool>> = PerProcess::new();
    POOL.get(Mutex::default)
}

pub struct Connection {
    link: Link,
    owner: Arc<Owner>,
    id: u64,
    last_used: Instant,
    pub spin: AdaptiveSpin,
}

impl Connection {
    /// An idle, open connection, unless an abandoned write to this owner must be cancelled first.
    pub fn ready(owner: &Owner, driver: Driver) -> Option<Self> {
        let mut pool = lock(pool());
        if pool.abandoned.contains_key(&owner.id) {
            return None;
        }
        let idle = pool.idle.get_mut(&(owner.id, owner.address, driver))?;
        // One that has broken unseen is found out by its first request, which is then repeated.
        let recent = |connection: &Self| connection.last_used.elapsed() < Duration::from_millis(5);
        std::iter::from_fn(|| idle.pop()).find(|it| recent(it) || it.link.is_open())
    }

    pub fn get(owner: &Arc<Owner>, driver: Driver, context: &Context) -> Result<Self> {
        if let Some(connection) = Self::ready(owner, driver) {
            return Ok(connection);
        }
        let mut connection = Self::open(owner, driver)?;
        // A write that timed out may still wait in the owner's queues. It must not land on top
        // of a later one that succeeded (invariant 2).
        let abandoned = lock(pool()).abandoned.get(&owner.id).cloned();
        for id in abandoned
            .into_iter()
            .flat_map(|(connections, _)| connections)
        {
            connection.send(&Request::Abandon(id), Message::empty())?;
            connection.reply(context, &|_| None)??;
            if let Entry::Occupied(mut left) = lock(pool()).abandoned.entry(owner.id) {
                left.get_mut().0.retain(|other| *other != id);
                if left.get().0.is_empty() {
                    left.remove();
                }
            }
        }
        Ok(connection)
    }

    fn open(owner: &Arc<Owner>, driver: Driver) -> Result<Self> {
        if owner.address.ip().is_loopback() && has_other_loopback(&owner.host) {
            let message = format!(
                "The buffer's owner is on another host or in another container, and listens only \
                 on its own loopback ({}). Set FERRULE_BUFFER_ADDRESS there to an address that \
                 this host can reach.",
                owner.address
            );
            return Err(Error::new(Kind::Unavailable, message));
        }
        lock(pool()).evict_oldest();
        let id = u64::from_le_bytes(random());
        Ok(Self {
            link: Link::open(owner, driver)?,
            owner: owner.clone(),
            id,
            last_used: Instant::now(),
            spin: AdaptiveSpin::default(),
        })
    }

    /// Keeps a connection whose requests have all been answered.
    pub fn release(mut self) {
        self.last_used = Instant::now();
        lock(pool())
            .idle
            .entry((self.owner.id, self.owner.address, self.link.driver()))
            .or_default()
            .push(self);
        reaper::watch(&CACHE);
    }

    /// Closes a connection on which writes are unanswered.
    pub fn abandon(self) {
        lock(pool()).abandon(self.owner.id, self.id);
    }

    pub fn send(&mut self, request: &Request, payload: Message) -> Result<()> {
        match self.link.send(request.encode(self.id), payload)? {
            true => Ok(()),
            false => Err(self.closed()),
        }
    }

    /// The reply to a request that moves `bytes`, if it comes within about a millisecond. The inner
    /// error is the owner's.
    pub fn reply_soon(&mut self, bytes: usize, place: Place) -> Result<Option<Result<Reply>>> {
        self.spin
            .wait(bytes, |milliseconds| self.link.receive(milliseconds, place))
    }

    fn closed(&self) -> Error {
        self.owner.unreachable(
            "the connection was closed",
            "the network cut the connection, as a link that is down, a firewall or unequal MTUs \
             can",
        )
    }

    /// Fails if the connection has ended. After a long `silence` the cause is this host's own
    /// keepalive timeout, so a retry would be pointless.
    fn check_open(&self, silence: Duration) -> Result<()> {
        match self.link.ended()? {
            None => Ok(()),
            Some(Ending::NoSocket) => Err(no_descriptor("connect to the buffer's owner")),
            Some(Ending::Unreachable) => Err(self.owner.unreachable(
                "no connection could be made",
                "its host is down or cut off, or a firewall blocks that port. The setting \
                 buffer_ports (FERRULE_BUFFER_PORTS) fixes the ports to open",
            )),
            Some(Ending::Closed) => Err(Error {
                closed_by_peer: silence < peer_timeout() / 2,
                ..self.closed()
            }),
        }
    }

    /// Waits for the next reply. The inner error is the owner's.
    pub fn reply(&mut self, context: &Context, place: Place) -> Result<Result<Reply>> {
        let (mut silence, mut milliseconds) = (Duration::ZERO, 2);
        loop {
            context.check()?;
            let slice = Instant::now();
            if let Some(reply) = self.link.receive(milliseconds, place)? {
                return Ok(reply);
            }
            silence += slice.elapsed().min(LONGEST_SLICE);
            self.check_open(silence)?;
            milliseconds = SLICE_MS.min(2 * milliseconds);
        }
    }
}

/// One request and its reply.
pub fn ask(
    owner: &Arc<Owner>,
    request: &Request,
    payload: &[u8],
    context: &Context,
) -> Result<Message> {
    let attempt = || -> Result<_> {
        let mut connection = Connection::get(owner, Driver::new(owner, 1), context)?;
        connection.send(request, Message::copy_of(payload)?)?;
        let reply = connection.reply(context, &|_| None)?;
        connection.release();
        Ok(reply?.payload)
    };
    retry_if_closed(owner, attempt(), attempt)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_owners_with_abandoned_writes_are_remembered() {
        let (mut pool, last) = (Pool::default(), ABANDONING_OWNERS as u128 + 100);
        for owner in 0..=last {
            pool.abandon(owner, 1);
        }
        pool.abandon(last, 2);
        assert_eq!(pool.abandoned.len(), ABANDONING_OWNERS);
        assert_eq!(pool.abandoned[&last].0, [1, 2]);
        assert!(!pool.abandoned.contains_key(&0));
    }
}
