//! One strided copy: simplified, split into tasks, and run.

use std::cmp::Reverse;
use std::ptr::copy_nonoverlapping;

use crate::stream;

/// Shorter runs would leave cache lines half written, which makes streaming slow.
pub const SHORTEST_STREAMED_RUN: usize = 1024;
/// Elements along each side of a tile of a transposition. Both tiles fit the first-level cache.
const TILE: usize = 32;

#[derive(Clone, Copy)]
struct Dim {
    len: usize,
    dst: isize,
    src: isize,
}

/// `run` contiguous bytes at each index of `dims`, outermost first.
#[derive(Clone)]
pub struct Block {
    dst: usize,
    src: usize,
    run: usize,
    dims: Vec<Dim>,
}

impl Block {
    fn contiguous(dst: usize, src: usize, run: usize) -> Self {
        Self {
            dst,
            src,
            run,
            dims: Vec::new(),
        }
    }

    pub fn strided(
        (dst, dst_strides): (usize, &[isize]),
        (src, src_strides): (usize, &[isize]),
        shape: &[usize],
        item_size: usize,
    ) -> Self {
        assert!(
            dst_strides.len() == shape.len() && src_strides.len() == shape.len(),
            "a strided copy needs one stride for each dimension"
        );
        let mut given: Vec<Dim> = (0..shape.len())
            .map(|i| Dim {
                len: shape[i],
                dst: dst_strides[i],
                src: src_strides[i],
            })
            .filter(|dim| dim.len != 1)
            .collect();
        given.sort_by_key(|dim| dim.dst.unsigned_abs());
        let mut block = Self::contiguous(dst, src, item_size);
        for dim in given {
            match block.dims.last_mut() {
                None if dim.dst == block.run as isize && dim.src == dim.dst => block.run *= dim.len,
                Some(inner)
                    if dim.dst == inner.dst * inner.len as isize
                        && dim.src == inner.src * inner.len as isize =>
                {
                    inner.len *= dim.len;
                }
                _ => block.dims.push(dim),
            }
        }
        block.dims.reverse();
        // The last dimension is the densest in `dst`. Put the densest in `src` next to it, so
        // that a transposition is tiled over those two.
        if let Some((_, outer)) = block.dims.split_last_mut() {
            outer.sort_by_key(|dim| Reverse(dim.src.unsigned_abs()));
        }
        block
    }

    pub fn bytes(&self) -> usize {
        self.dims.iter().map(|dim| dim.len).product::<usize>() * self.run
    }

    /// Appends blocks of at most `limit` bytes that together do the same copy.
    pub fn cut(mut self, limit: usize, out: &mut Vec<Block>) {
        let bytes = self.bytes();
        if bytes <= limit {
            return out.push(self);
        }
        let Some(&outer) = self.dims.first() else {
            let piece = |at| Self::contiguous(self.dst + at, self.src + at, limit.min(bytes - at));
            return out.extend((0..bytes).step_by(limit).map(piece));
        };
        let step = (limit / (bytes / outer.len)).max(1);
        if step == 1 {
            self.dims.remove(0);
        }
        for at in (0..outer.len).step_by(step) {
            let mut piece = self.clone();
            (piece.dst, piece.src) = outer.advance(self.dst, self.src, at);
            if step > 1 {
                piece.dims[0].len = step.min(outer.len - at);
            }
            piece.cut(limit, out);
        }
    }

    /// # Safety
    /// See [`crate::Batch::run`].
    pub unsafe fn copy(&self, streaming: bool) {
        let streaming = streaming && self.run >= SHORTEST_STREAMED_RUN;
        let each = |dst: usize, src: usize, len: usize| {
            // SAFETY: `walk` yields only the runs of this block, which the caller vouches for.
            unsafe { copy_nonoverlapping(src as *const u8, dst as *mut u8, len) }
        };
        let (dims, dst, src) = (&self.dims[..], self.dst, self.src);
        // A constant length compiles to one load and one store.
        match self.run {
            1 => walk(dims, dst, src, &|dst, src| each(dst, src, 1)),
            2 => walk(dims, dst, src, &|dst, src| each(dst, src, 2)),
            4 => walk(dims, dst, src, &|dst, src| each(dst, src, 4)),
            8 => walk(dims, dst, src, &|dst, src| each(dst, src, 8)),
            len if streaming => walk(dims, dst, src, &|dst, src| {
                // SAFETY: as for `each`.
                unsafe { stream::copy(dst as *mut u8, src as *const u8, len) }
            }),
            len => walk(dims, dst, src, &|dst, src| each(dst, src, len)),
        }
    }
}

impl Dim {
    fn advance(&self, dst: usize, src: usize, steps: usize) -> (usize, usize) {
        let steps = steps as isize;
        (
            dst.wrapping_add_signed(self.dst * steps),
            src.wrapping_add_signed(self.src * steps),
        )
    }
}

fn walk(dims: &[Dim], dst: usize, src: usize, visit: &impl Fn(usize, usize)) {
    let line = |dim: &Dim, (dst, src), range: std::ops::Range<usize>| {
        range
            .map(|i| dim.advance(dst, src, i))
            .for_each(|(dst, src)| visit(dst, src));
    };
    match dims {
        [] => visit(dst, src),
        [only] => line(only, (dst, src), 0..only.len),
        [rows, columns] if rows.src.unsigned_abs() < columns.src.unsigned_abs() => {
            for top in (0..rows.len).step_by(TILE) {
                for left in (0..columns.len).step_by(TILE) {
                    for row in top..rows.len.min(top + TILE) {
                        let start = rows.advance(dst, src, row);
                        line(columns, start, left..columns.len.min(left + TILE));
                    }
                }
            }
        }
        [outer, inner @ ..] => {
            for i in 0..outer.len {
                let (dst, src) = outer.advance(dst, src, i);
                walk(inner, dst, src, visit);
            }
        }
    }
}
