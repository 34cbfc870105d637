//! This process's connections to one owner.
//!
//! Every transfer to that owner shares it. The lock is a leaf, and is never held across a request.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ferrule_transfer::{Context, Error, Kind, Remote, Result, control, lock, random};

use crate::nic::{Nic, Queue};
use crate::pipeline::{self, Limits, OnStall, Pipeline, Stop};
use crate::routes::{Health, Route};
use crate::wire::{Endpoint, Port, SetupRequest};
use crate::{SERVICE, unavailable};

/// Requests in flight on one connection. The rows of a strided block are one each.
const DEPTH: u32 = 128;
/// How long a new connection may take to answer. Far less than `rdma_timeout`, since the search
/// for a route may meet several that lead nowhere.
const PING_TIMEOUT: Duration = Duration::from_secs(2);

pub fn ask(remote: &Remote, request: &SetupRequest, context: &Context) -> Result<Vec<u8>> {
    control::call(remote, SERVICE, &request.encode(), context)
}

/// Why a route did not carry its part of a transfer.
pub enum Setback {
    /// It timed out or broke, and may work if tried again.
    Passing(Error),
    /// It cannot serve this transfer, but another may.
    Lasting(Error),
    /// No route can serve the transfer.
    Fatal(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        match error.kind {
            Kind::Unavailable | Kind::Refused => Self::Lasting(error),
            _ => Self::Fatal(error),
        }
    }
}

pub struct Connection {
    id: u64,
    route: Route,
    queue: Queue,
    limits: Limits,
}

impl Connection {
    pub fn pipeline<'c, 'a>(
        &'c mut self,
        nic: &'c Nic,
        context: &'c Context,
        on_stall: OnStall<'c>,
    ) -> pipeline::Result<Pipeline<'c, 'a>> {
        Pipeline::new(nic, &mut self.queue.pair, &self.limits, context, on_stall)
    }

    /// Two working ports may be on different networks, and only a packet shows it.
    fn ping(&mut self, nic: &Nic, context: &Context) -> pipeline::Result<()> {
        let give_up = |silence| match silence < PING_TIMEOUT {
            true => Ok(()),
            false => Err(Stop::Broken(io::ErrorKind::TimedOut.into())),
        };
        let mut pipeline = self.pipeline(nic, context, &give_up)?;
        pipeline.ping()?;
        pipeline.finish()
    }
}

/// What a route has carried, for `ferrule check`.
pub struct Carried {
    pub owner: Port,
    pub bytes: u64,
    /// Why it failed, if it did when it was last used.
    pub problem: Option<String>,
}

#[derive(Default)]
pub struct State {
    pub used: Option<Instant>,
    pub health: Health,
    pub carried: BTreeMap<Route, Carried>,
    /// The owner's port that last carried a transfer.
    pub last_port: Option<usize>,
    idle: Vec<Connection>,
    /// Connections that this end gave up, and whose other end the owner still has.
    retired: Vec<u64>,
}

#[derive(Default)]
pub struct Peer(Mutex<State>);

impl Peer {
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    pub fn take_idle(&self, route: Route) -> Option<Connection> {
        let idle = &mut self.state().idle;
        let index = idle
            .iter()
            .rposition(|connection| connection.route == route)?;
        Some(idle.swap_remove(index))
    }

    pub fn put_back(&self, connection: Connection) {
        self.state().idle.push(connection);
    }

    /// Destroys a connection that may have requests outstanding.
    pub fn retire(&self, connection: Connection) {
        self.state().retired.push(connection.id);
    }

    /// Whatever broke one connection has probably broken the others of its route.
    pub fn retire_idle(&self, route: Route) {
        while let Some(connection) = self.take_idle(route) {
            self.retire(connection);
        }
    }

    /// Closes the owner's end of the retired connections. Packets of an abandoned write may still
    /// be on their way, and must not land on top of a later write (invariant 2).
    pub fn fence(&self, remote: &Remote, context: &Context) -> Result<()> {
        let retired = self.state().retired.clone();
        if !retired.is_empty() {
            ask(remote, &SetupRequest::Retire(retired.clone()), context)?;
            self.state().retired.retain(|id| !retired.contains(id));
        }
        Ok(())
    }

    pub fn connect(
        &self,
        nic: &Nic,
        route: Route,
        remote: &Remote,
        context: &Context,
    ) -> std::result::Result<Connection, Setback> {
        let depth = DEPTH.min(nic.limits.queue_depth);
        let mut queue = nic.new_queue(depth, true)?;
        let id = u64::from_le_bytes(random());
        let request = SetupRequest::Connect {
            port: route.owner,
            id,
            endpoint: queue.endpoint,
        };
        let peer = match ask(remote, &request, context) {
            // Unless the transfer's own time is up, the owner's kernel did not find this port.
            Err(error) if error.kind == Kind::Timeout => {
                context.check()?;
                return Err(Setback::Passing(unavailable(error.message)));
            }
            reply => Endpoint::decode(&reply?)?,
        };
        let connected = nic.connect(&mut queue, &peer);
        let largest = nic.port.max_message.min(peer.max_message).max(1);
        let mut connection = Connection {
            id,
            route,
            queue,
            limits: Limits { depth, largest },
        };
        let setback = match connected.map(|()| connection.ping(nic, context)) {
            Ok(Ok(())) => return Ok(connection),
            Ok(Err(Stop::Other(error))) => error.into(),
            Err(error) if error.kind() != io::ErrorKind::TimedOut => {
                Setback::Lasting(nic.unreachable(&peer, &error))
            }
            Err(error) | Ok(Err(Stop::Broken(error))) => {
                Setback::Passing(nic.unreachable(&peer, &error))
            }
        };
        self.retire(connection);
        Err(setback)
    }
}
