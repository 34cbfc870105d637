//! A process's place in the job: its name, its inboxes and its connections.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::conn::{Conn, Heartbeat};
use crate::frame::{Frame, Kind};
use crate::handshake::{self, Handshake};
use crate::inbox::{Inbox, send_bye};
use crate::lock;
use crate::opening::{Hello, Secret, Target};
use crate::poller::{Poller, WAKER};
use crate::pool::{Advice, BufferPool};
use crate::reactor::{Command, Reactor, Source};
use crate::stream::Stream;

enum Entry {
    Open(Arc<Inbox>),
    Closed(String),
}

/// Lives as long as the process does.
pub struct Node {
    pub(crate) name: String,
    pub(crate) secret: Secret,
    pub(crate) poller: Poller,
    pub(crate) pool: Arc<BufferPool>,
    pub(crate) uses_rings: bool,
    pid: u32,
    pub(crate) conns: Mutex<HashMap<u64, Arc<Conn>>>,
    pub(crate) commands: Mutex<Vec<Command>>,
    pub(crate) hot: Mutex<Vec<Arc<Conn>>>,
    inboxes: Mutex<HashMap<String, Entry>>,
    announced: Mutex<Vec<u64>>,
    announcement: Condvar,
    tokens: AtomicU64,
}

impl Node {
    /// The socket on which the proc `name` is reached. Its parent makes it before the proc
    /// starts, so that callers can connect and send at once.
    pub fn bind(name: &str) -> io::Result<OwnedFd> {
        let address = SocketAddrUnix::new_abstract_name(format!("ferrule/{name}").as_bytes())?;
        let fd = net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        net::bind(&fd, &address)?;
        net::listen(&fd, i32::MAX)?;
        Ok(fd)
    }

    /// Starts the node's thread, which serves `listener`, a socket from [`Node::bind`].
    ///
    /// Without `uses_rings` it neither offers shared memory to its peers nor takes theirs.
    pub fn start(
        name: &str,
        secret: Secret,
        listener: OwnedFd,
        advise: Advice,
        uses_rings: bool,
    ) -> io::Result<Arc<Self>> {
        let node = Arc::new(Self {
            name: name.to_owned(),
            secret,
            poller: Poller::new()?,
            pool: Arc::new(BufferPool::new(advise)),
            uses_rings,
            pid: std::process::id(),
            conns: Mutex::default(),
            commands: Mutex::default(),
            hot: Mutex::default(),
            inboxes: Mutex::default(),
            announced: Mutex::default(),
            announcement: Condvar::new(),
            tokens: AtomicU64::new(WAKER + 1),
        });
        rustix::io::ioctl_fionbio(&listener, true)?;
        node.command(Command::Watch(listener, Source::Local));
        let reactor = Reactor::new(node.clone());
        std::thread::Builder::new()
            .name("ferrule-channel".into())
            .spawn(|| reactor.run())?;
        Ok(node)
    }

