//! Registering memory with a NIC.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use ferrule_cuda_dl::{Allocation, Gpu};
use ferrule_transfer::{Memory, Result, lock, random};
use ferrule_verbs_sys::{Access, Registration, Source};

use crate::nic::Nic;
use crate::split::End;
use crate::stats::{Counted, PINS, REGISTRATIONS};
use crate::survey::sysfs;

/// Whether the kernel has a module that lets a NIC register GPU memory by its address.
pub fn has_peermem() -> bool {
    let modules = [
        "module/nvidia_peermem",
        "kernel/mm/memory_peers/nv_mem",
        "kernel/mm/memory_peers/nv_mem_nc",
    ];
    modules
        .iter()
        .any(|module| sysfs().join(module).join("version").exists())
}

/// The GPU that holds `memory`, if one does.
pub fn gpu_of(memory: &Memory) -> io::Result<Option<&'static Gpu>> {
    let open = |ordinal: i32| ferrule_cuda_dl::driver()?.gpu(ordinal.cast_unsigned());
    let gpu = memory.device().map(|device| open(device.ordinal()));
    gpu.transpose().map_err(io::Error::other)
}

/// A range of this process's addresses, registered with one device.
pub struct Pinned {
    /// First, so that the NIC lets go before the memory does.
    pub registration: Registration,
    pub address: usize,
    pub len: usize,
    pub writable: bool,
    _memory: Option<Memory>,
    _counted: Counted,
}

impl Pinned {
    /// Opens all of `memory` to peers.
    ///
    /// Any connected peer could guess an rkey, and a device soon reuses one. So requests name
    /// the region by a base with 40 random bits: a handle then reaches no other buffer
    /// (invariant 5), and a stale one cannot reach the next buffer at this address.
    pub fn for_peers(nic: &Nic, memory: &Memory) -> io::Result<Self> {
        // The offset within a 2 MiB page is kept, so that the NIC can map huge pages whole.
        const LOW: u64 = (1 << 21) - 1;
        let base = (u64::from_le_bytes(random()) >> 3 & !LOW) | (memory.address() as u64 & LOW);
        let access = access(nic, memory.is_writable(), true);
        Self::holding(nic, memory, (0, memory.len()), base, access)
    }

    /// Opens `len` bytes from `offset` to this process's own requests.
    pub fn for_requests(
        nic: &Nic,
        memory: &Memory,
        range: (usize, usize),
        writable: bool,
    ) -> io::Result<Self> {
        let base = (memory.address() + range.0) as u64;
        Self::holding(nic, memory, range, base, access(nic, writable, false))
    }

    /// Opens a GPU's allocation to this process's own requests, without keeping it from being freed.
    pub fn for_allocation(nic: &Nic, gpu: &Gpu, allocation: &Allocation) -> io::Result<Self> {
        let (range, access) = ((allocation.base, allocation.len), access(nic, true, false));
        // SAFETY: no peer has the key, and a pipeline names only ranges of the items that it
        // holds. If the allocation is freed, the driver keeps or revokes the NIC's pages.
        unsafe { Self::new(nic, Some(gpu), range, allocation.base as u64, access) }
    }

    fn holding(
        nic: &Nic,
        memory: &Memory,
        (offset, len): (usize, usize),
        base: u64,
        access: Access,
    ) -> io::Result<Self> {
        assert!(offset <= memory.len() && len <= memory.len() - offset);
        assert!(memory.is_writable() || !access.writable);
        let (gpu, range) = (gpu_of(memory)?, (memory.address() + offset, len));
        // SAFETY: the range lies within `memory`, which allows this access and is held below.
        let pinned = unsafe { Self::new(nic, gpu, range, base, access) }?;
        Ok(Self {
            _memory: Some(memory.clone()),
            ..pinned
        })
    }

    /// A GPU's memory goes by dma-buf, or else through nvidia-peermem.
    ///
    /// # Safety
    /// As for `Registration::new`.
    unsafe fn new(
        nic: &Nic,
        gpu: Option<&Gpu>,
        (address, len): (usize, usize),
        base: u64,
        access: Access,
    ) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        let register = |source: Source<'_>| unsafe {
            Registration::new(&nic.device, source, len, base, access)
        };
        let by_dmabuf = |gpu: &Gpu| {
            let pages = gpu.dmabuf(address, len).map_err(io::Error::other)?;
            register(Source::DmaBuf {
                fd: pages.fd.as_fd(),
                offset: pages.offset,
            })
        };
        let registration = match gpu.map(by_dmabuf) {
            Some(Ok(registration)) => registration,
            Some(Err(error)) if !has_peermem() => return Err(error),
            _ => register(Source::Address(address))?,
        };
        PINS.fetch_add(1, Relaxed);
        Ok(Self {
            registration,
            address,
            len,
            writable: access.writable,
            _memory: None,
            _counted: Counted::new(&REGISTRATIONS),
        })
    }

    /// How this process's requests name `address`, which lies in the range.
    pub fn end_at(&self, address: usize) -> End {
        End {
            address: self.registration.base + (address - self.address) as u64,
            key: self.registration.lkey,
        }
    }
}

fn access(nic: &Nic, writable: bool, remote: bool) -> Access {
    Access {
        writable,
        remote,
        relaxed: nic.options.relaxed_ordering,
    }
}

/// Registered memory through which small and strided transfers pass.
pub struct Staging {
    /// First, so that the NIC lets go before the bytes are freed.
    pub registration: Registration,
    bytes: Vec<u8>,
}

impl Staging {
    /// Small enough for four transfers at once under the usual memlock limit of 8 MiB.
    pub const RING: usize = 1 << 20;
    /// Where reads go whose bytes nobody wants.
    pub const SCRATCH: usize = Self::RING;

    pub fn take(nic: &Nic) -> Result<Self> {
        if let Some(staging) = lock(&nic.idle_staging).pop() {
            return Ok(staging);
        }
        let mut bytes = vec![0u8; Self::RING + 1];
        let address = bytes.as_mut_ptr() as usize;
        let access = access(nic, true, false);
        // SAFETY: the bytes are owned below, never move, and are lent out only by `part`.
        let registration = unsafe {
            Registration::new(
                &nic.device,
                Source::Address(address),
                bytes.len(),
                address as u64,
                access,
            )
        };
        let registration =
            registration.map_err(|error| nic.refusal("to register 1 MiB", &error))?;
        Ok(Self {
            registration,
            bytes,
        })
    }

    /// No request on it may be outstanding.
    pub fn give_back(self, nic: &Nic) {
        lock(&nic.idle_staging).push(self);
    }

    /// No request on this part may be outstanding. Others may be, so no wider slice is made.
    pub fn part(&mut self, at: usize, len: usize) -> &mut [u8] {
        assert!(at <= Self::RING && len <= Self::RING - at);
        // SAFETY: the range lies within the vector.
        unsafe { std::slice::from_raw_parts_mut(self.bytes.as_mut_ptr().add(at), len) }
    }
}
