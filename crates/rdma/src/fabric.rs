//! The ports that this process uses.

use std::sync::OnceLock;

use ferrule_transfer::{Memory, PerProcess, Result};
use ferrule_verbs_sys::numa_node;

use crate::choose::{Candidate, Place, nearest};
use crate::nic::Nic;
use crate::survey::{Finding, survey, sysfs};
use crate::unavailable;

/// The user's overrides.
#[derive(Default)]
pub struct Options {
    /// Devices, each with one port or all. Empty means every device.
    pub devices: Vec<(String, Option<u8>)>,
    pub gid_index: Option<u32>,
    pub traffic_class: u8,
    pub service_level: u8,
}

impl Options {
    pub(crate) fn admits(&self, device: &str, port: Option<u8>) -> bool {
        let matches = |(name, only): &(String, Option<u8>)| {
            name == device && only.zip(port).is_none_or(|(only, port)| only == port)
        };
        self.devices.is_empty() || self.devices.iter().any(matches)
    }
}

pub struct Fabric {
    pub(crate) nics: Vec<Nic>,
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
        Ok(cell.get_or_init(|| Self { nics }))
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

    /// The other ports on the link layer of `tried`. Those whose address begins most like `gid`
    /// come first, as the likeliest to be on its network.
    pub(crate) fn alternatives(&self, tried: usize, gid: [u8; 16]) -> Vec<usize> {
        let ethernet = self.nics[tried].port.ethernet;
        let mut others: Vec<_> = (0..self.nics.len())
            .filter(|&i| i != tried && self.nics[i].port.ethernet == ethernet)
            .collect();
        others.sort_by_key(|&i| {
            u128::from_be_bytes(self.nics[i].gid.bytes) ^ u128::from_be_bytes(gid)
        });
        others
    }

    /// The index of the port nearest to `memory`, among those on the link layer asked for.
    pub(crate) fn nearest(&self, memory: &Memory, ethernet: Option<bool>) -> Option<usize> {
        let fits = |nic: &Nic| ethernet.is_none_or(|wanted| wanted == (nic.port.ethernet != 0));
        let indices: Vec<_> = (0..self.nics.len())
            .filter(|&i| fits(&self.nics[i]))
            .collect();
        if indices.len() < 2 {
            return indices.first().copied();
        }
        let candidate = |nic: &'_ usize| Candidate {
            place: &self.nics[*nic].place,
            ethernet: self.nics[*nic].port.ethernet != 0,
            gigabits: self.nics[*nic].gigabits,
        };
        let candidates: Vec<_> = indices.iter().map(candidate).collect();
        let host;
        let (place, turn) = match memory.device() {
            Some(gpu) => (
                place_of_gpu(gpu.ordinal().cast_unsigned()),
                gpu.ordinal() as usize,
            ),
            None => {
                host = Place {
                    node: numa_node(memory.address()),
                    ..Place::default()
                };
                (&host, std::process::id() as usize)
            }
        };
        nearest(&candidates, place, turn).map(|best| indices[best])
    }
}

fn place_of_gpu(ordinal: u32) -> &'static Place {
    static PLACES: OnceLock<Vec<Place>> = OnceLock::new();
    static UNKNOWN: OnceLock<Place> = OnceLock::new();
    let places = PLACES.get_or_init(|| {
        let Ok(driver) = ferrule_cuda_dl::driver() else {
            return Vec::new();
        };
        let folder = |address| sysfs().join("bus/pci/devices").join(address);
        let place = |gpu| {
            driver
                .pci_address(gpu)
                .map(|at| Place::of_device(&folder(at)))
        };
        (0..driver.count())
            .map(|gpu| place(gpu).unwrap_or_default())
            .collect()
    });
    places
        .get(ordinal as usize)
        .unwrap_or_else(|| UNKNOWN.get_or_init(Place::default))
}

#[cfg(test)]
mod tests {
    use super::Options;

    #[test]
    fn an_override_names_devices_or_their_ports() {
        let devices = vec![("a".into(), None), ("b".into(), Some(2))];
        let options = Options {
            devices,
            ..Options::default()
        };
        assert!(options.admits("a", Some(1)) && options.admits("b", None));
        assert!(options.admits("b", Some(2)) && !options.admits("b", Some(1)));
        assert!(!options.admits("c", None) && Options::default().admits("c", None));
    }
}
