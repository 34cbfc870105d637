//! Arithmetic on shapes and byte strides.

/// The bytes that the elements would take side by side, unless that overflows.
pub fn packed_size(shape: &[usize], itemsize: usize) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    let size = shape.iter().try_fold(itemsize, |n, &d| n.checked_mul(d))?;
    isize::try_from(size).is_ok().then_some(size)
}

/// From the lowest byte of a non-empty block to one past its highest.
pub fn extent(shape: &[usize], strides: &[isize], itemsize: usize) -> usize {
    shape.iter().zip(strides).fold(itemsize, |end, (&n, step)| {
        end.saturating_add((n - 1).saturating_mul(step.unsigned_abs()))
    })
}

pub fn is_contiguous(shape: &[usize], strides: &[isize], itemsize: usize) -> bool {
    if shape.contains(&0) {
        return true;
    }
    let mut expected = itemsize;
    for (&n, &step) in shape.iter().zip(strides).rev() {
        if n != 1 && usize::try_from(step) != Ok(expected) {
            return false;
        }
        expected *= n;
    }
    true
}

/// False only when no two elements share a byte: each axis steps over all the finer ones.
/// Whatever slicing and transposing make of a dense block passes.
pub fn may_overlap(shape: &[usize], strides: &[isize], itemsize: usize) -> bool {
    let axes = shape.iter().zip(strides).filter(|(n, _)| **n > 1);
    let mut axes: Vec<_> = axes.map(|(&n, step)| (step.unsigned_abs(), n)).collect();
    axes.sort_unstable();
    let mut covered = itemsize;
    axes.into_iter().any(|(step, n)| {
        let overlaps = step < covered;
        covered = covered.saturating_add(step.saturating_mul(n - 1));
        overlaps
    })
}
