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
use crate::rings::Rings;

const SCRATCH_LEN: usize = 64 << 10;

thread_local! {
    /// One buffer for each reading thread, so that an idle connection holds none.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; SCRATCH_LEN]);
    /// The same for bytes from a ring.
    static COPIED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub struct Stream {
    pub fd: OwnedFd,
    pub cipher: Option<Cipher>,
    /// Only on one host, and only if the node uses shared memory.
    pub rings: Option<Rings>,
}

pub fn timespec(duration: Duration) -> Timespec {
    Timespec {
        tv_sec: duration.as_secs().min(1 << 20) as _,
        tv_nsec: duration.subsec_nanos() as _,
    }
}

impl Stream {
    pub fn new(fd: OwnedFd, cipher: Option<Cipher>) -> Self {
        Self {
            fd,
            cipher,
            rings: None,
        }
    }

    /// Writes what the socket takes now, which may be nothing.
    pub fn write(&self, bytes: &[u8]) -> io::Result<usize> {
        // An embedded Python may not ignore SIGPIPE.
        let written = match send(&self.fd, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(0),
            other => other?,
        };
        if let Some(rings) = &self.rings {
            rings.note_sent(written);
        }
        Ok(written)
    }

    pub fn ring_has_unread(&self) -> bool {
        self.rings.as_ref().is_some_and(Rings::has_unread)
    }

    /// The rings, once the peer has given one to read.
    pub fn incoming_ring(&self) -> Option<&Rings> {
        self.rings.as_ref().filter(|rings| rings.can_open())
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
        if stream.ring_has_unread() {
            return self.read_ring(stream, emit).map(|()| false);
        }
        if stream.cipher.is_none()
            && let Some((part, missing)) = self.decoder.open_part()
            && missing >= SCRATCH_LEN
            && part.capacity() - part.len() == missing
        {
            let got = count(rustix::io::read(&stream.fd, spare_capacity(part)))?;
            self.decoder.filled(got, emit);
            if let Some(rings) = &stream.rings {
                rings.note_received(got);
            }
            return self.read_ring(stream, emit).map(|()| got > 0);
        }
        SCRATCH.with_borrow_mut(|scratch| {
            let result = match &stream.rings {
                Some(rings) => rings.receive(&stream.fd, scratch),
                None => rustix::io::read(&stream.fd, &mut scratch[..]),
            };
            // What the ring has gained meanwhile comes before these bytes, and before the end.
            self.read_ring(stream, emit)?;
            let got = count(result)?;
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

    fn read_ring(&mut self, stream: &Stream, emit: &mut impl FnMut(Frame)) -> io::Result<()> {
        let Some(rings) = stream.rings.as_ref().filter(|rings| rings.is_active()) else {
            return Ok(());
        };
        COPIED.with_borrow_mut(|bytes| {
            bytes.clear();
            rings.read(bytes)?;
            self.decoder.feed(bytes, emit)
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
