//! One connection, at either end. No call blocks.

use std::collections::VecDeque;
use std::io::{self, BufReader, ErrorKind, IoSlice};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::Duration;

use ferrule_zmq_sys::Message;
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg, sockopt};

use super::frames::{self, Decoder, Received};
use crate::tcp::{fork, keepalive_idle};

/// A message up to this size takes one read. The rest of a larger one is read straight into place.
const READ_AHEAD: usize = 16 << 10;

/// Sets what `new_socket` has libzmq set. `timeout` is how long the peer's kernel may be silent.
pub fn set_options(socket: impl AsFd, timeout: Duration) -> io::Result<()> {
    sockopt::set_tcp_keepcnt(&socket, fork::KEEPALIVE_MARK as u32)?;
    sockopt::set_tcp_keepidle(&socket, keepalive_idle(timeout))?;
    sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(1))?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_user_timeout(&socket, timeout.as_millis() as u32)?;
    Ok(sockopt::set_tcp_nodelay(&socket, true)?)
}

struct Outgoing {
    before_payload: Vec<u8>,
    /// It may point into a buffer, and hold that buffer's lease.
    payload: Message,
}

pub struct Stream {
    input: BufReader<TcpStream>,
    decoder: Decoder,
    /// This end's handshake, and then its messages.
    outgoing: VecDeque<Outgoing>,
    /// The bytes of the first of those that the kernel has taken.
    sent: usize,
    greeted: bool,
}

impl Stream {
    /// `socket` must be non-blocking, and may still be connecting.
    pub fn new(socket: TcpStream, socket_type: &str) -> Self {
        let handshake = Outgoing {
            before_payload: frames::handshake(socket_type),
            payload: Message::empty(),
        };
        Self {
            input: BufReader::with_capacity(READ_AHEAD, socket),
            decoder: Decoder::default(),
            outgoing: VecDeque::from([handshake]),
            sent: 0,
            greeted: false,
        }
    }

    pub fn socket(&self) -> &TcpStream {
        self.input.get_ref()
    }

    /// Whether this end's handshake has gone out, which shows that the connection was made.
    pub fn has_greeted(&self) -> bool {
        self.greeted
    }

    /// The number of messages that the kernel has not taken whole.
    pub fn unsent(&self) -> usize {
        self.outgoing.len()
    }

    /// Whether `flush` has something to write. Messages wait for the peer's handshake.
    pub fn wants_to_write(&self) -> bool {
        !self.outgoing.is_empty() && (!self.greeted || self.decoder.is_ready())
    }

    /// Whether bytes have been read and not decoded. Polling the socket does not report them.
    pub fn has_read_ahead(&self) -> bool {
        !self.input.buffer().is_empty()
    }

    pub fn queue(&mut self, header: &[u8], payload: Message) {
        self.outgoing.push_back(Outgoing {
            before_payload: frames::before_payload(header, payload.len()),
            payload,
        });
    }

    /// Writes as much as the kernel takes.
    pub fn flush(&mut self) -> io::Result<()> {
        while self.wants_to_write() {
            let first = &self.outgoing[0];
            let len = first.before_payload.len() + first.payload.len();
            let mut parts = &mut [&first.before_payload[..], &first.payload].map(IoSlice::new)[..];
            IoSlice::advance_slices(&mut parts, self.sent);
            let no_control = &mut SendAncillaryBuffer::default();
            match sendmsg(self.socket(), parts, no_control, SendFlags::NOSIGNAL) {
                Ok(count) => self.sent += count,
                Err(Errno::AGAIN) => break,
                Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            if self.sent == len {
                self.outgoing.pop_front();
                (self.sent, self.greeted) = (0, true);
            }
        }
        Ok(())
    }

    /// The next message, if all of it has come. [`Decoder::next`] explains `place`.
    pub fn receive<D: AsMut<[u8]>>(
        &mut self,
        place: impl FnMut(&[u8], usize) -> Option<D>,
    ) -> io::Result<Option<Received>> {
        match self.decoder.next(&mut self.input, place) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}
