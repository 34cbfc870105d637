//! A strided block within some memory, read as if it were packed.

use std::ops::Range;

pub struct Block<'a> {
    /// From the block's first byte to its last.
    memory: &'a [u8],
    /// The bytes that lie side by side.
    run: usize,
    /// The count and the stride of each dimension around a run, innermost first.
    outer: Vec<(usize, usize)>,
    len: usize,
}

impl<'a> Block<'a> {
    /// Runs of `run` bytes from `offset` on, repeated along `outer`, which has a count and a stride
    /// for each dimension, outermost first. `None` if that is empty, or leaves `memory`.
    pub fn new(
        memory: &'a [u8],
        offset: usize,
        run: usize,
        outer: &[(usize, usize)],
    ) -> Option<Self> {
        let (mut len, mut end) = (run, offset.checked_add(run)?);
        for &(count, stride) in outer {
            len = len.checked_mul(count)?;
            end = end.checked_add(count.checked_sub(1)?.checked_mul(stride)?)?;
        }
        let memory = memory.get(offset..end).filter(|_| run > 0)?;
        let outer = outer.iter().rev().copied().collect();
        Some(Self {
            memory,
            run,
            outer,
            len,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Where the packed block's byte `at` lies, and how many lie side by side from there.
    fn locate(&self, at: usize) -> (usize, usize) {
        let (mut index, mut offset) = (at / self.run, at % self.run);
        let left = self.run - offset;
        for &(count, stride) in &self.outer {
            offset += index % count * stride;
            index /= count;
        }
        (offset, left)
    }

    /// These bytes of the packed block. They are gathered in `scratch` unless they lie in one run.
    pub(crate) fn read<'b>(&'b self, range: Range<usize>, scratch: &'b mut Vec<u8>) -> &'b [u8] {
        scratch.clear();
        while scratch.len() < range.len() {
            let (offset, left) = self.locate(range.start + scratch.len());
            let piece = &self.memory[offset..offset + left.min(range.len() - scratch.len())];
            if piece.len() == range.len() {
                return piece;
            }
            scratch.extend_from_slice(piece);
        }
        scratch
    }
}
