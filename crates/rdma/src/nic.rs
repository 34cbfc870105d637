//! One port of a device, and the queue pairs made on it.

use std::io;
use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex};

use ferrule_transfer::{Error, Result, random};
use ferrule_verbs_sys::{Device, Gid, Limits, Path, Port, QueuePair, memlock_limit};

use crate::choose::{Place, best_pkey, best_roce_gid};
use crate::memory::Staging;
use crate::stats::{Counted, QUEUE_PAIRS};
use crate::survey::{read, sysfs};
use crate::wire::Endpoint;
use crate::{Options, unavailable};

pub(crate) const NO_CONNECTIONS: &str = "it has no reliable connections of InfiniBand's or RoCE's \
    kind (EFA, iWARP and usNIC have none); its network is used through TCP";

pub struct Nic {
    pub name: String,
    pub number: u8,
    pub port: Port,
    pub gid: Gid,
    pub gigabits: u32,
    pub pkey_index: u16,
    pub(crate) device: Arc<Device>,
    pub(crate) limits: Limits,
    pub(crate) place: Place,
    pub(crate) idle_staging: Mutex<Vec<Staging>>,
    pub(crate) options: Options,
}

/// A queue pair, and how its peer reaches it.
pub(crate) struct Queue {
    pub pair: QueuePair,
    pub endpoint: Endpoint,
    _counted: Counted,
}

/// Each port of the device, or why it cannot be used.
pub(crate) fn open(name: &str, options: &Options) -> Vec<std::result::Result<Nic, String>> {
    let (device, limits) = match open_device(name, options) {
        Ok(opened) => opened,
        Err(problem) => return vec![Err(problem)],
    };
    let folder = sysfs().join("class/infiniband").join(name);
    let open_port = |number: u8| {
        let port = device
            .port(number)
            .map_err(|error| format!("cannot be queried ({error})"))?;
        if !options.filter.admits(name, Some(number)) {
            return Err(options.filter.why_not());
        }
        if port.active == 0 {
            return Err("is down; check its cable, and the subnet manager or `ip link`".into());
        }
        let rate = read(&folder.join(format!("ports/{number}/rate"))).unwrap_or_default();
        Ok(Nic {
            name: name.into(),
            number,
            gid: find_gid(&device, number, &port, options)?,
            pkey_index: find_pkey(&device, number, &port, options.pkey_index)?,
            gigabits: rate
                .split([' ', '.'])
                .next()
                .and_then(|n| n.parse().ok())
                .unwrap_or(0),
            port,
            device: Arc::clone(&device),
            limits,
            place: Place::of_device(&folder.join("device")),
            idle_staging: Mutex::default(),
            options: options.clone(),
        })
    };
    (1..=limits.ports.min(255) as u8)
        .map(|number| open_port(number).map_err(|why: String| format!("port {number} {why}")))
        .collect()
}

fn open_device(
    name: &str,
    options: &Options,
) -> std::result::Result<(Arc<Device>, Limits), String> {
    if !options.filter.admits(name, None) {
        return Err(format!("it {}", options.filter.why_not()));
    }
    let device = Device::open(name).map_err(|error| {
        format!("it cannot be opened ({error}); check the permissions in /dev/infiniband")
    })?;
    let limits = device
        .limits()
        .map_err(|error| format!("it cannot be queried ({error})"))?;
    check_transport(&limits)?;
    // Only trying shows whether a cgroup, a memlock limit or the firmware forbids it.
    QueuePair::new(&device, 1, false)
        .map_err(|error| format!("it refuses a queue pair ({})", with_advice(&error)))?;
    Ok((device, limits))
}

fn check_transport(limits: &Limits) -> std::result::Result<(), &'static str> {
    if limits.infiniband_transport == 0 {
        return Err(NO_CONNECTIONS);
    }
    if limits.reads_issued == 0 || limits.reads_served == 0 {
        return Err("it has no RDMA READ; its network is used through TCP");
    }
    Ok(())
}

fn find_gid(
    device: &Device,
    number: u8,
    port: &Port,
    options: &Options,
) -> std::result::Result<Gid, String> {
    let own = options
        .gid_index
        .map(|index| (index, "FERRULE_RDMA_GID_INDEX"));
    let nccls = options.roce_gid_index.filter(|_| port.ethernet != 0);
    match own.or(nccls.map(|index| (index, "NCCL_IB_GID_INDEX"))) {
        Some((index, source)) => device
            .gid(number, index)
            .ok_or_else(|| format!("has no GID {index}; correct {source}, or unset it")),
        None if port.ethernet == 0 => device.gid(number, 0).ok_or_else(|| "has no GID".into()),
        // An address handle has one byte for the index.
        None => {
            best_roce_gid((0..port.gids.min(256)).filter_map(|index| device.gid(number, index)))
                .ok_or_else(|| "has no GID; give its network interface an IP address".into())
        }
    }
}

