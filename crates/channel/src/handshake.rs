//! A connection from its first byte until the peer is admitted. `opening` has the messages.
//!
//! A host has one TCP port. The node that listens there reads which proc an opening is for, and
//! passes the socket itself to that proc, which does its own handshake.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};
use snow::HandshakeState;

use crate::cipher::{self, Cipher, HANDSHAKE_LEN, TAG_LEN};
use crate::conn::Conn;
use crate::node::Node;
use crate::opening::{
    self, ANSWER_LEN, HELLO_LEN, Hello, OPENING_LEN, PROLOGUE_LEN, Status, Target,
};
use crate::stream::Stream;

pub(crate) struct Handshake {
    pub fd: OwnedFd,
    pub since: Instant,
    /// The connection that is waiting for this socket, if we are the dialer.
    pub dialer: Option<Arc<Conn>>,
    step: Step,
    bytes: Vec<u8>,
    passed: Option<OwnedFd>,
}

/// How far the peer is authenticated, least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum AuthState {
    Unknown,
    /// Its opening had the key, but an opening can be replayed.
    KeyShown,
    /// It is a process of this user on this host, or this node dialed it.
    Trusted,
}

enum Step {
    LocalOpening,
    LocalHello { refusal: Option<String> },
    RemoteOpening,
    RemoteHello(Cipher),
    Connecting(Target),
    Answer(Box<HandshakeState>, Hello),
}

/// An error that trying again would not mend.
fn refused(text: &str) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, text)
}

