//! One transfer: a window of chunks in flight, spread round-robin over one or more connections.

#![forbid(unsafe_code)]

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrule_zmq_sys::Message;

use super::connection::Connection;
use super::link::Reply;
use super::wire::{self, Range, Request};
use super::zero_copy::{Destination, lend};
use crate::chunks::{Chunker, Piece};
use crate::{Context, Item, Result};

/// With `WINDOW`, this bounds a connection's memory. Over loopback, chunks of 256 KiB or a window
/// of 2 were 10 to 40% slower than these, which keep pace with a raw stream.
pub const CHUNK: usize = wire::MAX_PAYLOAD;
/// The chunks in flight on one connection.
const WINDOW: usize = 8;

struct InFlight {
    connection: usize,
    pieces: Vec<Piece>,
    writes: bool,
    sent: Instant,
}

impl InFlight {
    /// Where a reply of `len` bytes may go as it arrives, if it answers one large read.
    fn destination(&self, items: &[Item], len: usize) -> Option<Destination> {
        let [piece] = self.pieces[..] else {
            return None;
        };
        let item = &items[piece.item];
        if item.is_write() || piece.len != len {
            return None;
        }
        Destination::new(item.local(), item.local_layout(), piece.start, len, ())
    }
}

pub struct Exchange {
    connections: Vec<Connection>,
    chunker: Chunker,
    in_flight: VecDeque<InFlight>,
    sent: usize,
    /// Each frame that points into the caller's memory holds a clone.
    loans: Arc<()>,
}

pub fn range(item: &Item, start: usize, len: usize) -> Range<'_> {
    Range {
        write: item.is_write(),
        key: item.remote().key,
        layout: Cow::Borrowed(item.remote_layout()),
        start,
        len,
    }
}

impl Exchange {
    pub fn new(connections: Vec<Connection>) -> Self {
        Self {
            connections,
            chunker: Chunker::default(),
            in_flight: VecDeque::new(),
            sent: 0,
            loans: Arc::default(),
        }
    }

    pub fn finish(mut self, items: &[Item], context: &Context) -> Result<()> {
        loop {
            self.fill_window(items)?;
            let Some(oldest) = self.in_flight.front() else {
                return Ok(());
            };
            let place = |len| oldest.destination(items, len);
            let reply = self.connections[oldest.connection].reply(context, &place)?;
            self.accept(items, reply)?;
        }
    }

    /// Sends a transfer of one chunk, and says whether it was done within a millisecond.
    pub fn try_finish(&mut self, items: &[Item]) -> Result<bool> {
        self.fill_window(items)?;
        let place = |len| self.in_flight[0].destination(items, len);
        let bytes = items.iter().map(Item::len).sum();
        match self.connections[0].reply_soon(bytes, &place)? {
            Some(reply) => self.accept(items, reply).map(|()| true),
            None => Ok(false),
        }
    }

    fn fill_window(&mut self, items: &[Item]) -> Result<()> {
        while self.in_flight.len() < WINDOW * self.connections.len()
            && let Some(pieces) = self.chunker.next(items, CHUNK)
        {
            let ranges = pieces
                .iter()
                .map(|piece| range(&items[piece.item], piece.start, piece.len));
            let request = Request::Move(ranges.collect());
            let payload = self.payload(items, &pieces)?;
            let connection = self.sent % self.connections.len();
            let writes = !payload.is_empty();
            self.sent += 1;
            self.in_flight.push_back(InFlight {
                connection,
                pieces,
                writes,
                sent: Instant::now(),
            });
            self.connections[connection].send(&request, payload)?;
        }
        Ok(())
    }

    fn payload(&self, items: &[Item], pieces: &[Piece]) -> Result<Message> {
        if let [piece] = pieces
            && let item = &items[piece.item]
            && item.is_write()
            && let Some(frame) = lend(
                item.local(),
                item.local_layout(),
                piece.start,
                piece.len,
                self.loans.clone(),
            )?
        {
            return Ok(frame);
        }
        let writes = || pieces.iter().filter(|piece| items[piece.item].is_write());
        let mut packed = vec![0; writes().map(|piece| piece.len).sum()];
        let mut filled = 0;
        for piece in writes() {
            items[piece.item].gather(piece.start, &mut packed[filled..][..piece.len])?;
            filled += piece.len;
        }
        Ok(Message::owning(packed)?)
    }

    /// Takes the reply to the oldest chunk.
    fn accept(&mut self, items: &[Item], reply: Result<Reply>) -> Result<()> {
        let chunk = self.in_flight.pop_front().expect("a reply was awaited");
        if self.sent == 1 {
            self.connections[0]
                .spin
                .note_round_trip(chunk.sent.elapsed());
        }
        let Reply {
            payload: reply,
            placed: false,
        } = reply?
        else {
            return Ok(());
        };
        let reads = || {
            chunk
                .pieces
                .iter()
                .filter(|piece| !items[piece.item].is_write())
        };
        if reply.len() != reads().map(|piece| piece.len).sum() {
            return Err(wire::malformed());
        }
        let mut taken = 0;
        for piece in reads() {
            items[piece.item].scatter(piece.start, &reply[taken..][..piece.len])?;
            taken += piece.len;
        }
        Ok(())
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        for (index, connection) in self.connections.drain(..).enumerate() {
            let unanswered = || {
                self.in_flight
                    .iter()
                    .filter(|chunk| chunk.connection == index)
            };
            if unanswered().any(|chunk| chunk.writes) {
                connection.abandon();
            } else if unanswered().next().is_none() {
                connection.release();
            }
        }
        // libzmq closes in the background, but waits for no peer. Until it has let go of every
        // frame, it may still read the caller's memory (invariant 3).
        while Arc::get_mut(&mut self.loans).is_none() {
            std::thread::sleep(Duration::from_micros(50));
        }
    }
}
