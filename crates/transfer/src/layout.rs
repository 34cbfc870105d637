//! Strided blocks of bytes.

#![forbid(unsafe_code)]

use crate::{Error, Kind, Result};

/// Where the bytes of a block lie within some memory: equal runs, visited in row-major order.
/// Positions in that order are what a transfer counts, so any two layouts of one length pair up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    offset: usize,
    run: usize,
    /// Count and stride, outermost first. No count is below 2.
    dims: Vec<(usize, isize)>,
    len: usize,
    /// The first offset touched, and the one after the last.
    extent: (i128, i128),
}

impl Layout {
    pub const MAX_DIMS: usize = 64;

    pub fn contiguous(offset: usize, len: usize) -> Self {
        let extent = (offset as i128, offset as i128 + len as i128);
        Self {
            offset,
            run: len,
            dims: Vec::new(),
            len,
            extent,
        }
    }

    /// `strides` are in bytes, and may be zero or negative.
    pub fn strided(
        offset: usize,
        shape: &[usize],
        strides: &[isize],
        itemsize: usize,
    ) -> Result<Self> {
        let refuse = |why| {
            Error::new(
                Kind::Range,
                format!("A block of shape {shape:?} and strides {strides:?} {why}."),
            )
        };
        if shape.len() != strides.len() {
            return Err(refuse("needs one stride for each dimension"));
        }
        if itemsize == 0 || shape.contains(&0) {
            return Ok(Self::contiguous(offset, 0));
        }
        // This bound also keeps the sums below within an i128, and the dimensions under MAX_DIMS.
        let len = shape
            .iter()
            .try_fold(itemsize, |len, count| len.checked_mul(*count));
        let len = len
            .filter(|len| *len <= isize::MAX as usize)
            .ok_or_else(|| refuse("is too large"))?;
        let mut layout = Self {
            len,
            ..Self::contiguous(offset, itemsize)
        };
        for (&count, &stride) in shape
            .iter()
            .zip(strides)
            .rev()
            .filter(|(count, _)| **count > 1)
        {
            let reach = (count - 1) as i128 * stride as i128;
            layout.extent.0 += reach.min(0);
            layout.extent.1 += reach.max(0);
            match layout.dims.last_mut() {
                None if stride == layout.run as isize => layout.run *= count,
                Some((inner, step)) if step.checked_mul(*inner as isize) == Some(stride) => {
                    *inner *= count
                }
                _ => layout.dims.push((count, stride)),
            }
        }
        layout.dims.reverse();
        Ok(layout)
    }

    /// The same block in the smallest memory that holds it: how far that memory starts before
    /// the old offset 0, its size, and the block's layout within it.
    pub fn tightened(mut self) -> (usize, usize, Self) {
        let before = (-self.extent.0).max(0);
        self.offset += before as usize;
        self.extent = (self.extent.0 + before, self.extent.1 + before);
        (before as usize, self.extent.1 as usize, self)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The offset of the first byte in order.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The bytes in each contiguous run.
    pub fn run(&self) -> usize {
        self.run
    }

    pub fn dims(&self) -> &[(usize, isize)] {
        &self.dims
    }

    pub fn is_contiguous(&self) -> bool {
        self.dims.is_empty()
    }

    /// Refuses a block that leaves memory of `size` bytes (invariant 5).
    pub fn check_within(&self, size: usize) -> Result<()> {
        let (first, end) = self.extent;
        if first >= 0 && end <= size as i128 {
            return Ok(());
        }
        Err(Error::new(
            Kind::Range,
            format!(
                "Bytes {first} to {end} are outside the buffer, which has {size}. Offsets and \
                 strides count bytes, and a transfer moves the whole of its dst or src."
            ),
        ))
    }

    /// The offset and size of each run that holds positions `start..start + len`.
    pub fn runs(&self, start: usize, len: usize) -> Runs<'_> {
        assert!(start <= self.len && len <= self.len - start);
        let mut runs = Runs {
            layout: self,
            index: vec![0; self.dims.len()],
            base: self.offset,
            skip: 0,
            left: len,
        };
        if len > 0 {
            runs.skip = start % self.run;
            let mut rest = start / self.run;
            for (index, &(count, stride)) in runs.index.iter_mut().zip(&self.dims).rev() {
                (*index, rest) = (rest % count, rest / count);
                runs.base = runs
                    .base
                    .wrapping_add_signed(stride.wrapping_mul(*index as isize));
            }
        }
        runs
    }
}

pub struct Runs<'a> {
    layout: &'a Layout,
    index: Vec<usize>,
    base: usize,
    skip: usize,
    left: usize,
}

impl Iterator for Runs<'_> {
    type Item = (usize, usize);

    #[inline]
    fn next(&mut self) -> Option<(usize, usize)> {
        if self.left == 0 {
            return None;
        }
        let run = (
            self.base + self.skip,
            self.left.min(self.layout.run - self.skip),
        );
        self.left -= run.1;
        self.skip = 0;
        for (index, &(count, stride)) in self.index.iter_mut().zip(&self.layout.dims).rev() {
            *index += 1;
            if *index < count {
                self.base = self.base.wrapping_add_signed(stride);
                break;
            }
            *index = 0;
            self.base = self
                .base
                .wrapping_add_signed(stride.wrapping_mul(1 - count as isize));
        }
        Some(run)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dense_dimensions_merge() {
        let layout = Layout::strided(8, &[2, 1, 3, 4], &[48, 7, 16, 4], 4).unwrap();
        assert_eq!(layout, Layout::contiguous(8, 96));
    }

    #[test]
    fn every_window_matches_plain_indexing() {
        let layout = Layout::strided(100, &[3, 2, 2], &[-30, 7, 2], 2).unwrap();
        let all: Vec<usize> = (0..24)
            .map(|at| 100 - 30 * (at / 8) + 7 * (at / 4 % 2) + at % 4)
            .collect();
        for start in 0..=24 {
            for len in 0..=24 - start {
                let seen: Vec<_> = layout
                    .runs(start, len)
                    .flat_map(|(at, n)| at..at + n)
                    .collect();
                assert_eq!(seen, all[start..start + len]);
            }
        }
    }

    #[test]
    fn no_sum_wraps_into_range() {
        assert!(Layout::contiguous(usize::MAX, 2).check_within(10).is_err());
        for stride in [isize::MAX, isize::MIN, -1] {
            assert!(
                Layout::strided(0, &[3], &[stride], 1)
                    .unwrap()
                    .check_within(10)
                    .is_err()
            );
        }
        assert!(Layout::strided(0, &[1 << 32, 1 << 32], &[0, 0], 1).is_err());
    }
}
