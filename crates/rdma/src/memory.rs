//! Registering memory with a NIC.

use std::io;
use std::os::fd::AsFd;

use ferrule_transfer::{Memory, Result, lock, random};
use ferrule_verbs_sys::{Access, Registration, Source};

use crate::nic::Nic;
use crate::stats::{Counted, REGISTRATIONS};

/// Part of some memory, registered and kept alive.
pub struct Pinned {
    /// First, so that the NIC lets go before the memory does.
    pub registration: Registration,
    _memory: Memory,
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
        let access = Access {
            writable: memory.is_writable(),
            remote: true,
        };
        Self::new(nic, memory, (0, memory.len()), base, access)
    }

    /// Opens `len` bytes from `offset` to this process's own requests.
    pub fn for_requests(
        nic: &Nic,
        memory: &Memory,
        range: (usize, usize),
        writable: bool,
    ) -> io::Result<Self> {
        let base = (memory.address() + range.0) as u64;
        Self::new(
            nic,
            memory,
            range,
            base,
            Access {
                writable,
                remote: false,
            },
        )
    }

    fn new(
        nic: &Nic,
        memory: &Memory,
        (offset, len): (usize, usize),
        base: u64,
        access: Access,
    ) -> io::Result<Self> {
        assert!(offset <= memory.len() && len <= memory.len() - offset);
        assert!(memory.is_writable() || !access.writable);
        let address = memory.address() + offset;
        let dmabuf = memory.device().map(|device| {
            let gpu = ferrule_cuda_dl::driver()?.gpu(device.ordinal().cast_unsigned())?;
            gpu.dmabuf(address, len)
        });
        let dmabuf = dmabuf.transpose().map_err(io::Error::other)?;
        let source = match &dmabuf {
            Some(pages) => Source::DmaBuf {
                fd: pages.fd.as_fd(),
                offset: pages.offset,
            },
            None => Source::Host { address },
        };
        // SAFETY: the range lies within `memory`, which allows this access and is held below.
        let registration = unsafe { Registration::new(&nic.device, source, len, base, access) }?;
        Ok(Self {
            registration,
            _memory: memory.clone(),
            _counted: Counted::new(&REGISTRATIONS),
        })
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
        let access = Access {
            writable: true,
            remote: false,
        };
        // SAFETY: the bytes are owned below, never move, and are lent out only by `part`.
        let registration = unsafe {
            Registration::new(
                &nic.device,
                Source::Host { address },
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
