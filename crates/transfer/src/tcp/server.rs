//! The owner's control thread. It answers every request without the GIL (invariant 1).

#![forbid(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ferrule_zmq_sys::{KeyPair, Kind as SocketKind, Message, Setting, Socket};

use super::handler::Handler;
use super::{fork, new_socket, wire};
use crate::{Error, Kind, Result};

/// Starts to serve this process's buffers on a free one of `ports`, where 0 is any port. Returns
/// the port, and the public key if it encrypts.
pub fn listen(
    ip: IpAddr,
    ports: RangeInclusive<u16>,
    encrypt: bool,
) -> Result<(u16, Option<String>)> {
    let address = SocketAddr::new(ip, *ports.start());
    let socket = new_socket(SocketKind::Router, address)?;
    socket.set(Setting::Backlog, 4096)?;
    socket.set(Setting::ReceiveQueue, 16)?;
    // A ROUTER discards what passes this mark. It learns of progress only every half mark, so
    // the mark stands far above any client's window.
    socket.set(Setting::SendQueue, 512)?;
    let keys = encrypt.then(KeyPair::generate).transpose()?;
    if let Some(keys) = &keys {
        socket.encrypt_as_server(keys)?;
    }
    let cannot = |error: &dyn std::fmt::Display| {
        let message = format!(
            "Buffers cannot be served on {address}: {error}. Set FERRULE_BUFFER_ADDRESS to an \
             address of this host."
        );
        Error::new(Kind::Unavailable, message)
    };
    // Procs that start together begin at different ports.
    let (count, first) = (ports.len(), std::process::id() as usize);
    let in_turn = ports.clone().cycle().skip(first % count.max(1)).take(count);
    let mut binds =
        in_turn.map(|port| socket.bind(&format!("tcp://{}", SocketAddr::new(ip, port))));
    let bound = binds
        .find(|bound| !matches!(bound, Err(error) if error.code == libc::EADDRINUSE))
        .ok_or_else(|| all_taken(ip, &ports))?
        .map_err(|error| match error.code {
            libc::EMFILE => error.into(),
            _ => cannot(&error),
        })?;
    let port = bound.rsplit(':').next().and_then(|port| port.parse().ok());
    let port = port.ok_or_else(|| cannot(&"libzmq names no port"))?;
    fork::note_listener(SocketAddr::new(address.ip(), port));
    let mut server = Server {
        socket,
        handler: Handler::default(),
    };
    let thread = std::thread::Builder::new().name("ferrule-serve".into());
    let serve = move || {
        loop {
            // This fails only for want of memory; that request's sender times out.
            let _ = server.serve_one();
        }
    };
    thread.spawn(serve).map_err(|error| cannot(&error))?;
    Ok((port, keys.map(|keys| keys.public)))
}

fn all_taken(ip: IpAddr, ports: &RangeInclusive<u16>) -> Error {
    let message = format!(
        "Buffers cannot be served on {ip}: every port from {} to {} is in use. Each process that \
         owns buffers takes one, so widen FERRULE_BUFFER_PORTS.",
        ports.start(),
        ports.end()
    );
    Error::new(Kind::Unavailable, message)
}

struct Server {
    socket: Socket,
    handler: Handler,
}

impl Server {
    fn serve_one(&mut self) -> Result<()> {
        let mut frames = Vec::with_capacity(4);
        let mut more = true;
        while more {
            if let Some(frame) = self.socket.receive()? {
                more = frame.more();
                frames.truncate(3);
                frames.push(frame);
            }
        }
        let Ok([sender, header, payload]) = <[Message; 3]>::try_from(frames) else {
            return Ok(());
        };
        let (status, reply) = match Error::catch(|| self.handler.handle(&header, &payload)) {
            Ok(reply) => (Message::empty(), reply),
            Err(error) => (
                Message::owning(wire::encode_error(&error))?,
                Message::empty(),
            ),
        };
        self.socket.send(sender, true)?;
        self.socket.send(status, true)?;
        self.socket.send(reply, false)?;
        Ok(())
    }
}
