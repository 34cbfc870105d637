//! The reader's half: it keeps grants and connections, and runs transfers over them.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ferrule_transfer::{
    Context, Error, Item, Key, Kind, Owner, Remote, Result, Transport, control, lock, random,
};

use crate::nic::{Nic, Queue};
use crate::pipeline::{Limits, Pipeline, Stop};
use crate::wire::{Endpoint, Grant, SetupRequest};
use crate::{Fabric, SERVICE, unavailable};

/// Requests in flight on one connection. The rows of a strided block are one each.
const DEPTH: u32 = 128;
/// Verbs do not report an owner's exit, so connections that are unused this long may be closed.
const KEPT_FOR: Duration = Duration::from_secs(60);

/// The indices of this process's port and of the owner's.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PortPair {
    own: usize,
    owner: usize,
}

struct Connection {
    id: u64,
    /// The route that was asked for, and the port of this process that serves it.
    route: PortPair,
    nic: usize,
    queue: Queue,
    limits: Limits,
}

#[derive(Default)]
struct Peer {
    used: Option<Instant>,
    idle: Vec<Connection>,
    /// Connections that this end gave up, and whose other end the owner still has.
    retired: Vec<u64>,
    /// For a route whose own port does not reach the owner's, the port that does.
    fallback_ports: HashMap<PortPair, usize>,
}

#[derive(Default)]
struct Grants {
    by_key: HashMap<Key, (Weak<Remote>, Grant)>,
    prune_at: usize,
}

pub struct Reader {
    fabric: &'static Fabric,
    grants: Mutex<Grants>,
    peers: Mutex<HashMap<u128, Peer>>,
}

/// A port did not reach the owner's, whose GID this is if the owner has told it.
struct Unreachable {
    gid: [u8; 16],
    error: Error,
}

struct Step<'a> {
    item: &'a Item,
    grant: Grant,
    route: PortPair,
}

impl Transport for Reader {
    fn run(&self, items: &[Item], context: &Context) -> Result<()> {
        let mut steps = Vec::with_capacity(items.len());
        // Steps whose grant comes from the cache: their buffer may since have been dropped.
        let mut cached = Vec::new();
        let mut seen = HashSet::new();
        for item in items {
            let (grant, fresh) = self.grant(item.remote(), context)?;
            if seen.insert(item.remote().key) && !fresh {
                cached.push(steps.len());
            }
            steps.push(Step {
                item,
                grant,
                route: self.route(item, &grant)?,
            });
        }
        // A dropped buffer must be found before the others change anything.
        if seen.len() > 1 || items[0].is_empty() {
            self.confirm(cached.into_iter().map(|index| &steps[index]), context)?;
        }
        for leg in steps.chunk_by(|a, b| a.route == b.route) {
            let leg: Vec<_> = leg.iter().collect();
            self.on_connection(&leg, context, |pipeline| move_bytes(pipeline, &leg))?;
        }
        Ok(())
    }
}

fn move_bytes<'a>(
    pipeline: &mut Pipeline<'_, 'a>,
    steps: &[&Step<'a>],
) -> std::result::Result<(), Stop> {
    for way in steps.chunk_by(|a, b| a.item.is_write() == b.item.is_write()) {
        for buffer in way.chunk_by(|a, b| a.grant == b.grant) {
            for step in buffer {
                pipeline.add(step.item, &step.grant)?;
            }
            // A write completes when the peer's NIC has it, which is before its memory does
            // (invariant 2).
            if let Some(step) = buffer
                .iter()
                .rfind(|s| s.item.is_write() && !s.item.is_empty())
            {
                pipeline.touch(&step.grant, step.item.remote_layout().offset())?;
            }
        }
        // A later write could overtake these reads.
        pipeline.drain()?;
    }
    Ok(())
}

impl Reader {
    pub fn new(fabric: &'static Fabric) -> Self {
        Self {
            fabric,
            grants: Mutex::default(),
            peers: Mutex::default(),
        }
    }

