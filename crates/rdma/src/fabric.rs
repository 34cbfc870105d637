//! The ports that this process uses.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use ferrule_transfer::{Memory, PerProcess, Result, lock};
use ferrule_verbs_sys::{memlock_limit, numa_node};

use crate::choose::{Candidate, Place, Ranked, locate_gpu, rank};
use crate::nic::Nic;
use crate::survey::{Finding, read, survey, sysfs};
use crate::wire::Port;
use crate::{GpuDirect, Options, unavailable};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Location {
    NumaNode(Option<u32>),
    Gpu(u32),
}

pub struct Fabric {
    pub(crate) nics: Vec<Nic>,
    pub(crate) options: Options,
    /// How many bytes this process may register, unless there is no limit.
    pub(crate) memlock: Option<u64>,
    rankings: Mutex<HashMap<Location, Arc<[Ranked]>>>,
}

impl Fabric {
    /// The first success fixes the ports for the life of the process, as peers come to know them.
    pub fn get(options: &Options) -> Result<&'static Self> {
        static FABRIC: PerProcess<OnceLock<Fabric>> = PerProcess::new();
        let cell = FABRIC.get(OnceLock::new);
        if let Some(fabric) = cell.get() {
            return Ok(fabric);
        }
        let findings = survey(options);
        if let Some(why) = Self::why_none(&findings) {
            return Err(unavailable(why));
        }
        let nics = findings.into_iter().flat_map(|found| found.nics).collect();
        Ok(cell.get_or_init(|| Self {
            nics,
            options: options.clone(),
            memlock: memlock_limit().filter(|_| !may_lock_any_amount()),
            rankings: Mutex::default(),
        }))
    }

    /// Why there is no port to use, if there is none.
    pub fn why_none(findings: &[Finding]) -> Option<String> {
        if findings.is_empty() {
            let advice = "load the NIC's kernel driver, or use the local and tcp backends";
            return Some(format!("the kernel lists no RDMA device; {advice}"));
        }
        let explain = |found: &Finding| format!("{}: {}", found.name, found.problems.join(", "));
        let reasons = || findings.iter().map(explain).collect::<Vec<_>>().join(". ");
        let none = findings.iter().all(|found| found.nics.is_empty());
        none.then(|| format!("no RDMA device can be used. {}", reasons()))
    }

    /// Every port, the best for `memory` first.
    pub(crate) fn ranking(&self, memory: &Memory) -> Arc<[Ranked]> {
        let location = match memory.device() {
            Some(gpu) => Location::Gpu(gpu.ordinal().cast_unsigned()),
            None if self.nics.len() == 1 => Location::NumaNode(None),
            None => Location::NumaNode(numa_node(memory.address())),
        };
        let mut rankings = lock(&self.rankings);
        Arc::clone(
            rankings
                .entry(location)
                .or_insert_with(|| self.rank_for(location).into()),
        )
    }

    fn rank_for(&self, location: Location) -> Vec<Ranked> {
        let (place, turn) = match location {
            Location::NumaNode(node) => (
                Place {
                    node,
                    ..Place::default()
                },
                std::process::id() as usize,
            ),
            Location::Gpu(ordinal) => ferrule_cuda_dl::driver()
                .and_then(|driver| driver.pci_address(ordinal))
                .map(|address| locate_gpu(&sysfs(), &address))
                .unwrap_or_default(),
        };
        let candidates = self.nics.iter().map(|nic| Candidate {
            place: &nic.place,
            ethernet: nic.port.ethernet != 0,
            gigabits: nic.gigabits,
        });
        rank(&candidates.collect::<Vec<_>>(), &place, turn)
    }

    pub(crate) fn describe(&self, ranked: &Ranked) -> Port {
        let nic = &self.nics[ranked.port];
        Port {
            index: ranked.port,
            tier: ranked.tier,
            ethernet: nic.port.ethernet != 0,
            gigabits: nic.gigabits,
            gid: nic.gid.bytes,
        }
    }

    /// Whether a port of `memory`'s ranking may move it with no copy through the host.
    pub(crate) fn may_reach(&self, port: &Ranked, memory: &Memory) -> bool {
        match self.options.gpu_direct {
            _ if memory.device().is_none() => true,
            GpuDirect::Never => false,
            GpuDirect::WithinSwitch => port.within_switch,
            GpuDirect::Always => true,
        }
    }
}

/// Whether the process has CAP_IPC_LOCK, which containers are often given in place of a limit.
fn may_lock_any_amount() -> bool {
    let status = read("/proc/self/status".as_ref()).unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask >> 14 & 1 == 1)
}
