//! The `local` backend for a buffer on a GPU: the reader maps the owner's allocation.
//!
//! A mapping lasts for one transfer, under a lease: the owner's allocator may free the memory
//! after a drop, which CUDA forbids while another process has it mapped.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use ferrule_cuda_dl::{Gpu, Import, driver};
use ferrule_transfer::local::{self, Lease};
use ferrule_transfer::{
    Context, Error, Item, Key, Kind, PerProcess, Region, Result, Service, Transport, control,
    register_service,
};

use crate::convert;

const SERVICE: &str = "cuda-ipc";
/// The bytes moved between two looks at the deadline.
const DEVICE_STEP: usize = 64 << 20;
const HOST_STEP: usize = 4 << 20;

/// Where a buffer is. For the owner's own process, `offset` is its address and there is no handle.
#[derive(Debug, PartialEq)]
struct Location {
    offset: usize,
    handle: [u8; 64],
    pci_address: String,
}

impl Location {
    fn encode(&self) -> Vec<u8> {
        [
            &self.offset.to_le_bytes()[..],
            &self.handle,
            self.pci_address.as_bytes(),
        ]
        .concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (offset, rest) = bytes.split_first_chunk()?;
        let (handle, pci_address) = rest.split_first_chunk()?;
        Some(Self {
            offset: usize::from_le_bytes(*offset),
            handle: *handle,
            pci_address: String::from_utf8(pci_address.into()).ok()?,
        })
    }
}

/// Whatever goes wrong before a byte has moved, another backend may still work.
fn refused(cause: impl std::fmt::Display) -> Error {
    let message = format!(
        "CUDA IPC is refused: {cause} It needs the owner's GPU or a peer of it to be visible, and \
         memory that is not from torch's expandable_segments or cudaMallocAsync allocators"
    );
    Error::new(Kind::Refused, message)
}

/// Unlike a refusal, which depends on one buffer's GPU and allocator, this holds for all.
fn no_driver(cause: ferrule_cuda_dl::Error) -> Error {
    Error::new(Kind::Unavailable, refused(cause).message)
}

struct Exporter;

impl Service for Exporter {
    fn call(&self, region: &Region, request: &[u8]) -> Result<Vec<u8>> {
        let memory = region.memory();
        let device = memory
            .device()
            .ok_or_else(|| refused("The buffer is not on a GPU."))?;
        let (driver, ordinal) = (driver().map_err(refused)?, device.ordinal().cast_unsigned());
        let pci_address = driver.pci_address(ordinal).map_err(refused)?;
        let mut location = Location {
            offset: memory.address(),
            handle: [0; 64],
            pci_address,
        };
        if request != [1] && !memory.is_empty() {
            let export = driver
                .gpu(ordinal)
                .and_then(|gpu| gpu.export(memory.address()));
            let export = export.map_err(refused)?;
            (location.offset, location.handle) = (export.offset, export.handle);
        }
        Ok(location.encode())
    }

    /// The reader's lease is what a drop waits for.
    fn revoke(&self, _: &Region) -> Result<bool> {
        Ok(true)
    }
}

/// Offers this process's GPU buffers to its host.
pub fn serve() {
    static SERVING: PerProcess<()> = PerProcess::new();
    SERVING.get(|| register_service(SERVICE, Arc::new(Exporter)));
}

#[derive(Default)]
struct Mappings {
    /// First, so that they are closed before the leases end.
    imports: HashMap<(u32, [u8; 64]), ferrule_cuda_dl::Result<Import>>,
    leases: Vec<Lease>,
    locations: HashMap<Key, Location>,
}

impl Mappings {
    /// The GPU that is to copy `item`, and the address of its buffer there.
    fn map(&mut self, item: &Item, context: &Context) -> Result<(&'static Gpu, usize)> {
        let (remote, driver) = (item.remote(), driver().map_err(no_driver)?);
        let own = remote.owner.is_this_process();
        let location = match self.locations.entry(remote.key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(entry) => {
                self.leases.push(local::lease(remote)?);
                let reply = control::call(remote, SERVICE, &[own.into()], context)?;
                entry.insert(
                    Location::decode(&reply).ok_or_else(|| refused("Its reply is malformed."))?,
                )
            }
        };
        // The caller's own GPU has a context already. Another would cost hundreds of megabytes.
        let is_owners = |&gpu: &u32| {
            driver
                .pci_address(gpu)
                .is_ok_and(|at| at == location.pci_address)
        };
        let callers = item
            .local()
            .device()
            .into_iter()
            .map(|device| device.ordinal().cast_unsigned());
        let mut why = refused(format!(
            "This process does not see the GPU at {}.",
            location.pci_address
        ));
        // Only the owner's GPU and its peers can map the memory, but a copy works between any two.
        for ordinal in callers.chain((0..driver.count()).filter(is_owners)) {
            let gpu = driver.gpu(ordinal).map_err(refused)?;
            if own || remote.len == 0 {
                return Ok((gpu, location.offset));
            }
            let import = self.imports.entry((ordinal, location.handle));
            match import.or_insert_with(|| gpu.import(location.handle)) {
                Ok(import) => return Ok((gpu, import.base + location.offset)),
                Err(error) => why = refused(error),
            }
        }
        Err(why)
    }
}

pub struct Ipc;

impl Transport for Ipc {
    fn run(&self, items: &[Item], context: &Context) -> Result<()> {
        let mut mappings = Mappings::default();
        // A dropped buffer must be found before the others change anything.
        let places = items.iter().map(|item| mappings.map(item, context));
        let places = places.collect::<Result<Vec<_>>>()?;
        let mut packed = Vec::new();
        for (item, (gpu, base)) in items.iter().zip(places) {
            let on_device = item.local().device().is_some();
            let step = if on_device { DEVICE_STEP } else { HOST_STEP };
            for start in (0..item.len()).step_by(step) {
                context.check()?;
                let len = step.min(item.len() - start);
                if on_device {
                    let spans =
                        item.spans(start, len)
                            .map(|(here, offset, len)| match item.is_write() {
                                true => (base + offset, here, len),
                                false => (here, base + offset, len),
                            });
                    // SAFETY: `Item::new` checked the item against the local memory and the
                    // handle, and `local::lease` the handle against the owner's entry.
                    unsafe { gpu.copy(spans) }.map_err(convert)?;
                    continue;
                }
                packed.resize(len, 0);
                let runs = item
                    .remote_layout()
                    .runs(start, len)
                    .map(|(offset, len)| (base + offset, len));
                if item.is_write() {
                    item.gather(start, &mut packed)?;
                    // SAFETY: as above.
                    unsafe { gpu.upload(runs, &packed) }.map_err(convert)?;
                } else {
                    // SAFETY: as above.
                    unsafe { gpu.download(runs, &mut packed) }.map_err(convert)?;
                    item.scatter(start, &packed)?;
                }
            }
        }
        // If the owner died meanwhile, what was copied cannot be trusted (invariant 2).
        match items.first().map(|item| local::lease(item.remote())) {
            Some(Err(error)) if error.kind == Kind::OwnerLost => Err(error),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Location;

    #[test]
    fn a_location_survives_the_wire() {
        let location = Location {
            offset: 5 << 30,
            handle: [7; 64],
            pci_address: "0000:3b:00.0".into(),
        };
        let bytes = location.encode();
        assert_eq!(Location::decode(&bytes[..71]), None);
        assert_eq!(Location::decode(&bytes), Some(location));
    }
}
