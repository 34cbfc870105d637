//! A non-blocking socket whose peer has been admitted, and the reading of frames from it.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use crate::cipher::Cipher;
use crate::frame::{Decoder, Frame};

const SCRATCH_LEN: usize = 64 << 10;

thread_local! {
    /// One buffer for each reading thread, so that an idle connection holds none.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; SCRATCH_LEN]);
}

pub struct Stream {
    pub fd: OwnedFd,
    pub cipher: Option<Cipher>,
}

pub fn timespec(duration: Duration) -> Timespec {
    Timespec {
        tv_sec: duration.as_secs().min(1 << 20) as _,
        tv_nsec: duration.subsec_nanos() as _,
    }
}

impl Stream {
    /// Writes what the socket takes now, which may be nothing.
    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        // An embedded Python may not ignore SIGPIPE.
        match send(&self.fd, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            other => Ok(other?),
        }
    }

    /// False after the timeout, and after a signal.
    pub fn ready(&self, flags: PollFlags, timeout: Duration) -> bool {
        matches!(
            poll(
                &mut [PollFd::new(&self.fd, flags)],
                Some(&timespec(timeout))
            ),
            Ok(1)
        )
    }
}

pub struct Reader {
    decoder: Decoder,
    /// Encrypted bytes that do not yet make a whole record.
    sealed: Vec<u8>,
    pub nonce: u64,
}

fn count(result: Result<usize, Errno>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(io::Error::new(
            io::ErrorKind::UnexpectedEof,
            "the peer closed the connection",
        )),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        other => Ok(other?),
    }
}

impl Reader {
    pub fn new(decoder: Decoder) -> Self {
        Self {
            decoder,
            sealed: Vec::new(),
            nonce: 0,
        }
    }

    /// Reads once. Returns whether more may be waiting; the end of the stream is an error.
    pub fn read(&mut self, stream: &Stream, emit: &mut impl FnMut(Frame)) -> io::Result<bool> {
        if stream.cipher.is_none()
            && let Some((part, missing)) = self.decoder.open_part()
            && missing >= SCRATCH_LEN
            && part.capacity() - part.len() == missing
        {
            let got = count(rustix::io::read(&stream.fd, spare_capacity(part)))?;
            self.decoder.filled(got, emit);
            return Ok(got > 0);
        }
        SCRATCH.with_borrow_mut(|scratch| {
            let got = count(rustix::io::read(&stream.fd, &mut scratch[..]))?;
            match &stream.cipher {
                None => self.decoder.feed(&scratch[..got], emit)?,
                Some(cipher) => {
                    self.sealed.extend_from_slice(&scratch[..got]);
                    self.open_records(cipher, scratch, emit)?;
                }
            }
            Ok(got == SCRATCH_LEN)
        })
    }

    fn open_records(
        &mut self,
        cipher: &Cipher,
        scratch: &mut [u8],
        emit: &mut impl FnMut(Frame),
    ) -> io::Result<()> {
        let mut rest = &self.sealed[..];
        while let Some((len, body)) = rest.split_first_chunk()
            && let Some((record, after)) = body.split_at_checked(u16::from_le_bytes(*len).into())
        {
            self.decoder
                .feed(cipher.open(self.nonce, record, scratch)?, emit)?;
            self.nonce += 1;
            rest = after;
        }
        let used = self.sealed.len() - rest.len();
        self.sealed.drain(..used);
        Ok(())
    }
}
