//! Frames that point into registered or local memory, so that sending them copies nothing.

use ferrule_zmq_sys::Message;

use crate::{Layout, Memory, Result};

/// Below this size, copying into a frame is cheaper than lending to it.
const LEND_FROM: usize = 64 << 10;

/// A frame over positions `start..start + len` of `layout`, if they are one large run of host
/// memory. `loan` is dropped once libzmq has released the bytes and its reference to `memory`.
pub fn lend(
    memory: &Memory,
    layout: &Layout,
    start: usize,
    len: usize,
    loan: impl Send + 'static,
) -> Result<Option<Message>> {
    layout.check_within(memory.len())?;
    if len < LEND_FROM || memory.device().is_some() {
        return Ok(None);
    }
    let Some((offset, _)) = layout.runs(start, len).next().filter(|run| run.1 == len) else {
        return Ok(None);
    };
    let data = (memory.address() + offset) as *const u8;
    // SAFETY: the run lies within the memory, which the clone keeps alive.
    let frame = unsafe { Message::borrowing(data, len, (memory.clone(), loan)) }?;
    Ok(Some(frame))
}
