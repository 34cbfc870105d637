//! The owner's listener. Native threads answer every request, without the GIL (invariant 1).

#![forbid(unsafe_code)]

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;

use ferrule_zmq_sys::{KeyPair, Kind as SocketKind, Message, Setting, Socket};

use super::handler::Handler;
use super::{default_streams, fork, keep_freed_frames, new_socket, peer_timeout, zmtp};
use crate::error::no_descriptor;
use crate::{Error, Kind, Result};

/// Starts to serve this process's buffers on a free one of `ports`, where 0 is any port. Returns
/// the port, and the public key if it encrypts.
pub fn listen(
    ip: IpAddr,
    ports: RangeInclusive<u16>,
    encrypt: bool,
) -> Result<(u16, Option<String>)> {
    if encrypt {
        let (port, key) = listen_with_curve(ip, ports)?;
        return Ok((port, Some(key)));
    }
    keep_freed_frames();
    let failed = |error| cannot_serve(SocketAddr::new(ip, *ports.start()), error);
    let listener = bind_any(ip, &ports, TcpListener::bind)?;
    let port = listener.local_addr().map_err(failed)?.port();
    zmtp::serve(listener, default_streams(), peer_timeout()).map_err(failed)?;
    Ok((port, None))
}

fn listen_with_curve(ip: IpAddr, ports: RangeInclusive<u16>) -> Result<(u16, String)> {
    let address = SocketAddr::new(ip, *ports.start());
    let socket = new_socket(SocketKind::Router, address)?;
    socket.set(Setting::Backlog, 4096)?;
    socket.set(Setting::ReceiveQueue, 16)?;
    // A ROUTER discards what passes this mark. It learns of progress only every half mark, so
    // the mark stands far above any client's window.
    socket.set(Setting::SendQueue, 512)?;
    let keys = KeyPair::generate()?;
    socket.encrypt_as_server(&keys)?;
    let bound = bind_any(ip, &ports, |address| {
        let bound = socket.bind(&format!("tcp://{address}"));
        bound.map_err(|error| io::Error::from_raw_os_error(error.code))
    })?;
    let port = bound.rsplit(':').next().and_then(|port| port.parse().ok());
    let port =
        port.ok_or_else(|| cannot_serve(address, io::Error::other("libzmq names no port")))?;
    fork::note_listener(SocketAddr::new(ip, port));
    let mut server = CurveServer {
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
    thread
        .spawn(serve)
        .map_err(|error| cannot_serve(address, error))?;
    Ok((port, keys.public))
}

/// Calls `bind` for each of `ports` until one is not in use.
fn bind_any<T>(
    ip: IpAddr,
    ports: &RangeInclusive<u16>,
    bind: impl Fn(SocketAddr) -> io::Result<T>,
) -> Result<T> {
    // Procs that start together begin at different ports.
    let (count, first) = (ports.len(), std::process::id() as usize);
    let in_turn = ports.clone().cycle().skip(first % count.max(1)).take(count);
    in_turn
        .map(|port| bind(SocketAddr::new(ip, port)))
        .find(|bound| !matches!(bound, Err(error) if error.kind() == io::ErrorKind::AddrInUse))
        .ok_or_else(|| all_taken(ip, ports))?
        .map_err(|error| cannot_serve(SocketAddr::new(ip, *ports.start()), error))
}

fn cannot_serve(address: SocketAddr, error: io::Error) -> Error {
    if error.raw_os_error() == Some(libc::EMFILE) {
        return no_descriptor("serve buffers");
    }
    let message = format!(
        "Buffers cannot be served on {address}: {error}. Set FERRULE_BUFFER_ADDRESS to an address \
         of this host."
    );
    Error::new(Kind::Unavailable, message)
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

struct CurveServer {
    socket: Socket,
    handler: Handler,
}

impl CurveServer {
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
        let (status, reply) = self.handler.answer(&header, &payload);
        let status = Message::owning(status)?;
        self.socket.send(sender, true)?;
        self.socket.send(status, true)?;
        self.socket.send(reply, false)?;
        Ok(())
    }
}
