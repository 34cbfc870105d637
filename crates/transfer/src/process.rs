//! The identity of this process and host.

#![forbid(unsafe_code)]

use std::fs;
use std::io::Read;

use rustix::process::{Resource, getrlimit};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::PerProcess;

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    if getrandom(&mut bytes, GetRandomFlags::empty()) != Ok(N) {
        fs::File::open("/dev/urandom")
            .and_then(|mut source| source.read_exact(&mut bytes))
            .expect("neither getrandom nor /dev/urandom works");
    }
    bytes
}

/// The most descriptors that this process may have open.
pub(crate) fn descriptor_limit() -> usize {
    let limit = getrlimit(Resource::Nofile).current;
    limit.map_or(usize::MAX, |limit| limit as usize)
}

/// A random name for this process: a pid can be reused, and means nothing on another host.
pub fn process_id() -> u128 {
    static ID: PerProcess<u128> = PerProcess::new();
    *ID.get(|| u128::from_le_bytes(random()))
}

/// Whether `host`, another process's [`host_id`], certainly has another loopback than ours.
pub(crate) fn has_other_loopback(host: &str) -> bool {
    let parts = |id| <[&str; 3]>::try_from(str::split(id, ' ').collect::<Vec<_>>());
    match (parts(host), parts(host_id())) {
        (Ok([boot, _, network]), Ok([our_boot, _, our_network])) => {
            (boot, network) != (our_boot, our_network)
        }
        _ => false,
    }
}

/// Equal for two processes that share a running kernel, a pid namespace and a network
/// namespace. The hostname plays no part: containers share and invent those freely.
pub fn host_id() -> &'static str {
    static ID: PerProcess<String> = PerProcess::new();
    fn read() -> std::io::Result<String> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let pids = fs::read_link("/proc/self/ns/pid")?;
        let network = fs::read_link("/proc/self/ns/net")?;
        Ok(format!(
            "{} {} {}",
            boot.trim(),
            pids.display(),
            network.display()
        ))
    }
    ID.get(|| read().unwrap_or_else(|_| format!("unknown-{:x}", process_id())))
}
