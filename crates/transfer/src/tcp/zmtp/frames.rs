//! The bytes of a connection: a greeting, a READY command, and then messages of two frames.

use std::io::{self, ErrorKind, Read};
use std::mem::take;

use crate::tcp::wire::MAX_FRAME;
use crate::tcp::zero_copy::LARGE;

const GREETING: usize = 64;
const MECHANISM: &[u8] = b"NULL\0";
const READY: &[u8] = b"\x05READY";
/// A command that means nothing. libzmq ignores the commands that it does not know.
const PAD: &[u8] = b"\x03PAD";
/// A large payload starts this far into its message. The kernel often copies a message to the start
/// of a page, and most arrays start 0, 16 or 64 bytes into one. On AMD's CPUs its copy is several
/// times slower if the two places in their pages are under 32 bytes apart, as a bare header would
/// leave them: 1 MiB then took 600 µs, against 300.
const PAYLOAD_START: usize = 256;

// A frame's flags.
const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

fn push_head(out: &mut Vec<u8>, flags: u8, len: usize) {
    match u8::try_from(len) {
        Ok(len) => out.extend([flags, len]),
        Err(_) => {
            out.push(flags | LONG);
            out.extend((len as u64).to_be_bytes());
        }
    }
}

/// The greeting and the READY command of a socket of that type, such as "DEALER".
pub fn handshake(socket_type: &str) -> Vec<u8> {
    let mut out = [b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0", MECHANISM].concat();
    out.resize(GREETING, 0);
    let len = (socket_type.len() as u32).to_be_bytes();
    let command = [READY, b"\x0bSocket-Type", &len, socket_type.as_bytes()].concat();
    push_head(&mut out, COMMAND, command.len());
    out.extend(command);
    out
}

/// All of a message that comes before its payload.
pub fn before_payload(header: &[u8], payload_len: usize) -> Vec<u8> {
    let mut out = Vec::with_capacity(PAYLOAD_START);
    // Two short heads and a long one come with the padding and the header.
    if payload_len >= LARGE
        && let Some(padding) = PAYLOAD_START.checked_sub(2 + 2 + 9 + header.len())
        && padding >= PAD.len()
    {
        push_head(&mut out, COMMAND, padding);
        out.extend(PAD);
        out.resize(2 + padding, 0);
    }
    push_head(&mut out, MORE, header.len());
    out.extend(header);
    push_head(&mut out, 0, payload_len);
    out
}

#[derive(Debug, PartialEq)]
pub struct Received {
    pub header: Vec<u8>,
    /// What did not go to a destination.
    pub payload: Vec<u8>,
    /// Whether all of the payload went to a destination.
    pub placed: bool,
}

#[derive(Default)]
enum Expecting {
    #[default]
    Greeting,
    Ready,
    PadOrHeader,
    Header,
    Payload,
}

/// Holds at most two frames of `MAX_FRAME`, whatever the peer sends.
#[derive(Default)]
pub struct Decoder {
    expecting: Expecting,
    /// What has come of the current frame's flags and length.
    head: Vec<u8>,
    /// What has come of its body, or of the greeting.
    body: Vec<u8>,
    /// The first frame, while the second is awaited.
    header: Vec<u8>,
    /// The bytes of the second that have gone to a destination.
    placed: usize,
}

/// Reads until `into` has `len` bytes. After `WouldBlock` it keeps those that came.
fn fill(input: &mut impl Read, into: &mut Vec<u8>, len: usize) -> io::Result<()> {
    let missing = len.saturating_sub(into.len());
    into.reserve_exact(missing);
    if missing > 0 && input.take(missing as u64).read_to_end(into)? < missing {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    Ok(())
}

fn require(valid: bool) -> io::Result<()> {
    valid.then_some(()).ok_or(ErrorKind::InvalidData.into())
}

impl Decoder {
    /// Whether the peer's handshake has come.
    pub fn is_ready(&self) -> bool {
        !matches!(self.expecting, Expecting::Greeting | Expecting::Ready)
    }

    /// The next message. Call it again after `WouldBlock`; any other error ends the connection.
    ///
    /// Before each read of a payload, `place` gets the header and the payload's length, and may
    /// give a destination of that length. Once it gives none, the rest of the payload is returned.
    pub fn next<D: AsMut<[u8]>>(
        &mut self,
        input: &mut impl Read,
        place: impl FnMut(&[u8], usize) -> Option<D>,
    ) -> io::Result<Received> {
        loop {
            self.expecting = match self.expecting {
                Expecting::Greeting => {
                    self.greeting(input)?;
                    Expecting::Ready
                }
                Expecting::Ready => {
                    require(self.frame(input, COMMAND)?.starts_with(READY))?;
                    Expecting::PadOrHeader
                }
                Expecting::PadOrHeader => {
                    fill(input, &mut self.head, 1)?;
                    if self.head[0] & COMMAND != 0 {
                        require(self.frame(input, COMMAND)?.starts_with(PAD))?;
                    }
                    Expecting::Header
                }
                Expecting::Header => {
                    self.header = self.frame(input, MORE)?;
                    Expecting::Payload
                }
                Expecting::Payload => return self.payload(input, place),
            };
        }
    }

    fn greeting(&mut self, input: &mut impl Read) -> io::Result<()> {
        // Another protocol's client is turned away at its first byte.
        fill(input, &mut self.body, 1)?;
        require(self.body[0] == 0xff)?;
        fill(input, &mut self.body, GREETING)?;
        let greeting = take(&mut self.body);
        require(greeting[9] == 0x7f && greeting[10] >= 3 && greeting[12..].starts_with(MECHANISM))
    }

    /// The length of the current frame, which must have these flags.
    fn length(&mut self, input: &mut impl Read, flags: u8) -> io::Result<usize> {
        fill(input, &mut self.head, 2)?;
        require(self.head[0] & !LONG == flags)?;
        if self.head[0] & LONG != 0 {
            fill(input, &mut self.head, 9)?;
        }
        let len = (self.head[1..].iter()).fold(0, |len, &byte| len << 8 | u64::from(byte));
        require(len <= MAX_FRAME as u64).map(|()| len as usize)
    }

    /// The body of the current frame, less what has been placed.
    fn frame(&mut self, input: &mut impl Read, flags: u8) -> io::Result<Vec<u8>> {
        let len = self.length(input, flags)?;
        fill(input, &mut self.body, len - self.placed)?;
        self.head.clear();
        Ok(take(&mut self.body))
    }

    fn payload<D: AsMut<[u8]>>(
        &mut self,
        input: &mut impl Read,
        mut place: impl FnMut(&[u8], usize) -> Option<D>,
    ) -> io::Result<Received> {
        let len = self.length(input, 0)?;
        while self.placed < len
            && self.body.is_empty()
            && let Some(mut destination) = place(&self.header, len)
        {
            match input.read(&mut destination.as_mut()[self.placed..len])? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                count => self.placed += count,
            }
        }
        let payload = self.frame(input, 0)?;
        self.expecting = Expecting::PadOrHeader;
        Ok(Received {
            header: take(&mut self.header),
            payload,
            placed: take(&mut self.placed) == len && len > 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tcp::fuzz::{Random, rounds};

    /// Gives its bytes in pieces of any size, and often has none yet.
    struct Trickle<'a>(&'a [u8], &'a mut Random);

    impl Read for Trickle<'_> {
        fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
            match self.1.below(3) * (1 + self.1.below(100)) {
                0 => Err(ErrorKind::WouldBlock.into()),
                most => (&mut self.0).take(most as u64).read(into),
            }
        }
    }

    fn decode(mut input: impl Read) -> (Vec<Received>, ErrorKind) {
        let (mut decoder, mut messages) = (Decoder::default(), Vec::new());
        loop {
            match decoder
                .next(&mut input, |_, _| None::<Vec<u8>>)
                .map_err(|error| error.kind())
            {
                Ok(message) => messages.push(message),
                Err(ErrorKind::WouldBlock) => assert!(decoder.body.capacity() <= MAX_FRAME),
                Err(end) => return (messages, end),
            }
        }
    }

    #[test]
    fn fuzz_streams_decode_alike_however_they_are_cut() {
        rounds(5_000, |random| {
            let (mut bytes, mut sent) = (handshake("DEALER"), Vec::new());
            for _ in 0..random.below(4) {
                let [header, payload] = [(); 2].map(|()| {
                    let len = [0, 1, 255, 256, random.below(600)][random.below(5)];
                    Vec::from_iter((0..len).map(|_| random.below(256) as u8))
                });
                bytes.extend(before_payload(&header, payload.len()));
                bytes.extend(&payload);
                sent.push(Received {
                    header,
                    payload,
                    placed: false,
                });
            }
            let whole = (sent, ErrorKind::UnexpectedEof);
            assert_eq!(decode(Trickle(&bytes, random)), whole);
            for _ in 0..=random.below(8) {
                let place = random.below(bytes.len());
                bytes[place] = random.below(256) as u8;
            }
            assert_eq!(decode(Trickle(&bytes, random)), decode(&bytes[..]));
        });
    }

    #[test]
    fn fuzz_a_payload_is_placed_until_its_destination_is_withdrawn() {
        struct Shared<'a>(std::cell::RefMut<'a, [u8; 300]>);
        impl AsMut<[u8]> for Shared<'_> {
            fn as_mut(&mut self) -> &mut [u8] {
                &mut *self.0
            }
        }
        rounds(1_000, |random| {
            let sent = [(); 300].map(|()| 1 + random.below(255) as u8);
            let bytes = [&handshake("DEALER"), &before_payload(b"h", 300), &sent[..]].concat();
            let (memory, mut offers) = (std::cell::RefCell::new([0; 300]), 0..random.below(20));
            let (mut decoder, mut input) = (Decoder::default(), Trickle(&bytes, random));
            let mut place = |_: &[u8], _| offers.next().map(|_| Shared(memory.borrow_mut()));
            let received = loop {
                match decoder.next(&mut input, &mut place) {
                    Ok(received) => break received,
                    Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
                }
            };
            let memory = memory.into_inner();
            let (placed, untouched) = memory.split_at(300 - received.payload.len());
            assert_eq!([placed, &received.payload].concat(), sent);
            assert!(untouched.iter().all(|&byte| byte == 0));
            assert_eq!(received.placed, untouched.is_empty());
        });
    }

    #[test]
    fn a_large_payload_is_padded_where_its_header_leaves_room() {
        for len in 0..300 {
            let (header, payload) = (vec![1; len], vec![2; LARGE]);
            let before = before_payload(&header, LARGE);
            assert!(len > 239 || before.len() == PAYLOAD_START, "{len}");
            let bytes = [&handshake("DEALER")[..], &before, &payload].concat();
            let sent = Received {
                header,
                payload,
                placed: false,
            };
            assert_eq!(decode(&bytes[..]).0, [sent]);
        }
    }

    #[test]
    fn what_is_not_a_message_of_two_frames_is_refused() {
        let hello = handshake("DEALER");
        let too_long = [&[MORE | LONG][..], &(MAX_FRAME as u64 + 1).to_be_bytes()].concat();
        for bytes in [
            b"G".to_vec(),
            [&hello[..12], b"CURVE", &hello[17..]].concat(),
            [&hello[..GREETING], &before_payload(b"", 0)].concat(),
            [&hello[..], &[0, 0]].concat(),
            [&hello[..], &[MORE, 0, MORE, 0]].concat(),
            [hello, too_long].concat(),
        ] {
            assert_eq!(decode(&bytes[..]), (vec![], ErrorKind::InvalidData));
        }
    }
}
