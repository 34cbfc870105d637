//! The owner's handling of requests. Every field of a request is checked before it is used.

#![forbid(unsafe_code)]

use std::collections::{HashSet, VecDeque};
use std::sync::{PoisonError, RwLock};

use ferrule_zmq_sys::Message;

use super::wire::{self, Range, Request};
use super::zero_copy::{Destination, LARGE, lend};
use crate::{Error, Result, events, registry};

const ABANDONED_KEPT: usize = 1 << 16;

#[derive(Default)]
pub struct Handler {
    abandoned: HashSet<u64>,
    abandoned_order: VecDeque<u64>,
}

impl Handler {
    /// The two frames of the reply to a request.
    pub fn answer(&mut self, header: &[u8], payload: &[u8]) -> (Vec<u8>, Message) {
        match Error::catch(|| self.handle(header, payload)) {
            Ok(reply) => (Vec::new(), reply),
            Err(error) => (wire::encode_error(&error), Message::empty()),
        }
    }

    pub fn handle(&mut self, header: &[u8], payload: &[u8]) -> Result<Message> {
        let (connection, request) = Request::decode(header)?;
        if self.abandoned.contains(&connection) {
            return Ok(Message::empty());
        }
        let reply = match request {
            Request::Move(ranges) => return move_ranges(&ranges, payload),
            Request::Drop(key) => {
                let done = registry::try_drop(&key)?;
                if done {
                    events::post(events::WAKE);
                }
                vec![done.into()]
            }
            Request::Call(key, service) => {
                let region = registry::lease(&key)?;
                registry::service(service)?.call(&region, payload)?
            }
            Request::Abandon(other) => {
                if self.abandoned.insert(other) {
                    self.abandoned_order.push_back(other);
                }
                if self.abandoned.len() > ABANDONED_KEPT
                    && let Some(oldest) = self.abandoned_order.pop_front()
                {
                    self.abandoned.remove(&oldest);
                }
                Vec::new()
            }
        };
        Ok(Message::owning(reply)?)
    }
}

/// Where a request's payload of `len` bytes may go as it arrives, if it is one large, valid write.
///
/// While the destination lives, neither a drop nor an `Abandon` can end, so it is kept for one read
/// that does not block. If one of those comes between reads, `handle` refuses the rest.
pub fn destination<'a>(
    handler: &'a RwLock<Handler>,
    header: &[u8],
    len: usize,
) -> Option<impl AsMut<[u8]> + use<'a>> {
    if len < LARGE {
        return None;
    }
    let Ok((connection, Request::Move(ranges))) = Request::decode(header) else {
        return None;
    };
    let handler = handler.read().unwrap_or_else(PoisonError::into_inner);
    let [range] = &ranges[..] else { return None };
    if !range.write || range.len != len || handler.abandoned.contains(&connection) {
        return None;
    }
    let region = registry::lease(&range.key).ok()?;
    region.admit(&range.layout, true).ok()?;
    let keep = (region.clone(), handler);
    Destination::new(region.memory(), &range.layout, range.start, len, keep)
}

/// Checks every range before it moves any (invariant 5).
fn move_ranges(ranges: &[Range], mut payload: &[u8]) -> Result<Message> {
    let mut regions = Vec::with_capacity(ranges.len());
    for range in ranges {
        let region = registry::lease(&range.key)?;
        region.admit(&range.layout, range.write)?;
        regions.push(region);
    }
    let total = |write| {
        ranges
            .iter()
            .filter(|range| range.write == write)
            .map(|range| range.len)
            .sum()
    };
    if payload.len() != total(true) {
        return Err(wire::malformed());
    }
    if let ([range], [region]) = (ranges, &regions[..])
        && !range.write
        // The frame holds the lease until its last byte is in the kernel (invariant 4).
        && let Some(frame) =
            lend(region.memory(), &range.layout, range.start, range.len, region.clone())?
    {
        return Ok(frame);
    }
    let mut reply = vec![0; total(false)];
    let mut filled = 0;
    for (range, region) in ranges.iter().zip(&regions) {
        if range.write {
            let bytes;
            (bytes, payload) = payload.split_at(range.len);
            region.memory().scatter(&range.layout, range.start, bytes)?;
        } else {
            region.memory().gather(
                &range.layout,
                range.start,
                &mut reply[filled..][..range.len],
            )?;
            filled += range.len;
        }
    }
    Ok(Message::owning(reply)?)
}