/// Only InfiniBand has partitions.
fn find_pkey(
    device: &Device,
    number: u8,
    port: &Port,
    index: Option<u16>,
) -> std::result::Result<u16, String> {
    match index {
        _ if port.ethernet != 0 => Ok(0),
        Some(index) if device.pkey(number, index) == 0 => Err(format!(
            "has no partition key {index}; correct FERRULE_RDMA_PKEY_INDEX or NCCL_IB_PKEY"
        )),
        Some(index) => Ok(index),
        None => Ok(best_pkey(
            (0..port.pkeys as u16).map(|index| device.pkey(number, index)),
        )),
    }
}

/// The error, and the limit that is its likely cause.
pub(crate) fn with_advice(error: &io::Error) -> String {
    const EFAULT: i32 = 14;
    use io::ErrorKind::{OutOfMemory, PermissionDenied, WouldBlock};
    match (error.kind(), memlock_limit()) {
        (OutOfMemory | PermissionDenied, Some(limit)) => format!(
            "{error}; the memlock limit is {} KiB: raise it with `ulimit -l unlimited`, or \
             `--ulimit memlock=-1` for a container",
            limit >> 10
        ),
        _ if error.raw_os_error() == Some(EFAULT) => format!(
            "{error}; the kernel does not pin every shared mapping of a file: map the file \
             privately (mmap.ACCESS_COPY), or register a copy"
        ),
        (WouldBlock, _) => format!("{error}; see the cgroup's rdma.max"),
        _ => error.to_string(),
    }
}

impl Nic {
    pub fn link_layer(&self) -> &'static str {
        match (self.port.ethernet != 0, self.gid.roce_v2) {
            (false, _) => "InfiniBand",
            (true, true) => "RoCE v2",
            (true, false) => "RoCE v1",
        }
    }

    pub fn address(&self) -> String {
        Ipv6Addr::from(self.gid.bytes).to_canonical().to_string()
    }

    /// The device and port, as `rdma_devices` names them.
    pub fn label(&self) -> String {
        format!("{}:{}", self.name, self.number)
    }

    /// The same for all the ports of a device, which share its registrations.
    pub(crate) fn device_id(&self) -> usize {
        Arc::as_ptr(&self.device) as usize
    }

    pub(crate) fn is_up(&self) -> bool {
        self.device
            .port(self.number)
            .is_ok_and(|port| port.active != 0)
    }

    pub(crate) fn refusal(&self, what: &str, error: &io::Error) -> Error {
        unavailable(format!(
            "{} refuses {what} ({})",
            self.name,
            with_advice(error)
        ))
    }

    pub(crate) fn new_queue(&self, depth: u32, sleeps: bool) -> Result<Queue> {
        if !self.is_up() {
            return Err(unavailable(format!(
                "{} port {} is down",
                self.name, self.number
            )));
        }
        let pair = QueuePair::new(&self.device, depth, sleeps)
            .map_err(|error| self.refusal("a queue pair", &error))?;
        let endpoint = Endpoint {
            gid: self.gid.bytes,
            lid: self.port.lid,
            needs_grh: self.port.ethernet | self.port.needs_grh,
            mtu: self.port.mtu,
            max_message: self.port.max_message,
            reads_served: self.limits.reads_served.min(255),
            number: pair.number,
            // Random, so that a late packet for an earlier pair of this number is not taken in.
            sequence: u32::from_le_bytes(random()) & 0xff_ffff,
        };
        Ok(Queue {
            pair,
            endpoint,
            _counted: Counted::new(&QUEUE_PAIRS),
        })
    }

    /// On RoCE the kernel looks the peer up, and times out after a second.
    pub(crate) fn connect(&self, queue: &mut Queue, peer: &Endpoint) -> io::Result<()> {
        let own = &queue.endpoint;
        let other_subnet = own.gid[..8] != peer.gid[..8];
        let path = Path {
            gid: peer.gid,
            port: self.number.into(),
            gid_index: self.gid.index,
            global: (own.needs_grh != 0 || peer.needs_grh != 0 || other_subnet).into(),
            lid: peer.lid,
            mtu: own.mtu.min(peer.mtu),
            traffic_class: self.options.traffic_class.into(),
            service_level: self.options.service_level.into(),
            pkey_index: self.pkey_index.into(),
            timeout: self.options.ack_timeout(),
            peer_number: peer.number,
            peer_sequence: peer.sequence,
            sequence: own.sequence,
            reads_issued: self.limits.reads_issued.min(peer.reads_served),
            reads_served: own.reads_served,
        };
        queue.pair.connect(&path)
    }

    pub(crate) fn unreachable(&self, peer: &Endpoint, error: &io::Error) -> Error {
        unavailable(format!(
            "{} port {} (GID {}, {}) cannot reach {} ({error}); choose ports on one network with \
             FERRULE_RDMA_DEVICES and FERRULE_RDMA_GID_INDEX",
            self.name,
            self.number,
            self.gid.index,
            self.address(),
            Ipv6Addr::from(peer.gid).to_canonical(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_without_reliable_connections_is_passed_over() {
        let mut limits = Limits {
            reads_issued: 16,
            reads_served: 16,
            ..Limits::default()
        };
        assert!(check_transport(&limits).unwrap_err().contains("EFA"));
        limits.infiniband_transport = 1;
        assert_eq!(check_transport(&limits), Ok(()));
    }
}
