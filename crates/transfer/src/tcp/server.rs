//! The owner's control thread. It answers every request without the GIL (invariant 1).

#![forbid(unsafe_code)]

use std::collections::{HashSet, VecDeque};
use std::net::SocketAddr;

use ferrule_zmq_sys::{KeyPair, Kind as SocketKind, Message, Setting, Socket};

use super::wire::{self, Range, Request};
use super::{fork, new_socket};
use crate::{Error, Kind, Result, events, registry};

const ABANDONED_KEPT: usize = 1 << 16;

/// Starts to serve this process's buffers. Returns the port, and the public key if it encrypts.
pub fn listen(address: SocketAddr, encrypt: bool) -> Result<(u16, Option<String>)> {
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
    let bound = socket
        .bind(&format!("tcp://{address}"))
        .map_err(|error| cannot(&error))?;
    let port = bound.rsplit(':').next().and_then(|port| port.parse().ok());
    let port = port.ok_or_else(|| cannot(&"libzmq names no port"))?;
    fork::note_listener(SocketAddr::new(address.ip(), port));
    let mut server = Server {
        socket,
        abandoned: HashSet::new(),
        abandoned_order: VecDeque::new(),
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

struct Server {
    socket: Socket,
    abandoned: HashSet<u64>,
    abandoned_order: VecDeque<u64>,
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
        let (status, reply) = match Error::catch(|| self.answer(&header, &payload)) {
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

    fn answer(&mut self, header: &[u8], payload: &[u8]) -> Result<Message> {
        let (connection, request) = Request::decode(header)?;
        if self.abandoned.contains(&connection) {
            return Ok(Message::empty());
        }
        let reply = match request {
            Request::Move(ranges) => return move_ranges(&ranges, payload),
            Request::Drop(key) => {
                let done = registry::try_drop(&key)?;
                if done {
                    events::post(events::WAKE);
                }
                vec![done.into()]
            }
            Request::Call(key, service) => {
                let region = registry::lease(&key)?;
                registry::service(service)?.call(&region, payload)?
            }
            Request::Abandon(other) => {
                if self.abandoned.insert(other) {
                    self.abandoned_order.push_back(other);
                }
                if self.abandoned.len() > ABANDONED_KEPT
                    && let Some(oldest) = self.abandoned_order.pop_front()
                {
                    self.abandoned.remove(&oldest);
                }
                Vec::new()
            }
        };
        Ok(Message::owning(reply)?)
    }
}

/// Checks every range before it moves any (invariant 5).
fn move_ranges(ranges: &[Range], mut payload: &[u8]) -> Result<Message> {
    let mut regions = Vec::with_capacity(ranges.len());
    for range in ranges {
        let region = registry::lease(&range.key)?;
        region.admit(&range.layout, range.write)?;
        regions.push(region);
    }
    let total = |write| {
        ranges
            .iter()
            .filter(|range| range.write == write)
            .map(|range| range.len)
            .sum()
    };
    if payload.len() != total(true) {
        return Err(wire::malformed());
    }
    if let ([range], [region]) = (ranges, &regions[..])
        && !range.write
        // The frame holds the lease until its last byte is in the kernel (invariant 4).
        && let Some(frame) = region.memory.lend(&range.layout, range.start, range.len, region.clone())?
    {
        return Ok(frame);
    }
    let mut reply = vec![0; total(false)];
    let mut filled = 0;
    for (range, region) in ranges.iter().zip(&regions) {
        if range.write {
            let bytes;
            (bytes, payload) = payload.split_at(range.len);
            region.memory.scatter(&range.layout, range.start, bytes)?;
        } else {
            region.memory.gather(
                &range.layout,
                range.start,
                &mut reply[filled..][..range.len],
            )?;
            filled += range.len;
        }
    }
    Ok(Message::owning(reply)?)
}