    /// The buffer's grant, and whether the owner gave it just now.
    fn grant(&self, remote: &Arc<Remote>, context: &Context) -> Result<(Grant, bool)> {
        if let Some((handle, grant)) = lock(&self.grants).by_key.get_mut(&remote.key) {
            *handle = Arc::downgrade(remote);
            return Ok((*grant, false));
        }
        let grant = Grant::decode(&control::call(
            remote,
            SERVICE,
            &SetupRequest::Register.encode(),
            context,
        )?)?;
        let mut grants = lock(&self.grants);
        if grants.by_key.len() >= grants.prune_at {
            grants
                .by_key
                .retain(|_, (handle, _)| handle.strong_count() > 0);
            grants.prune_at = 2 * grants.by_key.len() + 256;
        }
        grants
            .by_key
            .insert(remote.key, (Arc::downgrade(remote), grant));
        Ok((grant, true))
    }

    fn route(&self, item: &Item, grant: &Grant) -> Result<PortPair> {
        let own = self.fabric.nearest(item.local(), Some(grant.ethernet)).ok_or_else(|| {
            let layer = if grant.ethernet { "RoCE" } else { "InfiniBand" };
            unavailable(format!(
                "the owner uses {layer}, and this host has no such port; choose the owner's port \
                 with FERRULE_RDMA_DEVICES"
            ))
        })?;
        Ok(PortPair {
            own,
            owner: grant.nic,
        })
    }