/// A handshake is far smaller than a new socket's buffer, so it is written whole or not at all.
fn write_all(fd: &OwnedFd, bytes: &[u8]) -> io::Result<()> {
    let written = net::send(fd, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
    if written == bytes.len() {
        Ok(())
    } else {
        Err(io::ErrorKind::WriteZero.into())
    }
}

/// Abstract sockets leave no file behind, but have no permissions: both ends check the user.
pub(crate) fn is_same_user(fd: &OwnedFd) -> bool {
    sockopt::socket_peercred(fd).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

fn connect_local(proc: &str, flags: SocketFlags) -> io::Result<OwnedFd> {
    let address = SocketAddrUnix::new_abstract_name(format!("ferrule/{proc}").as_bytes())?;
    let flags = flags | SocketFlags::CLOEXEC;
    let fd = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::io::retry_on_intr(|| net::connect(&fd, &address))?;
    if is_same_user(&fd) {
        Ok(fd)
    } else {
        Err(refused("its socket belongs to another user"))
    }
}

pub(crate) fn dial_local(target: &Target) -> io::Result<Stream> {
    let mut bytes = opening::prologue(&target.proc)?;
    bytes.extend_from_slice(&target.secret.proof);
    bytes.resize(OPENING_LEN, 0);
    bytes.extend(target.hello.encode()?);
    let fd = connect_local(&target.proc, SocketFlags::empty())?;
    match write_all(&fd, &bytes) {
        // The peer has hung up already. It may have said why, which the reader will find.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        other => other?,
    }
    rustix::io::ioctl_fionbio(&fd, true)?;
    Ok(Stream::new(fd, None))
}

fn pass_on(proc: &str, socket: &OwnedFd, opening: &[u8]) -> io::Result<()> {
    let fd = connect_local(proc, SocketFlags::NONBLOCK)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let fds = [socket.as_fd()];
    control.push(SendAncillaryMessage::ScmRights(&fds));
    net::sendmsg(
        &fd,
        &[IoSlice::new(opening)],
        &mut control,
        SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

pub(crate) fn tune_tcp(fd: &OwnedFd) -> io::Result<()> {
    sockopt::set_tcp_nodelay(fd, true)?;
    // A killed peer's reset is sent once and may be lost, so an early probe draws another. Giving
    // up takes as many as Linux allows: it is the heartbeats that find a lost host.
    sockopt::set_socket_keepalive(fd, true)?;
    sockopt::set_tcp_keepidle(fd, Duration::from_secs(5))?;
    sockopt::set_tcp_keepintvl(fd, Duration::from_secs(10))?;
    Ok(sockopt::set_tcp_keepcnt(fd, 127)?)
}

impl Handshake {
    fn new(fd: OwnedFd, step: Step, dialer: Option<Arc<Conn>>) -> Self {
        Self {
            fd,
            since: Instant::now(),
            dialer,
            step,
            bytes: Vec::new(),
            passed: None,
        }
    }

    pub fn accepted(fd: OwnedFd, local: bool) -> Self {
        Self::new(
            fd,
            if local {
                Step::LocalOpening
            } else {
                Step::RemoteOpening
            },
            None,
        )
    }

    pub fn dial(conn: Arc<Conn>, address: SocketAddr, target: Target) -> io::Result<Self> {
        let family = if address.is_ipv4() {
            AddressFamily::INET
        } else {
            AddressFamily::INET6
        };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let fd = net::socket_with(family, SocketType::STREAM, flags, None)?;
        tune_tcp(&fd)?;
        match net::connect(&fd, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(Self::new(fd, Step::Connecting(target), Some(conn)))
    }

    pub fn is_connecting(&self) -> bool {
        matches!(self.step, Step::Connecting(_))
    }

    pub fn auth_state(&self) -> AuthState {
        match self.step {
            Step::RemoteOpening => AuthState::Unknown,
            Step::RemoteHello(_) => AuthState::KeyShown,
            _ => AuthState::Trusted,
        }
    }

    /// Goes as far as the bytes that have arrived allow. `None` once the socket has moved on.
    pub fn advance(mut self, node: &Arc<Node>) -> io::Result<Option<Self>> {
        if let Step::Connecting(target) = &self.step {
            sockopt::socket_error(&self.fd)??;
            let mut bytes = opening::prologue(&target.proc)?;
            let mut noise = cipher::handshake(&target.secret.key, &bytes, true)?;
            bytes.resize(OPENING_LEN, 0);
            noise
                .write_message(&[], &mut bytes[PROLOGUE_LEN..])
                .map_err(cipher::failure)?;
            write_all(&self.fd, &bytes)?;
            self.step = Step::Answer(Box::new(noise), target.hello.clone());
        }
        while self.fill()? {
            match self.take_step(node)? {
                Some(next) => self = next,
                None => return Ok(None),
            }
        }
        Ok(Some(self))
    }

    /// Reads this step's message and not a byte more. Returns whether it is whole.
    fn fill(&mut self) -> io::Result<bool> {
        let (wanted, has_banner) = match self.step {
            Step::LocalOpening | Step::RemoteOpening => (OPENING_LEN, true),
            Step::LocalHello { .. } => (HELLO_LEN, false),
            Step::RemoteHello(_) => (2 + HELLO_LEN + TAG_LEN, false),
            Step::Connecting(_) | Step::Answer(..) => (ANSWER_LEN, true),
        };
        let mut buffer = [0; OPENING_LEN];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let slices = &mut [IoSliceMut::new(&mut buffer[..wanted - self.bytes.len()])];
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let got = match net::recvmsg(&self.fd, slices, &mut control, flags) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            other => other?.bytes,
        };
        if got == 0 {
            return Err(io::Error::other(
                "it closed the connection during the handshake",
            ));
        }
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(mut fds) = message {
                self.passed = fds.next();
            }
        }
        self.bytes.extend_from_slice(&buffer[..got]);
        if has_banner && !opening::may_be_ferrule(&self.bytes) {
            return Err(refused("what listens there is not Ferrule"));
        }
        Ok(self.bytes.len() == wanted)
    }

    fn take_step(self, node: &Arc<Node>) -> io::Result<Option<Self>> {
        let Self {
            fd,
            since,
            dialer,
            step,
            bytes,
            passed,
        } = self;
        let next = |fd, step| {
            Ok(Some(Self {
                since,
                ..Self::new(fd, step, None)
            }))
        };
        let hello = |bytes: &[u8]| Hello::parse(bytes).ok_or_else(|| refused("a bad hello"));
        match (step, passed) {
            (Step::LocalOpening, None) => {
                let refusal = opening::other_version(&bytes)
                    .map(opening::refuse_version)
                    .or_else(|| {
                        (!node.secret.matches_proof(&bytes)).then(|| "it is of another job".into())
                    });
                return next(fd, Step::LocalHello { refusal });
            }
            (Step::LocalOpening, Some(socket)) => {
                let cipher = respond(node, &socket, &bytes)?;
                return next(socket, Step::RemoteHello(cipher));
            }
            (Step::LocalHello { refusal }, _) => {
                node.admit(Stream::new(fd, None), &hello(&bytes)?, refusal);
            }
            (Step::RemoteOpening, _) => {
                if opening::other_version(&bytes).is_some() {
                    return Err(reject(&fd, Status::OtherVersion));
                }
                let proc = opening::proc_of(&bytes).ok_or_else(|| refused("a bad name"))?;
                if proc.is_empty() || proc == node.name {
                    let cipher = respond(node, &fd, &bytes)?;
                    return next(fd, Step::RemoteHello(cipher));
                }
                pass_on(proc, &fd, &bytes).map_err(|_| reject(&fd, Status::NoSuchProc))?;
            }
            (Step::RemoteHello(cipher), _) => {
                // The record's length is outside what the cipher vouches for.
                if bytes[..2] != ((HELLO_LEN + TAG_LEN) as u16).to_le_bytes() {
                    return Err(refused("a bad hello"));
                }
                let hello = hello(cipher.open(0, &bytes[2..], &mut [0; HELLO_LEN + TAG_LEN])?)?;
                node.admit(Stream::new(fd, Some(cipher)), &hello, None);
            }
            (Step::Answer(mut noise, hello), _) => {
                noise
                    .read_message(opening::parse_answer(&bytes)?, &mut [])
                    .map_err(|_| refused("it does not hold this job's key"))?;
                let cipher = Cipher::new(*noise)?;
                let mut record = Vec::new();
                cipher.seal(0, &hello.encode()?, &mut record)?;
                write_all(&fd, &record)?;
                if let Some(conn) = dialer {
                    conn.attach(Stream::new(fd, Some(cipher)), (1, 0));
                }
            }
            (Step::Connecting(_), _) => unreachable!("`advance` has left this step"),
        }
        Ok(None)
    }
}

fn reject(fd: &OwnedFd, status: Status) -> io::Error {
    let _ = write_all(fd, &opening::answer(status, &[0; HANDSHAKE_LEN]));
    refused("rejected")
}

fn respond(node: &Node, fd: &OwnedFd, opening: &[u8]) -> io::Result<Cipher> {
    let (prologue, first) = opening.split_at(PROLOGUE_LEN);
    let mut noise = cipher::handshake(&node.secret.key, prologue, false)?;
    noise
        .read_message(first, &mut [])
        .map_err(|_| reject(fd, Status::WrongKey))?;
    let mut second = [0; HANDSHAKE_LEN];
    noise
        .write_message(&[], &mut second)
        .map_err(cipher::failure)?;
    write_all(fd, &opening::answer(Status::Accepted, &second))?;
    Cipher::new(noise)
}
