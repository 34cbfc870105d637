//! `ferrule._native.delta`: finding and applying the changes between two versions.
//!
//! Each call shares its blocks between the copy threads, without the GIL.

use std::sync::OnceLock;

use ferrule_delta::Block;
use ferrule_torch_bridge::errors::value_error;
use ferrule_torch_bridge::{Device, View};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

/// Some memory, and the arguments of `Block::new`.
type Source<'py> = (Bound<'py, View>, usize, usize, Vec<(usize, usize)>);
/// Some memory, an offset and a length in it, the size of an element, and a delta.
type Patch<'py> = (Bound<'py, View>, usize, usize, usize, Bound<'py, PyBytes>);

fn out_of_bounds(py: Python<'_>) -> PyErr {
    value_error(py, "A block is not plain host memory within its bounds.")
}

fn check(view: &Bound<'_, View>) -> PyResult<()> {
    let (py, view) = (view.py(), view.get());
    view.check(py)?;
    let is_plain = view.device == Device::Cpu && view.contiguous && view.nbytes > 0;
    is_plain.then_some(()).ok_or_else(|| out_of_bounds(py))
}

fn block<'a>((view, offset, run, outer): &'a Source<'_>) -> PyResult<Block<'a>> {
    check(view)?;
    let (address, len) = (view.get().address, view.get().nbytes);
    // SAFETY: the view pins this contiguous host memory. Only the block's bytes are read, and
    // the store writes to none of a version that is held.
    let memory = unsafe { std::slice::from_raw_parts(address as *const u8, len) };
    Block::new(memory, *offset, *run, outer).ok_or_else(|| out_of_bounds(view.py()))
}

fn in_parallel<T: Send + Sync>(
    py: Python<'_>,
    count: usize,
    work: impl Fn(usize) -> T + Sync,
) -> impl Iterator<Item = T> {
    let results: Vec<OnceLock<T>> = (0..count).map(|_| OnceLock::new()).collect();
    py.detach(|| {
        ferrule_copy::parallel_for(count, |index| {
            results[index].get_or_init(|| work(index));
        });
    });
    results.into_iter().filter_map(OnceLock::into_inner)
}

/// For each old block, new block and size of an element: the checksum, and the delta if any.
#[pyfunction]
fn find<'py>(
    py: Python<'py>,
    pairs: Vec<(Option<Source<'py>>, Source<'py>, usize)>,
) -> PyResult<Vec<(u64, Option<Bound<'py, PyBytes>>)>> {
    let mut blocks = Vec::new();
    for (old, new, itemsize) in &pairs {
        blocks.push((old.as_ref().map(block).transpose()?, block(new)?, *itemsize));
    }
    let found = in_parallel(py, blocks.len(), |index| {
        let (old, new, itemsize) = &blocks[index];
        ferrule_delta::find(old.as_ref(), new, *itemsize)
    });
    let bytes = |delta: Vec<u8>| PyBytes::new(py, &delta);
    Ok(found.map(|f| (f.checksum, f.delta.map(bytes))).collect())
}

/// Applies each delta, and gives each range's checksum, or `None` for a malformed delta.
#[pyfunction]
fn apply(py: Python<'_>, patches: Vec<Patch<'_>>) -> PyResult<Vec<Option<u64>>> {
    let mut ranges = Vec::new();
    for (view, offset, len, itemsize, delta) in &patches {
        check(view)?;
        let view = view.get();
        if view.readonly || offset.checked_add(*len).is_none_or(|end| end > view.nbytes) {
            return Err(out_of_bounds(py));
        }
        ranges.push((view.address + offset, *len, *itemsize, delta.as_bytes()));
    }
    let mut sorted: Vec<_> = ranges.iter().map(|range| (range.0, range.1)).collect();
    sorted.sort_unstable();
    if sorted.windows(2).any(|two| two[0].0 + two[0].1 > two[1].0) {
        return Err(value_error(py, "Two ranges overlap."));
    }
    let checksums = in_parallel(py, ranges.len(), |index| {
        let (address, len, itemsize, delta) = ranges[index];
        // SAFETY: the range lies in writable memory that `patches` keeps pinned, it overlaps no
        // other, and each index comes once.
        let packed = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len) };
        ferrule_delta::apply(packed, delta, itemsize)
    });
    Ok(checksums.collect())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(find, module)?)?;
    module.add_function(wrap_pyfunction!(apply, module)?)
}
