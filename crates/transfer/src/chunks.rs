//! Cuts a list of items into chunks of bounded size, joining small items and splitting large ones.

#![forbid(unsafe_code)]

use crate::Item;

pub const MAX_PIECES: usize = 1024;

/// Positions `start..start + len` of one item.
#[derive(Clone, Copy)]
pub struct Piece {
    pub item: usize,
    pub start: usize,
    pub len: usize,
}

#[derive(Default)]
pub struct Chunker {
    item: usize,
    start: usize,
}

impl Chunker {
    pub fn next(&mut self, items: &[Item], mut room: usize) -> Option<Vec<Piece>> {
        let mut pieces = Vec::new();
        while self.item < items.len() && room > 0 && pieces.len() < MAX_PIECES {
            let left = items[self.item].len() - self.start;
            // An item that fills chunks of its own starts one, so that those can be lent whole.
            if left > room && !pieces.is_empty() {
                break;
            }
            let len = left.min(room);
            pieces.push(Piece {
                item: self.item,
                start: self.start,
                len,
            });
            room -= len;
            self.start += len;
            if len == left {
                (self.item, self.start) = (self.item + 1, 0);
            }
        }
        (!pieces.is_empty()).then_some(pieces)
    }
}

/// Whether the items are few and small enough to move on the caller's thread.
pub fn is_small(items: &[Item], bytes: usize) -> bool {
    items.len() <= 64
        && items
            .iter()
            .all(|item| item.local().device().is_none() && item.len() <= bytes)
        && items.iter().map(Item::len).sum::<usize>() <= bytes
}
