//! Requests and replies. Each is two frames: a header, and the packed bytes that it moves.
//!
//! A reply's header is empty for success, or an error's kind and message.

#![forbid(unsafe_code)]

use std::borrow::Cow;

use crate::chunks::MAX_PIECES;
use crate::{Error, Key, Kind, Layout, Result};

const VERSION: u8 = 1;
/// The most bytes that one request may move.
pub const MAX_PAYLOAD: usize = 1 << 20;
/// Has room for `MAX_PIECES` ranges of `MAX_DIMS` dimensions, and for CURVE's overhead.
pub const MAX_FRAME: usize = 2 << 20;

#[derive(Clone)]
pub struct Range<'a> {
    pub write: bool,
    pub key: Key,
    pub layout: Cow<'a, Layout>,
    pub start: usize,
    pub len: usize,
}

pub enum Request<'a> {
    /// The payload holds the writes in order, and the reply's the reads.
    Move(Vec<Range<'a>>),
    /// The reply's payload is one byte: whether the drop is complete.
    Drop(Key),
    /// The payloads belong to the named service.
    Call(Key, &'a str),
    /// Whatever still arrives from this connection is to be ignored.
    Abandon(u64),
}

impl<'a> Request<'a> {
    pub fn encode(&self, connection: u64) -> Vec<u8> {
        let mut out = Vec::with_capacity(64);
        out.push(VERSION);
        out.extend(connection.to_le_bytes());
        match self {
            Self::Move(ranges) => {
                out.push(0);
                for range in ranges {
                    let layout = &range.layout;
                    out.extend([u8::from(range.write), layout.dims().len() as u8]);
                    out.extend(range.key.0);
                    let dims = layout
                        .dims()
                        .iter()
                        .flat_map(|&(count, stride)| [count, stride as usize]);
                    for number in [range.start, range.len, layout.offset(), layout.run()]
                        .into_iter()
                        .chain(dims)
                    {
                        out.extend((number as u64).to_le_bytes());
                    }
                }
            }
            Self::Drop(key) => out.extend([1].iter().chain(&key.0)),
            Self::Call(key, service) => {
                out.extend([2].iter().chain(&key.0).chain(service.as_bytes()))
            }
            Self::Abandon(other) => out.extend([3].iter().chain(&other.to_le_bytes())),
        }
        out
    }

    /// The sender's name for its connection, and the request.
    pub fn decode(header: &'a [u8]) -> Result<(u64, Self)> {
        let mut input = Input(header);
        let [version] = input.take()?;
        if version != VERSION {
            let message = format!(
                "The buffer's owner speaks protocol {VERSION} and this process {version}. Run the \
                 same version of Ferrule in both."
            );
            return Err(Error::new(Kind::Failed, message));
        }
        let connection = input.number()? as u64;
        let request = match input.take()? {
            [0] => Self::Move(input.ranges()?),
            [1] => Self::Drop(Key(input.take()?)),
            [2] => Self::Call(
                Key(input.take()?),
                str::from_utf8(input.0).map_err(|_| malformed())?,
            ),
            [3] => Self::Abandon(input.number()? as u64),
            _ => return Err(malformed()),
        };
        Ok((connection, request))
    }
}

pub fn malformed() -> Error {
    Error::new(
        Kind::Failed,
        "A malformed message came over a buffer's connection.",
    )
}

struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or_else(malformed)?;
        self.0 = rest;
        Ok(*bytes)
    }

    fn number(&mut self) -> Result<usize> {
        Ok(u64::from_le_bytes(self.take()?) as usize)
    }

    fn ranges(&mut self) -> Result<Vec<Range<'static>>> {
        let (mut ranges, mut room) = (Vec::new(), MAX_PAYLOAD);
        while !self.0.is_empty() {
            let [write, dims] = self.take()?;
            if ranges.len() == MAX_PIECES || usize::from(dims) > Layout::MAX_DIMS {
                return Err(malformed());
            }
            let key = Key(self.take()?);
            let (start, len, offset, run) = (
                self.number()?,
                self.number()?,
                self.number()?,
                self.number()?,
            );
            let (mut shape, mut strides) = (Vec::new(), Vec::new());
            for _ in 0..dims {
                shape.push(self.number()?);
                strides.push(self.number()? as isize);
            }
            let layout = Layout::strided(offset, &shape, &strides, run)?;
            room = room.checked_sub(len).ok_or_else(malformed)?;
            if start.checked_add(len).is_none_or(|end| end > layout.len()) {
                return Err(malformed());
            }
            ranges.push(Range {
                write: write != 0,
                key,
                layout: Cow::Owned(layout),
                start,
                len,
            });
        }
        Ok(ranges)
    }
}

pub fn encode_error(error: &Error) -> Vec<u8> {
    [&[error.kind as u8], error.message.as_bytes()].concat()
}

pub fn decode_status(header: &[u8]) -> Result<()> {
    match header.split_first() {
        None => Ok(()),
        Some((kind, message)) => Err(Error::new(
            Kind::from_code(*kind),
            String::from_utf8_lossy(message),
        )),
    }
}
