//! The owner's half of CUDA IPC: it says where a buffer is, and exports its allocations.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};

use ferrule_cuda_dl::{Allocation, Gpu, Shareable, driver};
use ferrule_transfer::{Key, PerProcess, Region, Result, Service, lock, register_service};

use crate::wire::{Location, Request, SHARED_AT_ONCE, Shared};
use crate::{SERVICE, refused};

#[derive(Default)]
struct Exporter {
    /// What readers are now fetching, by buffer and by their token.
    offered: Mutex<HashMap<(Key, u64), Vec<Shareable>>>,
}

/// Offers this process's GPU buffers to its host.
pub fn serve() {
    static SERVING: PerProcess<()> = PerProcess::new();
    SERVING.get(|| register_service(SERVICE, Arc::new(Exporter::default())));
}

fn locate(
    gpu: &Gpu,
    address: usize,
    allocations: Vec<Allocation>,
) -> ferrule_cuda_dl::Result<Location> {
    let handle = match &allocations[..] {
        [only] => gpu.export(only).ok(),
        _ => None,
    };
    if let (None, Some(first)) = (handle, allocations.first()) {
        gpu.share(first)?;
    }
    let pci_address = driver()?.pci_address(gpu.ordinal())?;
    Ok(Location {
        address,
        pci_address,
        allocations,
        handle,
    })
}

impl Exporter {
    fn share(&self, gpu: &Gpu, allocations: &[Allocation], name: (Key, u64)) -> Result<Vec<u8>> {
        lock(&self.offered).remove(&name);
        let shared = allocations
            .iter()
            .take(SHARED_AT_ONCE)
            .map(|it| gpu.share(it).map_err(refused));
        let shared = shared.collect::<Result<Vec<_>>>()?;
        let describe = |shareable: &Shareable| match shareable {
            Shareable::Descriptor(fd) => Shared::Descriptor(fd.as_raw_fd()).encode(),
            Shareable::Fabric(handle) => Shared::Fabric(*handle).encode(),
        };
        let reply = shared.iter().flat_map(describe).collect();
        if !shared.is_empty() {
            lock(&self.offered).insert(name, shared);
        }
        Ok(reply)
    }
}

impl Service for Exporter {
    fn call(&self, region: &Region, request: &[u8]) -> Result<Vec<u8>> {
        let memory = region.memory();
        let device = memory
            .device()
            .ok_or_else(|| refused("The buffer is not on a GPU."))?;
        let gpu = driver().and_then(|driver| driver.gpu(device.ordinal().cast_unsigned()));
        let gpu = gpu.map_err(refused)?;
        let allocations = gpu
            .allocations(memory.address(), memory.len())
            .map_err(refused)?;
        match Request::decode(request).ok_or_else(|| refused("The request is malformed."))? {
            Request::Locate => Ok(locate(gpu, memory.address(), allocations)
                .map_err(refused)?
                .encode()),
            Request::Share { token, first } => {
                let rest = allocations.get(first..).unwrap_or_default();
                self.share(gpu, rest, (region.key(), token))
            }
        }
    }

    /// The reader's lease is what a drop waits for. This only closes what a dead reader left open.
    fn revoke(&self, region: &Region) -> Result<bool> {
        lock(&self.offered).retain(|(key, _), _| *key != region.key());
        Ok(true)
    }
}