    /// Also serves a listening TCP socket, for every proc of this user on this host.
    pub fn listen(&self, listener: OwnedFd) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&listener, true)?;
        self.command(Command::Watch(listener, Source::Remote));
        Ok(())
    }

    /// Kills this process's group as soon as `lifeline`, the reading end of a pipe, closes.
    pub fn die_with(&self, lifeline: OwnedFd) {
        self.command(Command::Watch(lifeline, Source::Lifeline));
    }

    /// A connection that queues what it is given until it is dialed.
    pub fn connection(self: &Arc<Self>) -> Arc<Conn> {
        Conn::new(self)
    }

    /// Connects `conn` on this host, or else to `address`. A failure ends the connection.
    pub fn dial(&self, conn: &Arc<Conn>, address: Option<SocketAddr>, target: Target) {
        if let Some(timeout) = target.hello.heartbeat {
            self.start_heartbeat(conn, timeout, None);
        }
        let dialed = match address {
            None => handshake::dial_local(&target).map(|stream| conn.attach(stream, (0, 0))),
            Some(address) => Handshake::dial(conn.clone(), address, target)
                .map(|handshake| self.command(Command::Handshake(Box::new(handshake)))),
        };
        if let Err(error) = dialed {
            conn.fail_to_connect(&error);
        }
    }

    pub fn open_inbox(&self, name: &str) -> io::Result<Arc<Inbox>> {
        self.find_inbox(name, true).map_err(io::Error::other)
    }

    fn find_inbox(&self, name: &str, create: bool) -> Result<Arc<Inbox>, String> {
        let mut inboxes = lock(&self.inboxes);
        match inboxes.get(name) {
            Some(Entry::Open(inbox)) => Ok(inbox.clone()),
            Some(Entry::Closed(reason)) => Err(reason.clone()),
            None if create => {
                let inbox = Inbox::new().map_err(|error| format!("it has no inbox: {error}"))?;
                inboxes.insert(name.to_owned(), Entry::Open(inbox.clone()));
                Ok(inbox)
            }
            None => Err("it is closed".to_owned()),
        }
    }

    /// With `remember`, dialers that would wait for this inbox are given the reason too.
    pub fn close_inbox(&self, name: &str, reason: &str, remember: bool) {
        let mut inboxes = lock(&self.inboxes);
        let entry = if remember {
            inboxes.insert(name.to_owned(), Entry::Closed(reason.to_owned()))
        } else {
            inboxes.remove(name)
        };
        drop(inboxes);
        if let Some(Entry::Open(inbox)) = entry {
            inbox.close(reason);
        }
    }

    /// Waits for the tokens of watched tickets whose replies have come.
    pub fn announcements(&self) -> Vec<u64> {
        let waited = self
            .announcement
            .wait_while(lock(&self.announced), |list| list.is_empty());
        std::mem::take(&mut waited.unwrap_or_else(PoisonError::into_inner))
    }

    /// Waits until every queued byte is written, and says whether that happened in time.
    pub fn drain(&self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        let conns: Vec<_> = lock(&self.conns).values().cloned().collect();
        conns.iter().all(|conn| {
            conn.wait_for_room(1, 0, deadline.saturating_duration_since(Instant::now()))
        })
    }

    /// Takes back the memory of a part that was received.
    pub fn recycle(&self, part: Vec<u8>) {
        // In a forked child this node has no thread to free it later.
        if BufferPool::would_keep(part.capacity())
            && self.pid == std::process::id()
            && self.pool.keep(part, Instant::now())
        {
            self.poller.wake();
        }
    }

    pub(crate) fn find_conn(&self, id: u64) -> Option<Arc<Conn>> {
        lock(&self.conns).get(&id).cloned()
    }

    pub(crate) fn admit(self: &Arc<Self>, stream: Stream, hello: &Hello, refusal: Option<String>) {
        let conn = Conn::new(self);
        let nonces = (0, stream.cipher.is_some().into());
        lock(&conn.state).reading = refusal.is_some() || hello.heartbeat.is_none();
        conn.attach(stream, nonces);
        if let Some(reason) = refusal {
            return send_bye(&conn, &reason);
        }
        match (self.find_inbox(&hello.inbox, hello.wait), hello.heartbeat) {
            (inbox, Some(timeout)) => {
                if let Ok(inbox) = &inbox {
                    inbox.post(conn.clone(), Frame::notice(Kind::Joined, ""));
                }
                self.start_heartbeat(&conn, timeout, inbox.ok());
            }
            (Ok(inbox), None) => inbox.adopt(conn),
            (Err(reason), None) => send_bye(&conn, &reason),
        }
    }

    fn start_heartbeat(&self, conn: &Arc<Conn>, timeout: Duration, inbox: Option<Arc<Inbox>>) {
        let now = Instant::now();
        lock(&conn.state).heartbeat = Some(Heartbeat {
            timeout,
            last_received: now,
            last_sent: now,
            inbox,
        });
        self.command(Command::Heartbeat(conn.clone()));
    }

    pub(crate) fn announce(&self, token: u64) {
        lock(&self.announced).push(token);
        self.announcement.notify_one();
    }

    pub(crate) fn note_hot(&self, conn: Arc<Conn>) {
        let mut hot = lock(&self.hot);
        hot.push(conn);
        if hot.len() == 1 {
            self.poller.wake();
        }
    }

    pub(crate) fn next_token(&self) -> u64 {
        self.tokens.fetch_add(1, Relaxed)
    }

    pub(crate) fn command(&self, command: Command) {
        lock(&self.commands).push(command);
        self.poller.wake();
    }
}
