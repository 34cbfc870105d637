//! Choosing a GID, and the NIC nearest to some memory.

use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use ferrule_verbs_sys::Gid;

use crate::survey::read;

/// RoCE lists each address of the interface once for each version of the protocol. Only version
/// 2 crosses routers, and a link-local address does not leave its segment.
pub fn best_roce_gid(gids: impl Iterator<Item = Gid>) -> Option<Gid> {
    gids.min_by_key(|gid| {
        let address = Ipv6Addr::from(gid.bytes);
        let ipv4 = address.to_ipv4_mapped();
        let link_local = ipv4.map_or(address.is_unicast_link_local(), |ip| ip.is_link_local());
        (!gid.roce_v2, link_local, ipv4.is_none(), gid.index)
    })
}

/// Where a device or some memory is in the machine.
#[derive(Debug, Default)]
pub struct Place {
    /// The device's folder in sysfs, which is nested as the PCI bridges are.
    pub bus: PathBuf,
    pub node: Option<u32>,
}

impl Place {
    pub fn of_device(folder: &Path) -> Self {
        Self {
            bus: folder.canonicalize().unwrap_or_default(),
            // A device of no node has -1.
            node: read(&folder.join("numa_node")).and_then(|text| text.parse().ok()),
        }
    }

    /// More is nearer: the bridges in common, and then being on one NUMA node.
    fn nearness(&self, other: &Self) -> (usize, bool) {
        let shared = self.bus.iter().zip(&other.bus).take_while(|(a, b)| a == b);
        (
            shared.count(),
            self.node.is_some() && self.node == other.node,
        )
    }
}

pub struct Candidate<'a> {
    pub place: &'a Place,
    pub ethernet: bool,
    pub gigabits: u32,
}

/// The index of the best candidate. InfiniBand wins over Ethernet, which beside it is usually the
/// management network; then the nearest wins, then the fastest. `turn` spreads users over equals.
pub fn nearest(candidates: &[Candidate<'_>], memory: &Place, turn: usize) -> Option<usize> {
    let score = |nic: &Candidate<'_>| (!nic.ethernet, nic.place.nearness(memory), nic.gigabits);
    let best = candidates.iter().map(score).max()?;
    let equals: Vec<_> = (0..candidates.len())
        .filter(|&i| score(&candidates[i]) == best)
        .collect();
    Some(equals[turn % equals.len()])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn best(table: &[(&str, bool)]) -> Option<u32> {
        let gids = table
            .iter()
            .zip(0..)
            .map(|(&(address, roce_v2), index)| Gid {
                index,
                bytes: address.parse::<Ipv6Addr>().unwrap().octets(),
                roce_v2,
            });
        best_roce_gid(gids).map(|gid| gid.index)
    }

    #[test]
    fn the_routable_version_2_gid_wins() {
        let table = [
            ("fe80::1", false),
            ("fe80::1", true),
            ("::ffff:169.254.0.1", true),
            ("2001:db8::1", true),
            ("::ffff:192.0.2.1", false),
            ("::ffff:192.0.2.1", true),
        ];
        let winners: Vec<_> = (0..=6).map(|len| best(&table[..len])).collect();
        assert_eq!(
            winners,
            [None, Some(0), Some(1), Some(2), Some(3), Some(3), Some(5)]
        );
    }

    fn place(bus: &str, node: u32) -> Place {
        Place {
            bus: bus.into(),
            node: Some(node),
        }
    }

    #[test]
    fn the_nearest_nic_wins_and_equals_take_turns() {
        let places = [
            place("/sys/devices/pci0/switch0/nic", 0),
            place("/sys/devices/pci0/switch1/nic", 0),
            place("/sys/devices/pci1/switch2/nic", 1),
        ];
        let mut nics = places.each_ref().map(|place| Candidate {
            place,
            ethernet: true,
            gigabits: 100,
        });
        assert_eq!(
            nearest(&nics, &place("/sys/devices/pci0/switch1/gpu", 0), 0),
            Some(1)
        );
        assert_eq!(
            nearest(&nics, &place("/sys/devices/pci2/gpu", 1), 0),
            Some(2)
        );
        let host = place("", 0);
        assert_eq!(
            [0, 1, 2].map(|turn| nearest(&nics, &host, turn).unwrap()),
            [0, 1, 0]
        );
        nics[1].gigabits = 400;
        assert_eq!(nearest(&nics, &host, 0), Some(1));
        nics[2].ethernet = false;
        assert_eq!(nearest(&nics, &host, 0), Some(2));
    }
}
