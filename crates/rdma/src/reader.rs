//! The reader's half: it keeps what owners have offered, and cuts a transfer into legs.

use std::collections::{HashMap, HashSet};
use std::net::Ipv6Addr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ferrule_transfer::{Context, Item, Key, Owner, Remote, Result, Transport, control, lock};

use crate::Fabric;
use crate::peer::{Peer, ask};
use crate::stripe::{Leg, Task};
use crate::wire::{Grant, Offer, SetupRequest};

/// Verbs do not report an owner's exit, so connections that are unused this long may be closed.
const KEPT_FOR: Duration = Duration::from_secs(60);

/// What the owner has granted of one buffer.
pub(crate) struct Buffer {
    pub offer: Offer,
    /// For ports other than the offer's own.
    grants: Mutex<Vec<Grant>>,
    /// Set once the owner has said that the buffer is gone, or has failed to answer.
    doubted: AtomicBool,
}

impl Buffer {
    /// The first call for a port has the owner register the buffer there.
    pub fn grant(&self, port: usize, remote: &Remote, context: &Context) -> Result<Grant> {
        let known = |grant: &Grant| grant.port == port;
        let further = || lock(&self.grants).iter().copied().find(known);
        if let Some(grant) = Some(self.offer.grant).filter(known).or_else(further) {
            return Ok(grant);
        }
        let grant = Grant::decode(&ask(remote, &SetupRequest::Register { port }, context)?)?;
        lock(&self.grants).push(grant);
        Ok(grant)
    }

    /// Fails if the buffer is gone. The next transfer then asks the owner first, which spares a
    /// connection.
    pub fn probe(&self, remote: &Remote, context: &Context) -> Result<()> {
        control::probe(remote, context).inspect_err(|_| self.doubted.store(true, Relaxed))
    }
}

#[derive(Default)]
struct Buffers {
    by_key: HashMap<Key, (Weak<Remote>, Arc<Buffer>)>,
    prune_at: usize,
}

/// What one pair of ports has carried to and from an owner.
pub struct Traffic {
    /// This process's device and port.
    pub port: String,
    pub owner_address: String,
    /// The rate of the slower port.
    pub gigabits: u32,
    pub bytes: u64,
    /// Why the pair failed, if it did when it was last used.
    pub problem: Option<String>,
}

pub struct Reader {
    fabric: &'static Fabric,
    buffers: Mutex<Buffers>,
    /// Lock order: this, then a peer's state.
    peers: Mutex<HashMap<u128, Arc<Peer>>>,
}

impl Transport for Reader {
    fn run(&self, items: &[Item], context: &Context) -> Result<()> {
        let peer = self.peer(&items[0].remote().owner);
        let mut buffers = Vec::with_capacity(items.len());
        // The first item of each buffer whose offer is from the cache: it may since be gone.
        let mut cached = Vec::new();
        let mut seen = HashSet::new();
        for (index, item) in items.iter().enumerate() {
            let (buffer, fresh) = self.buffer(&peer, item.remote(), context)?;
            if seen.insert(item.remote().key) && !fresh {
                cached.push(index);
            }
            buffers.push(buffer);
        }
        // A dropped buffer must be found before the others change anything.
        if seen.len() > 1 || items[0].is_empty() {
            let (empty, others): (Vec<_>, Vec<_>) = cached
                .into_iter()
                .partition(|&at| items[at].remote().len == 0);
            empty
                .into_iter()
                .try_for_each(|at| control::probe(items[at].remote(), context))?;
            let pairs = others
                .into_iter()
                .map(|at| (items[at].clone(), buffers[at].clone()));
            let (items, buffers): (Vec<_>, Vec<_>) = pairs.unzip();
            self.run_legs(&peer, &items, &buffers, Task::Confirm, context)?;
        }
        let outcome = self.run_legs(&peer, items, &buffers, Task::Move, context);
        peer.state().used = Some(Instant::now());
        outcome
    }
}

impl Reader {
    pub fn new(fabric: &'static Fabric) -> Self {
        Self {
            fabric,
            buffers: Mutex::default(),
            peers: Mutex::default(),
        }
    }

    pub fn traffic(&self, owner: &Owner) -> Vec<Traffic> {
        let peer = self.peer(owner);
        let state = peer.state();
        let routes = state.carried.iter().map(|(route, carried)| {
            let nic = &self.fabric.nics[route.own];
            Traffic {
                port: nic.label(),
                owner_address: Ipv6Addr::from(carried.owner.gid).to_canonical().to_string(),
                gigabits: nic.gigabits.min(carried.owner.gigabits),
                bytes: carried.bytes,
                problem: carried.problem.clone(),
            }
        });
        routes.collect()
    }

    fn peer(&self, owner: &Owner) -> Arc<Peer> {
        let mut peers = lock(&self.peers);
        if !peers.contains_key(&owner.id) {
            // Only a new owner adds to the connections, so this is where stale ones are closed.
            peers.retain(|_, peer| {
                Arc::strong_count(peer) > 1
                    || peer
                        .state()
                        .used
                        .is_some_and(|used| used.elapsed() < KEPT_FOR)
            });
        }
        let peer = peers.entry(owner.id).or_default();
        peer.state().used = Some(Instant::now());
        peer.clone()
    }

    /// The buffer, and whether the owner offered it just now.
    fn buffer(
        &self,
        peer: &Peer,
        remote: &Arc<Remote>,
        context: &Context,
    ) -> Result<(Arc<Buffer>, bool)> {
        if let Some((handle, buffer)) = lock(&self.buffers).by_key.get_mut(&remote.key)
            && !buffer.doubted.load(Relaxed)
        {
            *handle = Arc::downgrade(remote);
            return Ok((buffer.clone(), false));
        }
        let prefer = peer.state().last_port;
        let buffer = Arc::new(Buffer {
            offer: Offer::decode(&ask(remote, &SetupRequest::Offer { prefer }, context)?)?,
            grants: Mutex::default(),
            doubted: AtomicBool::new(false),
        });
        let mut buffers = lock(&self.buffers);
        if buffers.by_key.len() >= buffers.prune_at {
            buffers
                .by_key
                .retain(|_, (handle, _)| handle.strong_count() > 0);
            buffers.prune_at = 2 * buffers.by_key.len() + 256;
        }
        buffers
            .by_key
            .insert(remote.key, (Arc::downgrade(remote), buffer.clone()));
        Ok((buffer, true))
    }

    /// One leg ends before the next begins, since a write could overtake earlier reads.
    fn run_legs(
        &self,
        peer: &Peer,
        items: &[Item],
        buffers: &[Arc<Buffer>],
        task: Task,
        context: &Context,
    ) -> Result<()> {
        let kind = |at: usize| {
            let gpu = items[at].local().device().map(|device| device.ordinal());
            (items[at].is_write(), gpu, buffers[at].offer.place)
        };
        let mut start = 0;
        while start < items.len() {
            let end = (start..items.len())
                .find(|&at| kind(at) != kind(start))
                .unwrap_or(items.len());
            Leg::new(
                self.fabric,
                peer,
                &items[start..end],
                &buffers[start..end],
                task,
                context,
            )
            .run()?;
            start = end;
        }
        Ok(())
    }
}
