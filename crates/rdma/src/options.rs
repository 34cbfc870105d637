//! The user's settings. A process fixes them when it first finds a usable port.

use std::time::Duration;

/// Which ports may be used. With no entries, all may.
#[derive(Clone, Default)]
pub struct Filter {
    /// Devices, each with one port or all.
    pub entries: Vec<(String, Option<u8>)>,
    /// Whether an entry matches every name that starts with it.
    pub by_prefix: bool,
    /// Whether the entries are the ports to leave out.
    pub excludes: bool,
    /// The variable that the filter came from.
    pub source: String,
}

impl Filter {
    /// With no `port`, whether any port of the device may be used.
    pub(crate) fn admits(&self, device: &str, port: Option<u8>) -> bool {
        let matches = |(name, only): &(String, Option<u8>)| {
            let port_matches = match (only, port) {
                (None, _) => true,
                (Some(_), None) => !self.excludes,
                (only, port) => *only == port,
            };
            port_matches && (name == device || self.by_prefix && device.starts_with(name))
        };
        self.entries.is_empty() || self.entries.iter().any(matches) != self.excludes
    }

    /// Completes "it ..." or "port 1 ..." for what is not admitted.
    pub(crate) fn why_not(&self) -> String {
        match self.excludes {
            true => format!("is excluded by {}", self.source),
            false => format!("is not named in {}", self.source),
        }
    }
}

/// Which NICs may reach a GPU's memory directly.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GpuDirect {
    Never,
    /// Those behind the GPU's own PCI switch. Through a CPU, such traffic is slow or fails.
    WithinSwitch,
    Always,
}

#[derive(Clone)]
pub struct Options {
    pub filter: Filter,
    pub gid_index: Option<u32>,
    /// NCCL's choice of GID, which applies to RoCE only and yields to `gid_index`.
    pub roce_gid_index: Option<u32>,
    pub pkey_index: Option<u16>,
    pub traffic_class: u8,
    pub service_level: u8,
    pub relaxed_ordering: bool,
    pub gpu_direct: GpuDirect,
    /// How long a peer's NIC may be silent.
    pub timeout: Duration,
    /// How long a route that failed is avoided at first.
    pub retry_after: Duration,
    /// The most ports for one transfer.
    pub max_ports: usize,
}

impl Options {
    /// The exponent of a queue pair whose seven tries last `timeout` or more. 0 would mean for ever.
    pub(crate) fn ack_timeout(&self) -> u32 {
        let seconds = |exponent: &u32| 7.0 * 4.096e-6 * f64::from(*exponent).exp2();
        let is_enough = |exponent: &u32| seconds(exponent) >= self.timeout.as_secs_f64() * 0.999;
        (1..31).find(is_enough).unwrap_or(31)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(by_prefix: bool, excludes: bool) -> Filter {
        Filter {
            entries: vec![("a".into(), None), ("b".into(), Some(2))],
            by_prefix,
            excludes,
            source: String::new(),
        }
    }

    #[test]
    fn a_filter_names_devices_or_their_ports() {
        let named = filter(false, false);
        assert!(named.admits("a", Some(1)) && named.admits("b", None));
        assert!(named.admits("b", Some(2)) && !named.admits("b", Some(1)));
        assert!(!named.admits("a1", None) && filter(true, false).admits("a1", None));
        assert!(!named.admits("c", None) && Filter::default().admits("c", None));
    }

    #[test]
    fn excluding_one_port_leaves_the_devices_others() {
        let others = filter(true, true);
        assert!(!others.admits("a1", None) && others.admits("c", None));
        assert!(others.admits("b", None) && others.admits("b", Some(1)));
        assert!(!others.admits("b", Some(2)));
    }
}
