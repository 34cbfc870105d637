//! Lends Python's memory to a frame, and a frame's memory to Python, without copying.

use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use ferrule_channel::{Node, SMALL};
use ferrule_torch_bridge::errors::value_error;
use ferrule_torch_bridge::{Access, Device, View, describe, memoryview};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

pub type Buffers<'py> = Option<Vec<Bound<'py, PyAny>>>;

/// A message's out-of-band buffers, pinned.
pub struct Pinned(Vec<View>);

impl Pinned {
    pub fn new(buffers: Buffers<'_>) -> PyResult<Self> {
        let pin = |buffer: Bound<'_, PyAny>| {
            let view = describe(&buffer, Access::default())?;
            if view.contiguous && view.device == Device::Cpu {
                Ok(view)
            } else {
                Err(value_error(
                    buffer.py(),
                    "A message's buffer must be contiguous host memory.",
                ))
            }
        };
        buffers
            .into_iter()
            .flatten()
            .map(pin)
            .collect::<PyResult<_>>()
            .map(Self)
    }

    /// Calls `send` with the frame's parts and their total size.
    pub fn with_parts<R>(
        &self,
        head: &[u8],
        payload: &[u8],
        send: impl FnOnce(&[&[u8]], usize) -> R,
    ) -> R {
        if self.0.is_empty() {
            return send(&[head, payload], head.len() + payload.len());
        }
        let mut parts = vec![head, payload];
        parts.extend(self.0.iter().map(|view| match view.nbytes {
            0 => &[][..],
            // SAFETY: the view pins this many contiguous bytes of host memory, and outlives the
            // slice. They are only copied, so a thread that writes them can at worst tear them.
            len => unsafe { std::slice::from_raw_parts(view.address as *const u8, len) },
        }));
        send(&parts, parts.iter().map(|part| part.len()).sum())
    }
}

#[pyclass(frozen, module = "ferrule._native.channel")]
struct Received(Vec<u8>, Arc<Node>);

impl Drop for Received {
    fn drop(&mut self) {
        self.1.recycle(std::mem::take(&mut self.0));
    }
}

fn lend<'py>(py: Python<'py>, node: &Arc<Node>, mut part: Vec<u8>) -> PyResult<Bound<'py, PyAny>> {
    let (address, len) = (part.as_mut_ptr() as usize, part.len());
    let owner = Bound::new(py, Received(part, node.clone()))?;
    // SAFETY: moving the vector leaves its bytes in place, and Rust does not touch them until
    // the owner, which the view keeps, is dropped.
    unsafe { memoryview(owner.as_any(), address, len, false) }.map(Bound::into_any)
}

/// A frame's payload, and the list of its buffers or `None`.
pub fn body<'py>(
    py: Python<'py>,
    node: &Arc<Node>,
    parts: Vec<Vec<u8>>,
) -> PyResult<(Bound<'py, PyAny>, Option<Bound<'py, PyList>>)> {
    let mut parts = parts.into_iter().skip(1);
    let payload = match parts.next().unwrap_or_default() {
        small if small.len() <= SMALL => PyBytes::new(py, &small).into_any(),
        large => lend(py, node, large)?,
    };
    let buffers = parts
        .map(|part| lend(py, node, part))
        .collect::<PyResult<Vec<_>>>()?;
    Ok((
        payload,
        (!buffers.is_empty())
            .then(|| PyList::new(py, buffers))
            .transpose()?,
    ))
}

/// Takes over a descriptor that the Python side has let go of.
pub fn take_fd(py: Python<'_>, fd: RawFd) -> PyResult<OwnedFd> {
    py.import("os")?
        .call_method1("set_inheritable", (fd, false))?;
    // SAFETY: that call proved it open, and the stub tells callers that they give it away.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
