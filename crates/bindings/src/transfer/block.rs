//! Memory of this process, and its pairing with a range of a buffer.

use std::sync::Arc;

use ferrule_torch_bridge::errors::value_error;
use ferrule_torch_bridge::{Access, Device, View, describe};
use ferrule_transfer::local::{Local, is_copied_by_kernel};
use ferrule_transfer::{Attempt, Direction, Item, Layout, Memory, Remote, Transport, is_writable};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes};

use super::handle::PyRemote;
use super::{OrRaise, PyDevice};

#[pyclass(frozen, module = "ferrule._native.transfer")]
pub struct Block {
    pub memory: Memory,
    pub layout: Layout,
}

#[pymethods]
impl Block {
    #[new]
    #[pyo3(signature = (view, writable, device=None))]
    fn new(
        view: Bound<'_, View>,
        writable: bool,
        device: Option<PyRef<'_, PyDevice>>,
    ) -> PyResult<Self> {
        let (py, seen) = (view.py(), view.get());
        let on_host = seen.device == Device::Cpu;
        if on_host == device.is_some() {
            return Err(value_error(
                py,
                "A Device goes with memory that is not the host's, and only with that.",
            ));
        }
        let layout = Layout::strided(0, &seen.shape, &seen.strides, seen.itemsize).or_raise(py)?;
        let (before, len, layout) = layout.tightened();
        let writable =
            writable && !seen.readonly && (!on_host || len == 0 || is_writable(seen.address));
        let (address, device) = (seen.address - before, device.map(|device| device.0.clone()));
        // SAFETY: the view pins every byte from its lowest element to its highest.
        let memory =
            unsafe { Memory::new(address, len, writable, device, Arc::new(view.unbind())) };
        Ok(Self { memory, layout })
    }

    #[staticmethod]
    fn raw(
        address: usize,
        nbytes: usize,
        keep: Bound<'_, PyAny>,
        writable: bool,
        shape: Vec<usize>,
        strides: Vec<isize>,
        itemsize: usize,
    ) -> PyResult<Self> {
        let py = keep.py();
        if nbytes > 0 && (address == 0 || address.checked_add(nbytes).is_none()) {
            return Err(value_error(
                py,
                format!("There is no memory of {nbytes} bytes at {address:#x}."),
            ));
        }
        let layout = Layout::strided(0, &shape, &strides, itemsize).or_raise(py)?;
        layout.check_within(nbytes).or_raise(py)?;
        let writable = writable && (nbytes == 0 || is_writable(address));
        // SAFETY: `RawMemory` is documented as the caller's promise of just this.
        let memory =
            unsafe { Memory::new(address, nbytes, writable, None, Arc::new(keep.unbind())) };
        Ok(Self { memory, layout })
    }

    #[getter]
    fn address(&self) -> usize {
        self.memory.address()
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.layout.len()
    }

    #[getter]
    fn writable(&self) -> bool {
        self.memory.is_writable()
    }

    #[getter]
    fn contiguous(&self) -> bool {
        self.layout.is_contiguous()
    }

    #[getter]
    fn on_device(&self) -> bool {
        self.memory.device().is_some()
    }

    /// A copy of its bytes, in order.
    fn load<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        PyBytes::new_with(py, self.layout.len(), |into| {
            self.memory.gather(&self.layout, 0, into).or_raise(py)
        })
    }

    /// Overwrites its first bytes.
    fn store(&self, py: Python<'_>, bytes: &[u8]) -> PyResult<()> {
        let within = Layout::contiguous(0, bytes.len()).check_within(self.layout.len());
        within
            .and_then(|()| self.memory.scatter(&self.layout, 0, bytes))
            .or_raise(py)
    }
}

/// Makes a small `local` transfer of contiguous host memory in one call, and says whether it did.
///
/// The Python objects of the general path would take longer than the copy. That path handles all
/// other memory, and reports every error, so this gives up on any.
pub fn copy_small(
    remote: &Arc<Remote>,
    object: &Bound<'_, PyAny>,
    write: bool,
    offset: usize,
) -> bool {
    let access = Access {
        writable: !write,
        lazy: false,
    };
    let view = match describe(object, access) {
        Ok(view) if view.device == Device::Cpu && view.contiguous => view,
        _ => return false,
    };
    let (address, len) = (view.address, view.nbytes);
    let writable = !write && len > 0 && (is_copied_by_kernel(remote) || is_writable(address));
    // SAFETY: the view pins these bytes. If they have not been probed, only the kernel writes them.
    let memory = unsafe { Memory::new(address, len, writable, None, Arc::new(view)) };
    let (there, here) = (Layout::contiguous(offset, len), Layout::contiguous(0, len));
    Item::new(direction(write), remote.clone(), there, memory, here).is_ok_and(|item| {
        let items = std::slice::from_ref(&item);
        matches!(
            object.py().detach(|| Local.try_now(items)),
            Attempt::Done(Ok(()))
        )
    })
}

fn direction(write: bool) -> Direction {
    if write {
        Direction::Write
    } else {
        Direction::Read
    }
}

/// Fails if `memory` is a tensor's, whose storage has since been resized.
pub fn check_storage(py: Python<'_>, memory: &Memory) -> PyResult<()> {
    let view = memory.keeper().downcast_ref::<Py<View>>();
    view.map_or(Ok(()), |view| view.get().check(py))
}

#[pyclass(frozen, name = "Item", module = "ferrule._native.transfer")]
pub struct PyItem(pub Item);

impl PyItem {
    fn check_window(&self, py: Python<'_>, start: usize, len: usize) -> PyResult<()> {
        Layout::contiguous(start, len)
            .check_within(self.0.len())
            .or_raise(py)
    }
}

#[pymethods]
impl PyItem {
    #[new]
    #[pyo3(signature = (remote, local, write, offset, strided=None))]
    fn new(
        py: Python<'_>,
        remote: &PyRemote,
        local: &Block,
        write: bool,
        offset: usize,
        strided: Option<(Vec<usize>, Vec<isize>, usize)>,
    ) -> PyResult<Self> {
        let there = match strided {
            Some((shape, strides, itemsize)) => {
                Layout::strided(offset, &shape, &strides, itemsize).or_raise(py)?
            }
            None => Layout::contiguous(offset, local.layout.len()),
        };
        let (memory, here) = (local.memory.clone(), local.layout.clone());
        Item::new(direction(write), remote.0.clone(), there, memory, here)
            .map(Self)
            .or_raise(py)
    }

    #[getter]
    fn write(&self) -> bool {
        self.0.is_write()
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.0.len()
    }

    fn check_storage(&self, py: Python<'_>) -> PyResult<()> {
        check_storage(py, self.0.local())
    }

    fn runs(&self, py: Python<'_>, start: usize, len: usize) -> PyResult<Vec<(usize, usize)>> {
        self.check_window(py, start, len)?;
        Ok(self.0.remote_layout().runs(start, len).collect())
    }

    fn gather<'py>(
        &self,
        py: Python<'py>,
        start: usize,
        len: usize,
    ) -> PyResult<Bound<'py, PyBytes>> {
        self.check_window(py, start, len)?;
        PyBytes::new_with(py, len, |into| self.0.gather(start, into).or_raise(py))
    }

    fn scatter(&self, start: usize, packed: &Bound<'_, PyByteArray>) -> PyResult<()> {
        self.check_window(packed.py(), start, packed.len())?;
        self.0
            .scatter(start, &packed.to_vec())
            .or_raise(packed.py())
    }
}
