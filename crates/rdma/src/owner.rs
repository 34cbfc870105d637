//! The owner's half: it registers buffers on first need, and accepts connections.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrule_transfer::{
    Error, Kind, Memory, PerProcess, Region, Result, Service, lock, register_service, registry,
};
use ferrule_verbs_sys::Request;

use crate::nic::{Nic, Queue};
use crate::wire::{Endpoint, Grant, Offer, Port, SetupRequest, malformed};
use crate::{Fabric, GpuDirect, SERVICE, registered};

/// Long enough for the reader of a new connection to have set up its end.
const PING_AFTER: Duration = Duration::from_secs(2);

struct Accepted {
    queue: Queue,
    last_ping: Instant,
    pinging: bool,
}

struct Owner {
    fabric: &'static Fabric,
    accepted: Mutex<HashMap<u64, Accepted>>,
}

/// Offers this process's buffers over `fabric`.
pub fn serve(fabric: &'static Fabric) {
    static SERVING: PerProcess<()> = PerProcess::new();
    SERVING.get(|| {
        let owner = Owner {
            fabric,
            accepted: Mutex::default(),
        };
        register_service(SERVICE, Arc::new(owner));
    });
}

impl Accepted {
    /// A reader that exits does not say so. An empty write finds out: the reader's NIC answers it,
    /// or it fails after the timeout, which a later call sees.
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
    fn nic(&self, port: usize) -> Result<&Nic> {
        self.fabric.nics.get(port).ok_or_else(malformed)
    }

    /// The ports that may serve `memory`, best first. There is at least one.
    fn ports_for(&self, memory: &Memory) -> Result<Vec<Port>> {
        let ranking = self.fabric.ranking(memory);
        let able = ranking
            .iter()
            .filter(|port| self.fabric.may_reach(port, memory));
        let ports: Vec<_> = able.map(|port| self.fabric.describe(port)).collect();
        let why = match self.fabric.options.gpu_direct {
            _ if !ports.is_empty() => return Ok(ports),
            GpuDirect::Never => {
                "GPUDirect is off in the owner (FERRULE_RDMA_GPUDIRECT or NCCL_NET_GDR_LEVEL)"
            }
            _ => {
                "no port of the owner is behind its GPU's PCI switch, which GPUDirect needs. If a \
                 virtual machine hides the switches, set FERRULE_RDMA_GPUDIRECT=always"
            }
        };
        Err(Error::new(Kind::Refused, why))
    }

    fn offer(&self, region: &Region, prefer: Option<usize>) -> Result<Offer> {
        let memory = region.memory();
        let ports = self.ports_for(memory)?;
        let first = ports.iter().find(|port| Some(port.index) == prefer);
        // Each device's registration counts against the limit, and later buffers need room too.
        let wanted = (registry::totals().1 as u64).saturating_mul(ports.len() as u64);
        Ok(Offer {
            grant: self.register(region, first.unwrap_or(&ports[0]).index)?,
            place: memory.device().map_or(0, |gpu| 1 + gpu.ordinal() as u64),
            may_stripe: self.fabric.memlock.is_none_or(|limit| wanted <= limit / 2),
            ports,
        })
    }

    fn register(&self, region: &Region, port: usize) -> Result<Grant> {
        let (nic, memory) = (self.nic(port)?, region.memory());
        if memory.is_empty() {
            return Ok(Grant {
                port,
                base: 0,
                rkey: 0,
            });
        }
        let (base, rkey) = registered::register(nic, region).map_err(|error| {
            let what = format!("to register the owner's {} bytes", memory.len());
            Error::new(Kind::Refused, nic.refusal(&what, &error).message)
        })?;
        Ok(Grant { port, base, rkey })
    }

    fn accept(&self, nic: &Nic, id: u64, peer: &Endpoint) -> Result<Endpoint> {
        let mut accepted = lock(&self.accepted);
        // New connections are made only here, so this is where dead ones are closed.
        accepted.retain(|_, connection| connection.is_alive());
        let mut queue = nic.new_queue(1, false)?;
        nic.connect(&mut queue, peer).map_err(|error| {
            let unreachable = nic.unreachable(peer, &error);
            match error.kind() {
                // The reader tries again after this kind.
                io::ErrorKind::TimedOut => Error::new(Kind::Timeout, unreachable.message),
                _ => unreachable,
            }
        })?;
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
        Ok(match SetupRequest::decode(request)? {
            SetupRequest::Offer { prefer } => self.offer(region, prefer)?.encode(),
            SetupRequest::Register { port } => self.register(region, port)?.encode(),
            SetupRequest::Connect { port, id, endpoint } => {
                self.accept(self.nic(port)?, id, &endpoint)?.encode()
            }
            SetupRequest::Retire(ids) => {
                lock(&self.accepted).retain(|id, _| !ids.contains(id));
                Vec::new()
            }
            SetupRequest::IsUp { port } => vec![self.nic(port)?.is_up().into()],
        })
    }

    fn revoke(&self, region: &Region) -> Result<bool> {
        registered::release(region.key()).map_err(|error| {
            let message = format!(
                "The NIC will not release the buffer ({error}), so its memory is still held. Call \
                 drop() again."
            );
            Error::new(Kind::Failed, message)
        })
    }
}
