//! Connections to owners. One operation at a time has a connection, so giving up on an
//! operation, which closes it, harms no other.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrule_zmq_sys::{KeyPair, Kind as SocketKind, Message, Monitor, Setting};

use super::wire::{self, Request};
use super::{context, new_socket};
use crate::process::{has_other_loopback, lock, random};
use crate::{Context, Error, Kind, Owner, PerProcess, Result};

/// How long a wait goes on between looks at the deadline and at the connection's health.
const SLICE_MS: i32 = 20;
const IDLE_CLOSE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Pool {
    idle: HashMap<(u128, SocketAddr), Vec<Connection>>,
    /// Connections that were closed with writes in flight, and their owners.
    abandoned: Vec<(u128, u64)>,
}

fn pool() -> &'static Mutex<Pool> {
    static POOL: PerProcess<Mutex<Pool>> = PerProcess::new();
    POOL.get(Mutex::default)
}

pub struct Connection {
    monitor: Monitor,
    owner: Arc<Owner>,
    id: u64,
    last_used: Instant,
    /// Whether the last reply that was timed came soon enough to wait for on a caller's thread.
    pub near: bool,
}

impl Connection {
    /// An idle connection that is in order, with no earlier write left to fence off.
    pub fn ready(owner: &Owner) -> Option<Self> {
        let mut pool = lock(pool());
        if pool.abandoned.iter().any(|(id, _)| *id == owner.id) {
            return None;
        }
        let idle = pool.idle.get_mut(&(owner.id, owner.address))?;
        std::iter::from_fn(|| idle.pop()).find(Self::is_sound)
    }

    pub fn get(owner: &Arc<Owner>, context: &Context) -> Result<Self> {
        if let Some(connection) = Self::ready(owner) {
            return Ok(connection);
        }
        let connection = Self::open(owner)?;
        // A write that timed out may still wait in the owner's queues. It must not land on top
        // of a later one that succeeded (invariant 2).
        let abandoned = lock(pool()).abandoned.clone();
        for entry in abandoned.into_iter().filter(|(id, _)| *id == owner.id) {
            connection.send(&Request::Abandon(entry.1), Message::empty())?;
            connection.receive(context)?;
            lock(pool()).abandoned.retain(|other| *other != entry);
        }
        Ok(connection)
    }

    fn open(owner: &Arc<Owner>) -> Result<Self> {
        if owner.address.ip().is_loopback() && has_other_loopback(&owner.host) {
            let message = format!(
                "The buffer's owner is on another host or in another container, and listens only \
                 on its own loopback ({}). Set FERRULE_BUFFER_ADDRESS there to an address that \
                 this host can reach.",
                owner.address
            );
            return Err(Error::new(Kind::Unavailable, message));
        }
        lock(pool()).idle.retain(|_, idle| {
            idle.retain(|connection| {
                connection.last_used.elapsed() < IDLE_CLOSE && connection.is_sound()
            });
            !idle.is_empty()
        });
        let socket = new_socket(SocketKind::Dealer, owner.address)?;
        // A new connection would not bring back the replies that were lost with the old one.
        socket.set(Setting::ReconnectInterval, -1)?;
        if let Some(server_key) = &owner.server_key {
            socket.encrypt_as_client(&KeyPair::generate()?, server_key)?;
        }
        let monitor = Monitor::new(context()?, socket)?;
        monitor
            .socket
            .connect(&format!("tcp://{}", owner.address))?;
        let id = u64::from_le_bytes(random());
        Ok(Self {
            monitor,
            owner: owner.clone(),
            id,
            last_used: Instant::now(),
            near: false,
        })
    }

    fn is_sound(&self) -> bool {
        matches!(self.monitor.ended(), Ok(None))
    }

    /// Keeps a connection whose requests have all been answered.
    pub fn release(mut self) {
        self.last_used = Instant::now();
        lock(pool())
            .idle
            .entry((self.owner.id, self.owner.address))
            .or_default()
            .push(self);
    }

    /// Closes a connection on which writes are unanswered.
    pub fn abandon(self) {
        lock(pool()).abandoned.push((self.owner.id, self.id));
    }

    pub fn send(&self, request: &Request, payload: Message) -> Result<()> {
        let socket = &self.monitor.socket;
        if socket.send(Message::owning(request.encode(self.id))?, true)?
            && socket.send(payload, false)?
        {
            return Ok(());
        }
        Err(self.owner.lost("the connection was closed"))
    }

    /// The next reply, if it comes in time. The inner error is the owner's.
    pub fn poll(&self, milliseconds: i32) -> Result<Option<Result<Message>>> {
        let socket = &self.monitor.socket;
        socket.set(Setting::ReceiveTimeout, milliseconds)?;
        let Some(header) = socket.receive()? else {
            return Ok(None);
        };
        // The frames of a message arrive together; only a signal can come between them.
        while header.more() {
            match socket.receive()? {
                Some(payload) if payload.more() => break,
                Some(payload) => return Ok(Some(wire::decode_status(&header).map(|()| payload))),
                None => self.check_open()?,
            }
        }
        Err(wire::malformed())
    }

    fn check_open(&self) -> Result<()> {
        self.monitor
            .ended()?
            .map_or(Ok(()), |why| Err(self.owner.lost(why)))
    }

    /// Waits for the next reply. The inner error is the owner's.
    pub fn reply(&self, context: &Context) -> Result<Result<Message>> {
        loop {
            context.check()?;
            if let Some(reply) = self.poll(SLICE_MS)? {
                return Ok(reply);
            }
            self.check_open()?;
        }
    }

    fn receive(&self, context: &Context) -> Result<Message> {
        self.reply(context)?
    }
}

/// One request and its reply.
pub fn ask(
    owner: &Arc<Owner>,
    request: &Request,
    payload: &[u8],
    context: &Context,
) -> Result<Message> {
    let connection = Connection::get(owner, context)?;
    connection.send(request, Message::copy_of(payload)?)?;
    let reply = connection.reply(context)?;
    connection.release();
    reply
}
