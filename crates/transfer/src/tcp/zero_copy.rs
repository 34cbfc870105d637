//! Sending straight from registered or local memory, and receiving straight into it.

use ferrule_zmq_sys::Message;

use crate::{Layout, Memory, Result};

/// Below this size, copying through a frame is cheaper than doing without.
pub const LARGE: usize = 64 << 10;

/// The address of positions `start..start + len` of `layout`, if they are one large run of host
/// memory.
fn large_run(memory: &Memory, layout: &Layout, start: usize, len: usize) -> Option<usize> {
    if len < LARGE || memory.device().is_some() || layout.check_within(memory.len()).is_err() {
        return None;
    }
    let (offset, _) = layout.runs(start, len).next().filter(|run| run.1 == len)?;
    Some(memory.address() + offset)
}

/// A frame over a [`large_run`]. `loan` is dropped once the bytes have been sent or given up, after
/// the frame's reference to `memory`.
pub fn lend(
    memory: &Memory,
    layout: &Layout,
    start: usize,
    len: usize,
    loan: impl Send + 'static,
) -> Result<Option<Message>> {
    let Some(address) = large_run(memory, layout, start, len) else {
        return Ok(None);
    };
    // SAFETY: the run lies within the memory, which the clone keeps alive.
    let frame = unsafe { Message::borrowing(address as *const u8, len, (memory.clone(), loan)) }?;
    Ok(Some(frame))
}

/// A writable [`large_run`], for a socket to be read into. It keeps `K` for as long as it lives.
pub struct Destination<K = ()> {
    address: usize,
    len: usize,
    _keep: (Memory, K),
}

impl<K> Destination<K> {
    pub fn new(
        memory: &Memory,
        layout: &Layout,
        start: usize,
        len: usize,
        keep: K,
    ) -> Option<Self> {
        let address = large_run(memory, layout, start, len).filter(|_| memory.is_writable())?;
        Some(Self {
            address,
            len,
            _keep: (memory.clone(), keep),
        })
    }
}

impl<K> AsMut<[u8]> for Destination<K> {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the run lies within writable memory, which `_keep` keeps alive. Others may use
        // it meanwhile, as during any transfer, but the slice is only ever copied into.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.len) }
    }
}
