//! The `local` backend for a buffer on a GPU: the reader maps the owner's allocation and copies.
//!
//! That takes a context on the owner's GPU or on a peer of it, which keeps hundreds of megabytes of
//! that GPU. So none is made for the sake of host memory: the owner stages those bytes instead.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_cuda_dl::{Driver, Gpu, driver_in_use};
use ferrule_transfer::tcp::{Tcp, default_streams};
use ferrule_transfer::{Context, Item, Kind, Result, Transport, local, registry};

use crate::imports::{self, Buffer};
use crate::{convert, refused};

/// The bytes moved between two looks at the deadline.
const DEVICE_STEP: usize = 64 << 20;
const HOST_STEP: usize = 4 << 20;

static STAGED_BY_OWNERS: AtomicU64 = AtomicU64::new(0);

/// The bytes of this process's `local` transfers that took no CUDA IPC.
pub fn bytes_staged_by_owners() -> u64 {
    STAGED_BY_OWNERS.load(Relaxed)
}

/// The GPU that is to copy an item, and the address of its buffer there.
struct Place {
    gpu: &'static Gpu,
    address: usize,
    _mapped: Option<Arc<Buffer>>,
}

pub struct Ipc {
    /// Whether a mapping outlasts its transfer.
    pub keep_mappings: bool,
}

impl Ipc {
    /// `None` if the owner must stage the item.
    fn place(
        &self,
        driver: &'static Driver,
        item: &Item,
        context: &Context,
    ) -> Result<Option<Place>> {
        let remote = item.remote();
        let _lease = local::lease(remote)?;
        let callers = item
            .local()
            .device()
            .map(|device| device.ordinal().cast_unsigned());
        if remote.owner.is_this_process() {
            let region = registry::lease(&remote.key)?;
            let device = region
                .memory()
                .device()
                .ok_or_else(|| refused("The buffer is not on a GPU."))?;
            let gpu = driver
                .gpu(callers.unwrap_or(device.ordinal().cast_unsigned()))
                .map_err(refused)?;
            return Ok(Some(Place {
                gpu,
                address: region.memory().address(),
                _mapped: None,
            }));
        }
        let buffer = match imports::find(remote, self.keep_mappings, context) {
            // For host memory, no other backend would do better than the owner's staging.
            Err(error) if error.kind == Kind::Refused && callers.is_none() => return Ok(None),
            found => found?,
        };
        let is_owners = |gpu: &u32| {
            driver
                .pci_address(*gpu)
                .is_ok_and(|at| at == buffer.location.pci_address)
        };
        let owners = (0..driver.count()).find(is_owners);
        let usable =
            owners.filter(|gpu| callers.is_some() || driver.has_context(*gpu).unwrap_or(false));
        let mut refusal = None;
        // Only the owner's GPU and its peers can map the memory, but a copy works between any two.
        for ordinal in callers.into_iter().chain(usable) {
            let gpu = driver.gpu(ordinal).map_err(refused)?;
            let address = match remote.len {
                0 => Ok(0),
                _ => buffer.address_on(gpu, remote, context),
            };
            match address {
                Ok(address) => {
                    return Ok(Some(Place {
                        gpu,
                        address,
                        _mapped: Some(buffer),
                    }));
                }
                Err(error) if error.kind == Kind::Refused => refusal = Some(error),
                Err(error) => return Err(error),
            }
        }
        // Between two GPUs, rdma may do better.
        refusal.filter(|_| callers.is_some()).map_or(Ok(None), Err)
    }

    /// A place for each item, unless the owner must stage one. A dropped buffer is found here,
    /// before the others change anything.
    fn places(&self, items: &[Item], context: &Context) -> Result<Option<Vec<Place>>> {
        let Some(driver) = driver_in_use() else {
            return Ok(None);
        };
        items
            .iter()
            .map(|item| self.place(driver, item, context))
            .collect()
    }
}

impl Transport for Ipc {
    fn run(&self, items: &[Item], context: &Context) -> Result<()> {
        let Some(places) = self.places(items, context)? else {
            Tcp {
                streams: default_streams(),
            }
            .run(items, context)?;
            STAGED_BY_OWNERS.fetch_add(items.iter().map(|item| item.len() as u64).sum(), Relaxed);
            return Ok(());
        };
        let mut packed = Vec::new();
        for (item, place) in items.iter().zip(&places) {
            // One at a time: a process has only a few leases with each owner.
            let _lease = local::lease(item.remote())?;
            // SAFETY: `Item::new` checked the item against the local memory and the handle, and
            // the lease has checked the handle against the owner's entry and keeps that alive.
            unsafe { copy(item, place, &mut packed, context) }?;
        }
        // If the owner died meanwhile, what was copied cannot be trusted (invariant 2).
        match local::lease(items[0].remote()) {
            Err(error) if error.kind == Kind::OwnerLost => Err(error),
            _ => Ok(()),
        }
    }
}

/// # Safety
/// `item`'s remote block must lie within the live memory at `place`.
unsafe fn copy(item: &Item, place: &Place, packed: &mut Vec<u8>, context: &Context) -> Result<()> {
    let (gpu, base) = (place.gpu, place.address);
    let on_device = item.local().device().is_some();
    let step = if on_device { DEVICE_STEP } else { HOST_STEP };
    for start in (0..item.len()).step_by(step) {
        context.check()?;
        let len = step.min(item.len() - start);
        if on_device {
            let spans = item
                .spans(start, len)
                .map(|(here, offset, len)| match item.is_write() {
                    true => (base + offset, here, len),
                    false => (here, base + offset, len),
                });
            // SAFETY: the caller's promise, and the item's own checks of the local side.
            unsafe { gpu.copy(spans) }.map_err(convert)?;
            continue;
        }
        packed.resize(len, 0);
        let runs = item
            .remote_layout()
            .runs(start, len)
            .map(|(offset, len)| (base + offset, len));
        if item.is_write() {
            item.gather(start, packed)?;
            // SAFETY: the caller's promise.
            unsafe { gpu.upload(runs, packed) }.map_err(convert)?;
        } else {
            // SAFETY: the caller's promise.
            unsafe { gpu.download(runs, packed) }.map_err(convert)?;
            item.scatter(start, packed)?;
        }
    }
    Ok(())
}
