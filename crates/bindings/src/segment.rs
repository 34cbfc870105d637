//! `ferrule._native.segment`: the store's shared memory, and copies into and out of it.

use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};

use ferrule_copy::Batch;
use ferrule_torch_bridge::errors::value_error;
use ferrule_torch_bridge::{Device, View};
use pyo3::prelude::*;

/// Copies below this size keep the GIL: releasing and retaking it would take longer.
const RELEASE_GIL_FROM: usize = 256 << 10;
const PREFAULT_TASK: usize = 2 << 20;

fn borrow(py: Python<'_>, fd: RawFd) -> PyResult<BorrowedFd<'static>> {
    if fd < 0 {
        return Err(value_error(py, format!("{fd} is not a descriptor.")));
    }
    // SAFETY: the store keeps each descriptor open for the length of the call that it is passed to.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) })
}

#[pyfunction]
fn create(size: u64) -> PyResult<RawFd> {
    Ok(ferrule_segment::create(size)?.into_raw_fd())
}

#[pyfunction]
fn commit(py: Python<'_>, fd: RawFd, offset: u64, size: u64) -> PyResult<()> {
    let fd = borrow(py, fd)?;
    Ok(py.detach(|| ferrule_segment::commit(fd, offset, size))?)
}

#[pyfunction]
fn discard(py: Python<'_>, fd: RawFd, size: u64) -> PyResult<()> {
    let fd = borrow(py, fd)?;
    Ok(py.detach(|| ferrule_segment::discard(fd, 0, size))?)
}

/// Before 3.13 an `mmap` of a file keeps a descriptor open. An anonymous one that is then mapped
/// over keeps none, and still owns the range.
#[pyfunction]
fn map_over(py: Python<'_>, mapping: &View, fd: RawFd, private: bool) -> PyResult<()> {
    let mmap = py.import("mmap")?.getattr("mmap")?;
    if !mapping.object.bind(py).is_instance(&mmap)? {
        return Err(value_error(py, "Only an mmap can be mapped over."));
    }
    let fd = borrow(py, fd)?;
    // SAFETY: an `mmap` exports exactly the mapping that it owns, and the view pins it.
    Ok(unsafe { ferrule_segment::map_over(mapping.address, mapping.nbytes, fd, private) }?)
}

#[pyfunction]
fn prefault(py: Python<'_>, mapping: &View) {
    let (address, len) = (mapping.address, mapping.nbytes);
    py.detach(|| {
        ferrule_copy::parallel_for(len.div_ceil(PREFAULT_TASK), |task| {
            let at = task * PREFAULT_TASK;
            ferrule_segment::prefault(address + at, PREFAULT_TASK.min(len - at));
        });
    });
}

#[pyfunction]
fn prefer_huge_pages(memory: &View) {
    ferrule_segment::prefer_huge_pages(memory.address, memory.nbytes);
}

/// Part of a tensor: its first index, its shape, and the strides that it has in the segment.
type Window = (Vec<usize>, Vec<usize>, Vec<usize>);
/// A tensor, a mapped segment, an offset in that, and the part to copy if not the whole.
type Block<'py> = (Bound<'py, View>, Bound<'py, View>, usize, Option<Window>);

/// Checks one block against the bounds of both sides, and adds it to the batch.
fn add(batch: &mut Batch, block: &Block<'_>, to_segment: bool) -> Option<()> {
    let (tensor, segment, offset) = (block.0.get(), block.1.get(), block.2);
    let written = if to_segment { segment } else { tensor };
    let on_host = tensor.device == Device::Cpu && segment.device == Device::Cpu;
    if !on_host || !segment.contiguous || written.readonly || tensor.conj || tensor.neg {
        return None;
    }
    let whole;
    let (start, shape, strides) = match &block.3 {
        Some(part) => part,
        None => {
            let mut packed = vec![tensor.itemsize; tensor.shape.len()];
            for dim in (1..packed.len()).rev() {
                packed[dim - 1] = packed[dim].saturating_mul(tensor.shape[dim]);
            }
            whole = (vec![0; packed.len()], tensor.shape.clone(), packed);
            &whole
        }
    };
    if [start.len(), shape.len(), strides.len()] != [tensor.shape.len(); 3] {
        return None;
    }
    if shape.contains(&0) {
        return Some(());
    }
    let (mut here, mut end) = (tensor.address, offset.checked_add(tensor.itemsize)?);
    for dim in 0..shape.len() {
        if start[dim].checked_add(shape[dim])? > tensor.shape[dim] {
            return None;
        }
        here = here.wrapping_add_signed(start[dim].cast_signed() * tensor.strides[dim]);
        end = end.checked_add((shape[dim] - 1).checked_mul(strides[dim])?)?;
    }
    if end > segment.nbytes {
        return None;
    }
    let strides: Vec<isize> = strides.iter().map(|step| step.cast_signed()).collect();
    let (here, there) = (
        (here, &tensor.strides),
        (segment.address + offset, &strides),
    );
    let (dst, src) = if to_segment {
        (there, here)
    } else {
        (here, there)
    };
    batch.push_strided(dst.0, dst.1, src.0, src.1, shape, tensor.itemsize);
    Some(())
}

/// Copies all blocks as one threaded batch. `fresh` says that the destination is untouched memory.
#[pyfunction]
#[pyo3(signature = (blocks, to_segment, fresh = false))]
fn copy(py: Python<'_>, blocks: Vec<Block<'_>>, to_segment: bool, fresh: bool) -> PyResult<()> {
    let mut batch = Batch::new();
    if fresh {
        batch.keep_in_cache();
    }
    for block in &blocks {
        block.0.get().check(py)?;
        add(&mut batch, block, to_segment).ok_or_else(|| {
            value_error(
                py,
                "A block is not plain host memory within the bounds of both sides.",
            )
        })?;
    }
    // SAFETY: `add` checked each block against two views, which `blocks` keeps pinned. The store
    // never reads and writes one slot of a segment at the same time, so they do not overlap.
    let run = || unsafe { batch.run() };
    if batch.bytes() < RELEASE_GIL_FROM {
        run();
    } else {
        py.detach(run);
    }
    Ok(())
}

#[pyfunction]
fn set_copy_threads(count: usize) {
    ferrule_copy::set_threads(count);
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(create, module)?)?;
    module.add_function(wrap_pyfunction!(commit, module)?)?;
    module.add_function(wrap_pyfunction!(discard, module)?)?;
    module.add_function(wrap_pyfunction!(map_over, module)?)?;
    module.add_function(wrap_pyfunction!(prefault, module)?)?;
    module.add_function(wrap_pyfunction!(prefer_huge_pages, module)?)?;
    module.add_function(wrap_pyfunction!(copy, module)?)?;
    module.add_function(wrap_pyfunction!(set_copy_threads, module)?)
}