    /// Fails if the buffer of any step is gone.
    fn confirm<'a>(
        &self,
        steps: impl Iterator<Item = &'a Step<'a>>,
        context: &Context,
    ) -> Result<()> {
        let (empty, steps): (Vec<_>, Vec<_>) = steps.partition(|step| step.item.remote().len == 0);
        empty
            .iter()
            .try_for_each(|step| control::probe(step.item.remote(), context))?;
        steps
            .chunk_by(|a, b| a.route == b.route)
            .try_for_each(|leg| {
                self.on_connection(leg, context, |pipeline| {
                    leg.iter()
                        .try_for_each(|step| pipeline.touch(&step.grant, 0))
                })
            })
    }

    /// Runs `work` over the route of `steps`, and waits for what it has added.
    fn on_connection<'a>(
        &self,
        steps: &[&Step<'a>],
        context: &Context,
        work: impl Fn(&mut Pipeline<'_, 'a>) -> std::result::Result<(), Stop>,
    ) -> Result<()> {
        let (remote, route) = (steps[0].item.remote(), steps[0].route);
        // An idle connection can have died unseen, so a failure on one is retried once.
        let mut idle = self.take_idle(&remote.owner, route);
        loop {
            let last_try = idle.is_none();
            let mut connection = idle
                .take()
                .map_or_else(|| self.connect(remote, route, context), Ok)?;
            let nic = &self.fabric.nics[connection.nic];
            let outcome = connection.run(nic, context, &work);
            self.put_back(&remote.owner, connection, outcome.is_ok());
            let error = match outcome {
                Ok(()) => return Ok(()),
                Err(Stop::Other(error)) => return Err(error),
                Err(Stop::Broken(error)) => error,
            };
            self.find_cause(steps, context)?;
            // Reads and writes may be repeated, unless one could now see what a later one did.
            let one_way = steps
                .iter()
                .all(|step| step.item.is_write() == steps[0].item.is_write());
            if last_try || !one_way {
                return Err(failed(nic, &error));
            }
        }
    }

    /// The NIC says only that a request failed. The owner can tell a drop or its own death.
    fn find_cause(&self, steps: &[&Step<'_>], context: &Context) -> Result<()> {
        let mut seen = HashSet::new();
        let remotes = steps.iter().map(|step| step.item.remote());
        remotes
            .filter(|remote| seen.insert(remote.key))
            .try_for_each(|remote| {
                // Without a grant, the next transfer asks the owner first, and spares a connection.
                lock(&self.grants).by_key.remove(&remote.key);
                control::probe(remote, context)
            })
    }

    fn take_idle(&self, owner: &Owner, route: PortPair) -> Option<Connection> {
        let mut peers = lock(&self.peers);
        // Packets of an abandoned write may still be on their way. Connecting anew closes the
        // owner's end to them, before they could land on top of a later write.
        let peer = peers
            .get_mut(&owner.id)
            .filter(|peer| peer.retired.is_empty())?;
        let index = peer
            .idle
            .iter()
            .rposition(|connection| connection.route == route)?;
        Some(peer.idle.swap_remove(index))
    }

    fn put_back(&self, owner: &Owner, connection: Connection, usable: bool) {
        let mut peers = lock(&self.peers);
        let peer = peers.entry(owner.id).or_default();
        peer.used = Some(Instant::now());
        match usable {
            true => peer.idle.push(connection),
            false => peer.retired.push(connection.id),
        }
    }

    /// A host's ports are often on separate networks, so the nearest may not reach the owner's.
    fn connect(&self, remote: &Remote, route: PortPair, context: &Context) -> Result<Connection> {
        let id = remote.owner.id;
        let known = lock(&self.peers)
            .get(&id)
            .and_then(|peer| peer.fallback_ports.get(&route).copied());
        let first = known.unwrap_or(route.own);
        let unreachable = match self.connect_from(first, remote, route, context)? {
            Ok(connection) => return Ok(connection),
            Err(unreachable) => unreachable,
        };
        for other in self.fabric.alternatives(first, unreachable.gid) {
            if let Ok(connection) = self.connect_from(other, remote, route, context)? {
                lock(&self.peers)
                    .entry(id)
                    .or_default()
                    .fallback_ports
                    .insert(route, other);
                return Ok(connection);
            }
        }
        Err(unreachable.error)
    }

    /// The inner error is one that another port might not meet.
    fn connect_from(
        &self,
        own: usize,
        remote: &Remote,
        route: PortPair,
        context: &Context,
    ) -> Result<std::result::Result<Connection, Unreachable>> {
        let (nic, owner) = (&self.fabric.nics[own], &remote.owner);
        let unreachable = |gid, error| Ok(Err(Unreachable { gid, error }));
        let retired = {
            let mut peers = lock(&self.peers);
            // New connections are made only here, so this is where stale ones are closed.
            peers.retain(|id, peer| {
                *id == owner.id || peer.used.is_none_or(|used| used.elapsed() < KEPT_FOR)
            });
            peers
                .get(&owner.id)
                .map(|peer| peer.retired.clone())
                .unwrap_or_default()
        };
        let depth = DEPTH.min(nic.limits.queue_depth);
        let mut queue = nic.new_queue(depth, true)?;
        let id = u64::from_le_bytes(random());
        let ask = SetupRequest::Connect {
            nic: route.owner,
            id,
            endpoint: queue.endpoint,
            retired: retired.clone(),
        };
        let peer = match control::call(remote, SERVICE, &ask.encode(), context) {
            // On RoCE the owner's kernel looks this port up as it connects.
            Err(error) if error.kind == Kind::Unavailable => {
                return unreachable(nic.gid.bytes, error);
            }
            reply => Endpoint::decode(&reply?)?,
        };
        if let Some(peer) = lock(&self.peers).get_mut(&owner.id) {
            peer.retired.retain(|id| !retired.contains(id));
        }
        let connected = nic.connect(&mut queue, &peer);
        let largest = nic.port.max_message.min(peer.max_message).max(1);
        let mut connection = Connection {
            id,
            route,
            nic: own,
            queue,
            limits: Limits { depth, largest },
        };
        // Two working ports may be on different networks, and only a packet shows it.
        let pinged = connected.map(|()| connection.run(nic, context, |pipeline| pipeline.ping()));
        let outcome = match pinged {
            Ok(Ok(())) => return Ok(Ok(connection)),
            Err(error) => unreachable(peer.gid, error),
            Ok(Err(Stop::Other(error))) => Err(error),
            Ok(Err(Stop::Broken(error))) => control::probe(remote, context)
                .and_then(|()| unreachable(peer.gid, nic.unreachable(&peer, &error))),
        };
        self.put_back(owner, connection, false);
        outcome
    }
}

impl Connection {
    fn run<'a>(
        &mut self,
        nic: &Nic,
        context: &Context,
        work: impl Fn(&mut Pipeline<'_, 'a>) -> std::result::Result<(), Stop>,
    ) -> std::result::Result<(), Stop> {
        let mut pipeline = Pipeline::new(nic, &mut self.queue.pair, &self.limits, context)?;
        work(&mut pipeline)?;
        pipeline.finish()
    }
}

fn failed(nic: &Nic, error: &io::Error) -> Error {
    let message = format!(
        "The transfer failed on {} port {}: {error}. The owner is alive and has the buffer, so \
         check the fabric, or set FERRULE_BUFFER_BACKEND=tcp.",
        nic.name, nic.number
    );
    Error::new(Kind::Failed, message)
}
