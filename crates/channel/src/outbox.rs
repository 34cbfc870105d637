//! The bytes that a connection has accepted and its socket has not.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use rustix::event::PollFlags;

use crate::cipher::MAX_PLAIN;
use crate::frame::Header;
use crate::stream::Stream;

/// A frame up to this size is copied into the queue, and sending it never waits.
pub const SMALL: usize = 64 << 10;
/// A larger one is written from the sender's memory for as long as the peer keeps reading.
/// After a stall of this length the rest is copied, so that a busy peer does not hold the sender.
const STALL_LIMIT: Duration = Duration::from_millis(25);

#[derive(Default)]
pub struct Outbox {
    plain: VecDeque<u8>,
    /// One encrypted record, written up to `sealed_at`.
    sealed: Vec<u8>,
    sealed_at: usize,
    pub nonce: u64,
    /// A write failed. The reader reports it, once it has delivered what arrived before.
    broken: bool,
}

impl Outbox {
    pub fn len(&self) -> usize {
        self.plain.len() + self.sealed.len() - self.sealed_at
    }

    pub fn discard(&mut self) {
        *self = Self {
            broken: true,
            ..Self::default()
        };
    }

    /// Sends a small frame, or with no `stream` only queues it.
    pub fn push(&mut self, stream: Option<&Stream>, header: Header, parts: &[&[u8]]) {
        if self.broken {
            return;
        }
        let is_next = self.len() == 0;
        header.encode(parts, |bytes| self.plain.extend(bytes));
        let Some(stream) = stream else { return };
        if is_next && let Some(rings) = &stream.rings {
            let sent = rings.send(&stream.fd, self.plain.make_contiguous());
            self.plain.drain(..sent);
        }
        self.flush(stream);
    }

    /// Writes what the socket takes now.
    pub fn flush(&mut self, stream: &Stream) {
        if self.try_flush(stream).is_err() {
            self.discard();
        } else if self.plain.is_empty() && self.plain.capacity() > 4 * SMALL {
            self.plain = VecDeque::new();
        }
    }

    fn try_flush(&mut self, stream: &Stream) -> io::Result<()> {
        while self.len() > 0 {
            let front = self.plain.as_slices().0;
            let written;
            if let Some(cipher) = &stream.cipher {
                if self.sealed_at == self.sealed.len() {
                    let taken = front.len().min(MAX_PLAIN);
                    self.sealed.clear();
                    self.sealed_at = 0;
                    cipher.seal(self.nonce, &front[..taken], &mut self.sealed)?;
                    self.nonce += 1;
                    self.plain.drain(..taken);
                }
                written = stream.write(&self.sealed[self.sealed_at..])?;
                self.sealed_at += written;
            } else {
                written = stream.write(front)?;
                self.plain.drain(..written);
            }
            if written == 0 {
                break;
            }
        }
        Ok(())
    }

    /// Sends a large frame. An error means that there was no memory to queue its rest.
    pub fn stream_out(
        &mut self,
        mut stream: Option<&Stream>,
        header: Header,
        parts: &[&[u8]],
    ) -> io::Result<()> {
        let mut result = Ok(());
        header.encode(parts, |mut bytes| {
            while let Some(open) = stream
                && bytes.len() + self.len() > SMALL
                && !bytes.is_empty()
                && !self.broken
            {
                if !self.advance(open, &mut bytes) && !open.ready(PollFlags::OUT, STALL_LIMIT) {
                    stream = None;
                }
            }
            if self.broken {
                return;
            }
            if self.plain.try_reserve(bytes.len()).is_ok() {
                self.plain.extend(bytes);
            } else {
                self.discard();
                result = Err(io::Error::other("there is no memory to queue the message"));
            }
        });
        if let Some(open) = stream {
            self.flush(open);
        }
        result
    }

    /// Moves some of the queue, or else of `bytes`, on. False if the socket is full.
    fn advance(&mut self, stream: &Stream, bytes: &mut &[u8]) -> bool {
        if self.len() > 0 {
            self.flush(stream);
            return self.len() == 0;
        }
        let taken = if stream.cipher.is_some() {
            let taken = bytes.len().min(MAX_PLAIN);
            self.plain.extend(&bytes[..taken]);
            taken
        } else {
            stream.write(bytes).unwrap_or_else(|_| {
                self.discard();
                bytes.len()
            })
        };
        *bytes = &bytes[taken..];
        taken > 0
    }
}
