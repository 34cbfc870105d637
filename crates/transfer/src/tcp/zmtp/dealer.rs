//! The reader's end of a connection.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ferrule_zmq_sys::{Ending, Message};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, connect, socket_with};

use super::frames::Received;
use super::stream::{Stream, set_options};

pub struct Dealer {
    stream: Stream,
    connect_by: Instant,
    failed: bool,
}

impl Dealer {
    /// Starts to connect. `timeout` is how long the owner's kernel may be silent.
    pub fn connect(address: SocketAddr, timeout: Duration) -> io::Result<Self> {
        let family = match address {
            SocketAddr::V4(_) => AddressFamily::INET,
            SocketAddr::V6(_) => AddressFamily::INET6,
        };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(family, SocketType::STREAM, flags, None)?;
        set_options(&socket, timeout)?;
        let failed = !matches!(connect(&socket, &address), Ok(()) | Err(Errno::INPROGRESS));
        Ok(Self {
            stream: Stream::new(socket.into(), "DEALER"),
            connect_by: Instant::now() + timeout,
            failed,
        })
    }

    /// What the kernel does not take now, `receive` sends. `ended` reports a failure.
    pub fn send(&mut self, header: &[u8], payload: Message) {
        self.stream.queue(header, payload);
        self.failed = self.failed || self.stream.flush().is_err();
    }

    /// The next message, if it comes within about `timeout`. `ended` reports a failure.
    /// [`super::frames::Decoder::next`] explains `place`.
    pub fn receive<D: AsMut<[u8]>>(
        &mut self,
        timeout: Duration,
        mut place: impl FnMut(&[u8], usize) -> Option<D>,
    ) -> Option<Received> {
        let deadline = Instant::now() + timeout;
        while !self.failed {
            let left = deadline.saturating_duration_since(Instant::now());
            match self
                .wait(left)
                .and_then(|()| self.stream.receive(&mut place))
            {
                Ok(None) if !left.is_zero() => {}
                Ok(message) => return message,
                Err(_) => self.failed = true,
            }
        }
        None
    }

    /// Waits until the socket can be read or written, and writes what it takes.
    fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        if !timeout.is_zero() && !self.stream.has_read_ahead() {
            let mut wanted = PollFlags::IN;
            wanted.set(PollFlags::OUT, self.stream.wants_to_write());
            let socket = PollFd::new(self.stream.socket(), wanted);
            match poll(&mut [socket], Timespec::try_from(timeout).ok().as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.stream.flush()
    }

    /// How the connection ended, if `send` or `receive` has found that it has.
    pub fn ended(&self) -> Option<Ending> {
        if self.stream.has_greeted() {
            self.failed.then_some(Ending::Closed)
        } else {
            (self.failed || Instant::now() > self.connect_by).then_some(Ending::Unreachable)
        }
    }

    /// For a connection with no request in flight, to which only its end can come.
    pub fn is_open(&self) -> bool {
        let peeked = self.stream.socket().peek(&mut [0]);
        !self.failed && peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}
