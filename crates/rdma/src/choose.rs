//! Choosing a port's GID and partition, and ranking the ports for some memory.

use std::cmp::Reverse;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use ferrule_verbs_sys::Gid;

use crate::survey::{entries, read};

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

/// The index of the first partition key with full membership. Two limited members cannot talk to
/// each other, and clouds often put such a key at index 0.
pub fn best_pkey(mut keys: impl Iterator<Item = u16>) -> u16 {
    const FULL_MEMBER: u16 = 0x8000;
    keys.position(|key| key > FULL_MEMBER).unwrap_or(0) as u16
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

    /// The PCI bridges above both. Two devices that share any are behind one switch.
    fn shared_bridges(&self, other: &Self) -> usize {
        let shared = self.bus.iter().zip(&other.bus).take_while(|(a, b)| a == b);
        // A bridge is named like 0000:17:01.0, and a CPU's root complex like pci0000:17.
        let is_bridge = |name: &str| name.matches(':').count() == 2 && name.contains('.');
        shared
            .filter(|(name, _)| is_bridge(&name.to_string_lossy()))
            .count()
    }
}

/// A GPU's place, and its number among all the GPUs of the host in PCI order. Its ordinal would
/// not do: procs that each see one GPU all call theirs 0.
pub fn locate_gpu(sysfs: &Path, pci_address: &str) -> (Place, usize) {
    let folder = sysfs.join("bus/pci/devices");
    let is_gpu = |name: &String| {
        let field = |file| read(&folder.join(name).join(file)).unwrap_or_default();
        field("vendor") == "0x10de" && field("class").starts_with("0x03")
    };
    let earlier = entries(&folder)
        .into_iter()
        .filter(|name| name.as_str() < pci_address);
    let number = earlier.filter(is_gpu).count();
    (Place::of_device(&folder.join(pci_address)), number)
}

pub struct Candidate<'a> {
    pub place: &'a Place,
    pub ethernet: bool,
    pub gigabits: u32,
}

/// A port's standing for some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ranked {
    pub port: usize,
    /// Ports of one tier are alike enough to share a transfer. Tier 0 is the best.
    pub tier: u32,
    /// Whether it is behind the memory's own PCI switch.
    pub within_switch: bool,
}

/// Every candidate, best first: those behind the memory's PCI switch, then the fastest, then
/// InfiniBand, then the nearest. `turn` spreads users over equals.
///
/// The link layer counts for little, since some boards have InfiniBand ports that lead only to
/// their own NVSwitches.
pub fn rank(candidates: &[Candidate<'_>], memory: &Place, turn: usize) -> Vec<Ranked> {
    let bridges = |port: usize| candidates[port].place.shared_bridges(memory);
    let score = |&port: &usize| {
        let nic = &candidates[port];
        let same_node = memory.node.is_some() && memory.node == nic.place.node;
        Reverse((
            bridges(port) > 0,
            nic.gigabits,
            !nic.ethernet,
            bridges(port),
            same_node,
        ))
    };
    let mut left: Vec<_> = (0..candidates.len()).collect();
    left.sort_by_key(score);
    for equals in left.chunk_by_mut(|a, b| score(a) == score(b)) {
        equals.rotate_left(turn % equals.len());
    }
    let mut ranking = Vec::new();
    for tier in 0.. {
        let Some(&best) = left.first() else { break };
        let within_switch = bridges(best) > 0;
        let alike = |port: &mut usize| {
            (bridges(*port) > 0) == within_switch
                && candidates[*port].ethernet == candidates[best].ethernet
                && candidates[*port].gigabits >= candidates[best].gigabits / 2
        };
        ranking.extend(left.extract_if(.., alike).map(|port| Ranked {
            port,
            tier,
            within_switch,
        }));
    }
    ranking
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

    #[test]
    fn a_full_members_key_wins_over_a_limited_one_at_index_0() {
        assert_eq!(
            best_pkey([0x7fff, 0, 0x8000, 0x8003, 0xffff].into_iter()),
            3
        );
        assert_eq!(best_pkey([0x7fff, 0].into_iter()), 0);
    }

    /// A device behind the switch at root port `switch` of CPU `node`.
    fn place(node: u32, switch: u32, device: u32) -> Place {
        let root = format!("/sys/devices/pci0000:{node}0/0000:{node}0:0{switch}.0");
        Place {
            bus: format!("{root}/0000:{node}{switch}:00.0/0000:f{device}:00.0").into(),
            node: Some(node),
        }
    }

    /// The ports of each tier, in order.
    fn tiers(nics: &[(Place, bool, u32)], memory: &Place, turn: usize) -> Vec<Vec<usize>> {
        let nics = nics.iter().map(|(place, ethernet, gigabits)| Candidate {
            place,
            ethernet: *ethernet,
            gigabits: *gigabits,
        });
        let ranking = rank(&nics.collect::<Vec<_>>(), memory, turn);
        let tiers = ranking.chunk_by(|a, b| a.tier == b.tier);
        tiers
            .map(|tier| tier.iter().map(|each| each.port).collect())
            .collect()
    }

    fn host(node: u32) -> Place {
        Place {
            node: Some(node),
            ..Place::default()
        }
    }

    #[test]
    fn ports_that_lead_to_nvswitches_and_management_ports_come_last() {
        let nics = [
            (place(0, 3, 0), false, 100),
            (place(0, 1, 1), true, 400),
            (place(0, 2, 2), true, 400),
            (place(1, 1, 3), true, 400),
            (place(0, 4, 4), true, 25),
        ];
        assert_eq!(tiers(&nics, &host(0), 0), [&[1, 2, 3][..], &[0], &[4]]);
        assert_eq!(tiers(&nics, &host(0), 1)[0], [2, 1, 3]);
        assert_eq!(tiers(&nics, &host(1), 0)[0], [3, 1, 2]);
        assert_eq!(
            tiers(&nics, &place(0, 2, 9), 0),
            [&[2][..], &[1, 3], &[0], &[4]]
        );
    }

    #[test]
    fn infiniband_wins_at_equal_rates_and_shares_no_transfer_with_ethernet() {
        let nics = [
            (place(0, 1, 0), true, 400),
            (place(1, 1, 1), false, 400),
            (place(1, 2, 2), false, 200),
        ];
        assert_eq!(tiers(&nics, &host(0), 0), [&[1, 2][..], &[0]]);
    }

    #[test]
    fn one_root_complex_is_not_one_switch() {
        assert_eq!(place(0, 1, 0).shared_bridges(&place(0, 1, 1)), 2);
        assert_eq!(place(0, 1, 0).shared_bridges(&place(0, 2, 1)), 0);
    }
}
