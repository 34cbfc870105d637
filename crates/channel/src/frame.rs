//! The wire format: a header, then each part behind its length. Integers are little-endian.

use std::io;
use std::sync::Arc;

use crate::pool::{BufferPool, allocate};

const HEADER_LEN: usize = 17;
const LENGTH_LEN: usize = 8;
/// Senders enforce the user's limit. These only bound what a corrupt stream can allocate.
const MAX_PARTS: u32 = 1 << 26;
const MAX_PART_LEN: u64 = 1 << 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// A message for an inbox. With an id other than 0 it wants a reply.
    Request = 1,
    Reply = 2,
    /// A reply that carries an error.
    Raised = 3,
    /// The inbox has closed, or the peer refuses us. The payload says why.
    Bye = 4,
    Heartbeat = 5,
    /// Never on the wire: the connection broke. The payload says how.
    Lost = 6,
    /// Never on the wire: a connection with heartbeats has arrived.
    Joined = 7,
    /// The connection could not be made, though the peer may well be running: it holds another
    /// key, say, or one side is out of descriptors. The payload says why.
    Refused = 8,
    /// Never on the wire: stands for one frame that there was no memory for. The payload says so.
    Dropped = 9,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    pub rank: u32,
    pub id: u64,
}

impl Header {
    pub const fn of(kind: Kind) -> Self {
        Self {
            kind,
            rank: 0,
            id: 0,
        }
    }

    /// Hands `write` the frame's bytes in order, without joining them.
    pub fn encode(self, parts: &[&[u8]], mut write: impl FnMut(&[u8])) {
        let mut fixed = [0; HEADER_LEN];
        fixed[0] = self.kind as u8;
        fixed[1..5].copy_from_slice(&self.rank.to_le_bytes());
        fixed[5..13].copy_from_slice(&self.id.to_le_bytes());
        fixed[13..].copy_from_slice(&(parts.len() as u32).to_le_bytes());
        write(&fixed);
        for part in parts {
            write(&(part.len() as u64).to_le_bytes());
            write(part);
        }
    }
}

/// By convention the parts are a routing head, a payload, and then out-of-band buffers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub header: Header,
    pub parts: Vec<Vec<u8>>,
}

impl Frame {
    pub(crate) fn notice(kind: Kind, text: &str) -> Self {
        Self {
            header: Header::of(kind),
            parts: vec![Vec::new(), text.into()],
        }
    }
}

/// Turns a byte stream, cut anywhere, back into frames.
#[derive(Default)]
pub struct Decoder {
    field: Vec<u8>,
    frame: Option<Frame>,
    parts_left: u32,
    /// Bytes that the last part of `frame` still lacks.
    missing: usize,
    /// The length of a part that could not be allocated. The rest of `frame` is then skipped.
    too_large: Option<u64>,
    pool: Option<Arc<BufferPool>>,
}

fn corrupt(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the peer sent {what}"))
}

fn number(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .rev()
        .fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

impl Decoder {
    pub(crate) fn reusing(pool: Arc<BufferPool>) -> Self {
        Self {
            pool: Some(pool),
            ..Self::default()
        }
    }

    pub fn feed(&mut self, mut bytes: &[u8], emit: &mut impl FnMut(Frame)) -> io::Result<()> {
        while !bytes.is_empty() {
            let taken;
            if let Some((part, missing)) = self.open_part() {
                taken = missing.min(bytes.len());
                part.extend_from_slice(&bytes[..taken]);
                self.missing -= taken;
            } else if self.missing > 0 {
                taken = self.missing.min(bytes.len());
                self.missing -= taken;
            } else {
                let width = if self.frame.is_some() {
                    LENGTH_LEN
                } else {
                    HEADER_LEN
                };
                taken = (width - self.field.len()).min(bytes.len());
                self.field.extend_from_slice(&bytes[..taken]);
                if self.field.len() == width {
                    self.take_field()?;
                }
            }
            bytes = &bytes[taken..];
            self.finish(emit);
        }
        Ok(())
    }

    /// The part being filled and what it lacks, so that a reader can skip its own buffer.
    pub(crate) fn open_part(&mut self) -> Option<(&mut Vec<u8>, usize)> {
        let part = self.frame.as_mut()?.parts.last_mut()?;
        (self.missing > 0).then_some((part, self.missing))
    }

    /// Records that `count` bytes were appended to the open part.
    pub(crate) fn filled(&mut self, count: usize, emit: &mut impl FnMut(Frame)) {
        self.missing -= count;
        self.finish(emit);
    }

    fn finish(&mut self, emit: &mut impl FnMut(Frame)) {
        if self.parts_left == 0
            && self.missing == 0
            && let Some(mut frame) = self.frame.take()
        {
            if let Some(len) = self.too_large.take() {
                let text = format!("there is no memory to receive a message of {len} bytes");
                frame.header.kind = Kind::Dropped;
                frame.parts = vec![Vec::new(), text.into()];
            }
            emit(frame);
        }
    }

    fn take_field(&mut self) -> io::Result<()> {
        let field = &self.field;
        if let Some(frame) = &mut self.frame {
            let len = number(field);
            if len > MAX_PART_LEN {
                return Err(corrupt("a part of impossible length"));
            }
            let part = match &self.pool {
                _ if self.too_large.is_some() => None,
                Some(pool) => pool.take(len as usize),
                None => allocate(len as usize),
            };
            if let Some(part) = part {
                frame.parts.push(part);
            } else {
                // With no part open, `feed` counts the bytes off and keeps none.
                frame.parts.clear();
                self.too_large.get_or_insert(len);
            }
            self.missing = len as usize;
            self.parts_left -= 1;
        } else {
            let kind = [
                Kind::Request,
                Kind::Reply,
                Kind::Raised,
                Kind::Bye,
                Kind::Heartbeat,
                Kind::Refused,
            ]
            .into_iter()
            .find(|&kind| kind as u8 == field[0])
            .ok_or_else(|| corrupt("an unknown kind of frame"))?;
            self.parts_left = number(&field[13..]) as u32;
            if self.parts_left > MAX_PARTS {
                return Err(corrupt("an impossible number of parts"));
            }
            let header = Header {
                kind,
                rank: number(&field[1..5]) as u32,
                id: number(&field[5..13]),
            };
            self.frame = Some(Frame {
                header,
                parts: Vec::with_capacity(2),
            });
        }
        self.field.clear();
        Ok(())
    }
}
