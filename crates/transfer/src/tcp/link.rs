//! The socket under a reader's connection: a plain one, or one of libzmq's.

#![forbid(unsafe_code)]

use std::time::Duration;

use ferrule_zmq_sys::{Ending, KeyPair, Kind as SocketKind, Message, Monitor, Setting};

use super::zero_copy::Destination;
use super::zmtp::Dealer;
use super::{context, keep_freed_frames, new_socket, peer_timeout, wire};
use crate::error::no_descriptor;
use crate::{Error, Kind, Owner, Result};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Driver {
    /// The thread that waits for a reply reads and writes the socket, so nothing is handed over.
    Caller,
    /// libzmq's threads do. They keep several connections moving while the caller copies, and
    /// they run CURVE.
    Libzmq,
}

impl Driver {
    /// The driver for work on that many connections at once.
    pub fn new(owner: &Owner, streams: usize) -> Self {
        match (&owner.server_key, streams) {
            (None, 1) => Self::Caller,
            _ => Self::Libzmq,
        }
    }
}

/// The payload of a request that succeeded.
pub struct Reply {
    pub payload: Message,
    /// Whether it went straight to its destination, and `payload` is empty.
    pub placed: bool,
}

/// Gives the place for a reply's payload of that length, if there is one.
pub type Place<'a> = &'a dyn Fn(usize) -> Option<Destination>;

pub enum Link {
    Plain(Box<Dealer>),
    Libzmq(Monitor),
}

impl Link {
    pub fn open(owner: &Owner, driver: Driver) -> Result<Self> {
        if driver == Driver::Caller {
            keep_freed_frames();
            return match Dealer::connect(owner.address, peer_timeout()) {
                Ok(dealer) => Ok(Self::Plain(Box::new(dealer))),
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    Err(no_descriptor("connect to the buffer's owner"))
                }
                Err(error) => Err(Error::new(
                    Kind::Failed,
                    format!("No socket could be made for {}: {error}.", owner.address),
                )),
            };
        }
        let socket = new_socket(SocketKind::Dealer, owner.address)?;
        if let Some(server_key) = &owner.server_key {
            socket.encrypt_as_client(&KeyPair::generate()?, server_key)?;
        }
        let monitor = Monitor::new(context()?, socket)?;
        (monitor.socket).connect(&format!("tcp://{}", owner.address))?;
        Ok(Self::Libzmq(monitor))
    }

    pub fn driver(&self) -> Driver {
        match self {
            Self::Plain(_) => Driver::Caller,
            Self::Libzmq(_) => Driver::Libzmq,
        }
    }

    /// Queues a request without blocking. False means that no peer can take it.
    pub fn send(&mut self, header: Vec<u8>, payload: Message) -> Result<bool> {
        match self {
            Self::Plain(dealer) => {
                dealer.send(&header, payload);
                Ok(true)
            }
            Self::Libzmq(Monitor { socket, .. }) => {
                Ok(socket.send(Message::owning(header)?, true)? && socket.send(payload, false)?)
            }
        }
    }

    /// The next reply, if it comes in time. The inner error is the owner's.
    pub fn receive(&mut self, milliseconds: i32, place: Place) -> Result<Option<Result<Reply>>> {
        let reply = |status: &[u8], payload, placed| {
            Some(wire::decode_status(status).map(|()| Reply { payload, placed }))
        };
        let socket = match self {
            Self::Plain(dealer) => {
                let timeout = Duration::from_millis(milliseconds as u64);
                let place = |status: &[u8], len| place(len).filter(|_| status.is_empty());
                return Ok(match dealer.receive(timeout, place) {
                    Some(got) => reply(&got.header, Message::owning(got.payload)?, got.placed),
                    None => None,
                });
            }
            Self::Libzmq(monitor) => &monitor.socket,
        };
        socket.set(Setting::ReceiveTimeout, milliseconds)?;
        let Some(header) = socket.receive()? else {
            return Ok(None);
        };
        // The frames of a message arrive together; only a signal can come between them.
        while header.more() {
            match socket.receive()? {
                Some(payload) if payload.more() => break,
                Some(payload) => return Ok(reply(&header, payload, false)),
                None => {}
            }
        }
        Err(wire::malformed())
    }

    /// How the connection ended, if it has. Ask after a `receive` that gave nothing.
    pub fn ended(&self) -> Result<Option<Ending>> {
        match self {
            Self::Plain(dealer) => Ok(dealer.ended()),
            Self::Libzmq(monitor) => Ok(monitor.ended()?),
        }
    }

    /// For a connection with no request in flight.
    pub fn is_open(&self) -> bool {
        match self {
            Self::Plain(dealer) => dealer.is_open(),
            Self::Libzmq(monitor) => matches!(monitor.ended(), Ok(None)),
        }
    }
}
