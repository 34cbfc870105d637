//! The owner's half: it registers buffers on first need, and accepts connections.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrule_transfer::{
    Error, Key, Kind, PerProcess, Region, Result, Service, lock, register_service,
};
use ferrule_verbs_sys::Request;

use crate::memory::Pinned;
use crate::nic::Queue;
use crate::wire::{Endpoint, Grant, SetupRequest, malformed};
use crate::{Fabric, SERVICE};

/// Long enough for the reader of a new connection to have set up its end.
const PING_AFTER: Duration = Duration::from_secs(2);

struct Accepted {
    queue: Queue,
    last_ping: Instant,
    pinging: bool,
}

struct Owner {
    fabric: &'static Fabric,
    pinned: Mutex<HashMap<Key, (Grant, Pinned)>>,
    accepted: Mutex<HashMap<u64, Accepted>>,
}

/// Offers this process's buffers over `fabric`.
pub fn serve(fabric: &'static Fabric) {
    static SERVING: PerProcess<()> = PerProcess::new();
    SERVING.get(|| {
        let owner = Owner {
            fabric,
            pinned: Mutex::default(),
            accepted: Mutex::default(),
        };
        register_service(SERVICE, Arc::new(owner));
    });
}

impl Accepted {
    /// A reader that exits does not say so. An empty write finds out: the reader's NIC answers it,
    /// or it fails in a few seconds, which a later call sees.
    fn is_alive(&mut self) -> bool {
        match self.queue.pair.poll() {
            Err(_) => return false,
            Ok(0) => {}
            Ok(_) => self.pinging = false,
        }
        if self.pinging || self.last_ping.elapsed() < PING_AFTER {
            return true;
        }
        (self.pinging, self.last_ping) = (true, Instant::now());
        self.queue
            .pair
            .post(&[Request {
                write: 1,
                ..Request::default()
            }])
            .is_ok()
    }
}

impl Owner {
    fn register(&self, region: &Region) -> Result<Grant> {
        if let Some((grant, _)) = lock(&self.pinned).get(&region.key()) {
            return Ok(*grant);
        }
        let memory = region.memory();
        let index = self
            .fabric
            .nearest(memory, None)
            .expect("a fabric has a port");
        let nic = &self.fabric.nics[index];
        let mut grant = Grant {
            nic: index,
            ethernet: nic.port.ethernet != 0,
            base: 0,
            rkey: 0,
        };
        if memory.is_empty() {
            return Ok(grant);
        }
        // Pinning takes a while, during which other buffers may be dropped: hence no lock.
        let pinned = Pinned::for_peers(nic, memory).map_err(|error| {
            let what = format!("to register the owner's {} bytes", memory.len());
            Error::new(Kind::Refused, nic.refusal(&what, &error).message)
        })?;
        (grant.base, grant.rkey) = (pinned.registration.base, pinned.registration.rkey);
        Ok(lock(&self.pinned)
            .entry(region.key())
            .or_insert((grant, pinned))
            .0)
    }

    fn accept(&self, nic: usize, id: u64, peer: &Endpoint, retired: &[u64]) -> Result<Endpoint> {
        let nic = self.fabric.nics.get(nic).ok_or_else(malformed)?;
        let mut accepted = lock(&self.accepted);
        // New connections are made only here, so this is where dead ones are closed.
        accepted.retain(|id, connection| !retired.contains(id) && connection.is_alive());
        let mut queue = nic.new_queue(1, false)?;
        nic.connect(&mut queue, peer)?;
        let endpoint = queue.endpoint;
        accepted.insert(
            id,
            Accepted {
                queue,
                last_ping: Instant::now(),
                pinging: false,
            },
        );
        Ok(endpoint)
    }
}

impl Service for Owner {
    fn call(&self, region: &Region, request: &[u8]) -> Result<Vec<u8>> {
        match SetupRequest::decode(request)? {
            SetupRequest::Register => Ok(self.register(region)?.encode()),
            SetupRequest::Connect {
                nic,
                id,
                endpoint,
                retired,
            } => Ok(self.accept(nic, id, &endpoint, &retired)?.encode()),
        }
    }

    /// The NIC refuses a deregistered region's key, even in mid-request (invariant 4).
    fn revoke(&self, region: &Region) -> Result<bool> {
        let Some(mut entry) = lock(&self.pinned).remove(&region.key()) else {
            return Ok(true);
        };
        entry
            .1
            .registration
            .release()
            .map(|()| true)
            .map_err(|error| {
                lock(&self.pinned).insert(region.key(), entry);
                let message = format!(
                    "The NIC will not release the buffer ({error}), so its memory is still held. \
                 Call drop() again."
                );
                Error::new(Kind::Failed, message)
            })
    }
}
