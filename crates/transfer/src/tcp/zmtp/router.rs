//! The owner's end. One thread accepts connections, and deals them out to the serving threads.
//! Each of those reads, answers and writes for its own connections, and waits for no peer.
//!
//! The serving threads share only the handler, so requests are handled one at a time. But large
//! writes are read straight into their buffers, by any number of threads at once.

use std::collections::HashMap;
use std::io;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, PoisonError, RwLock};
use std::thread;
use std::time::Duration;

use ferrule_zmq_sys::Message;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::stream::{Stream, set_options};
use crate::tcp::handler::{Handler, destination};
use crate::tcp::spin::BackoffSpin;

const BACKLOG: i32 = 4096;
/// A peer with this many replies unread gets no more requests read. It is far above any window.
const MAX_UNSENT: usize = 128;
/// The pause after a failure to accept, as for want of descriptors. The peer waits in the backlog.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

/// Serves for as long as the process lives. `timeout` is how long a peer's kernel may be silent.
pub fn serve(listener: TcpListener, threads: usize, timeout: Duration) -> io::Result<()> {
    set_options(&listener, timeout)?;
    listener.set_nonblocking(true)?;
    rustix::net::listen(&listener, BACKLOG)?;
    let handler = Arc::default();
    let workers = (0..threads).map(|_| Worker::start(Arc::clone(&handler)));
    let workers = workers.collect::<io::Result<Vec<_>>>()?;
    let accept = move || {
        for (token, worker) in (0..).zip(workers.iter().cycle()) {
            // A connection that cannot be set up is closed, which its peer sees.
            let _ = worker.adopt(token, next_connection(&listener), timeout);
        }
    };
    let thread = thread::Builder::new().name("ferrule-accept".into());
    thread.spawn(accept).map(drop)
}

fn next_connection(listener: &TcpListener) -> TcpStream {
    loop {
        // A blocking `accept` would hold a descriptor while it waits.
        let _ = poll(&mut [PollFd::new(listener, PollFlags::IN)], None);
        match listener.accept() {
            Ok((socket, _)) => return socket,
            Err(_) => thread::sleep(ACCEPT_PAUSE),
        }
    }
}

/// The accepting thread's handle on a serving thread.
struct Worker {
    epoll: Arc<OwnedFd>,
    arrivals: Sender<(u64, TcpStream)>,
}

impl Worker {
    fn start(handler: Arc<RwLock<Handler>>) -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        let (arrivals, arrived) = channel();
        let polled = epoll.clone();
        let thread = thread::Builder::new().name("ferrule-serve".into());
        thread.spawn(move || run(&polled, &arrived, &handler))?;
        Ok(Self { epoll, arrivals })
    }

    fn adopt(&self, token: u64, socket: TcpStream, timeout: Duration) -> io::Result<()> {
        set_options(&socket, timeout)?;
        socket.set_nonblocking(true)?;
        let data = EventData::new_u64(token);
        epoll::add(&self.epoll, &socket, data, Peer::FIRST_INTEREST)?;
        (self.arrivals.send((token, socket))).map_err(io::Error::other)
    }
}

/// A serving thread. It ends only if `serve` failed, and so nothing will ever arrive.
fn run(epoll: &OwnedFd, arrived: &Receiver<(u64, TcpStream)>, handler: &RwLock<Handler>) {
    let Ok((token, socket)) = arrived.recv() else {
        return;
    };
    let mut peers = HashMap::from([(token, Peer::new(socket))]);
    let (mut events, mut spin) = (Vec::with_capacity(64), BackoffSpin::default());
    loop {
        spin.wait(|block| {
            let timeout = (!block).then(Timespec::default);
            let waited = epoll::wait(epoll, spare_capacity(&mut events), timeout.as_ref());
            waited.is_ok_and(|count| count > 0)
        });
        for event in events.drain(..) {
            let token = event.data.u64();
            // A new connection's first event can come just before the connection itself.
            while !peers.contains_key(&token)
                && let Ok((token, socket)) = arrived.recv()
            {
                peers.insert(token, Peer::new(socket));
            }
            if let Some(peer) = peers.get_mut(&token)
                && (peer.answer(handler).and_then(|()| peer.watch(epoll, token))).is_err()
            {
                // Closing alone would leave it in the set while a forked child has a copy.
                let _ = epoll::delete(epoll, peer.stream.socket());
                peers.remove(&token);
            }
        }
    }
}

struct Peer {
    stream: Stream,
    interest: EventFlags,
}

impl Peer {
    /// The handshake is yet to be written.
    const FIRST_INTEREST: EventFlags = EventFlags::OUT;

    fn new(socket: TcpStream) -> Self {
        Self {
            stream: Stream::new(socket, "ROUTER"),
            interest: Self::FIRST_INTEREST,
        }
    }

    /// Answers the requests of one read. Any that are left in the socket wait for other peers'.
    fn answer(&mut self, handler: &RwLock<Handler>) -> io::Result<()> {
        self.stream.flush()?;
        while self.stream.unsent() < MAX_UNSENT
            && let Some(request) = self
                .stream
                .receive(|header, len| destination(handler, header, len))?
        {
            let (status, reply) = if request.placed {
                (Vec::new(), Message::empty())
            } else {
                let mut handler = handler.write().unwrap_or_else(PoisonError::into_inner);
                handler.answer(&request.header, &request.payload)
            };
            self.stream.queue(&status, reply);
            self.stream.flush()?;
            if !self.stream.has_read_ahead() {
                break;
            }
        }
        Ok(())
    }

    fn watch(&mut self, epoll: &OwnedFd, token: u64) -> io::Result<()> {
        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, self.stream.unsent() < MAX_UNSENT);
        interest.set(EventFlags::OUT, self.stream.wants_to_write());
        if interest != self.interest {
            let data = EventData::new_u64(token);
            epoll::modify(epoll, self.stream.socket(), data, interest)?;
            self.interest = interest;
        }
        Ok(())
    }
}
