//! The first bytes of a connection. Every message here has a fixed length, so a peer that has
//! not proved itself cannot make a node allocate.
//!
//! On one host: `opening` (with the proof) and `hello`, in the clear and with no answer.
//! Between hosts: `opening` (with the first Noise message), `answer` (with the second), and then
//! `hello` as the first encrypted record. The first Noise message can be replayed, so only that
//! record admits the peer.

use std::io;
use std::time::Duration;

use subtle::ConstantTimeEq;

use crate::cipher::HANDSHAKE_LEN;

const MAGIC: &[u8; 8] = b"ferrule\0";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const BANNER_LEN: usize = 24;
const NAME_LEN: usize = 48;
/// What the Noise handshake authenticates of the opening: the banner and the proc's name.
pub const PROLOGUE_LEN: usize = BANNER_LEN + NAME_LEN;
pub const OPENING_LEN: usize = PROLOGUE_LEN + HANDSHAKE_LEN;
pub const ANSWER_LEN: usize = BANNER_LEN + 1 + HANDSHAKE_LEN;
pub const HELLO_LEN: usize = NAME_LEN + 5;

/// A job's secret. One half keys the encryption; the other is shown to peers on the same host.
#[derive(Clone)]
pub struct Secret {
    pub(crate) key: [u8; 32],
    pub(crate) proof: [u8; 32],
}

impl Secret {
    pub fn new(bytes: &[u8]) -> io::Result<Self> {
        match bytes.as_chunks() {
            (&[key, proof], []) => Ok(Self { key, proof }),
            _ => Err(invalid("a job's secret has 64 bytes".into())),
        }
    }

    pub(crate) fn matches_proof(&self, opening: &[u8]) -> bool {
        opening[PROLOGUE_LEN..][..32].ct_eq(&self.proof).into()
    }
}

/// What a dialer asks of the node that it has reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub inbox: String,
    /// Hold the connection if the inbox is not open yet, as for an actor still being spawned.
    pub wait: bool,
    /// Exchange heartbeats in place of messages, and end after this much silence.
    pub heartbeat: Option<Duration>,
}

/// Whom to dial. An empty `proc` is whichever node listens on the TCP port itself.
#[derive(Clone)]
pub struct Target {
    pub proc: String,
    pub hello: Hello,
    pub secret: Secret,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    Accepted = 0,
    OtherVersion = 1,
    WrongKey = 2,
    NoSuchProc = 3,
}

fn invalid(text: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, text)
}

fn is_name(name: &[u8]) -> bool {
    name.iter()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-.+".contains(byte))
}

fn put_name(out: &mut Vec<u8>, name: &str, width: usize) -> io::Result<()> {
    if name.len() > width || !is_name(name.as_bytes()) {
        return Err(invalid(format!("{name:?} cannot name a proc or an inbox")));
    }
    out.extend_from_slice(name.as_bytes());
    out.resize(out.len() + width - name.len(), 0);
    Ok(())
}

fn get_name(field: &[u8]) -> Option<&str> {
    let name = field.split(|&byte| byte == 0).next()?;
    str::from_utf8(name).ok().filter(|_| is_name(name))
}

fn banner() -> Vec<u8> {
    let mut banner = [MAGIC, VERSION.as_bytes()].concat();
    banner.resize(BANNER_LEN, 0);
    banner
}

/// Whether `bytes` could be the start of a banner.
pub fn may_be_ferrule(bytes: &[u8]) -> bool {
    bytes
        .iter()
        .zip(MAGIC)
        .all(|(byte, expected)| byte == expected)
}

/// The version in a peer's banner, if it is not ours.
pub fn other_version(message: &[u8]) -> Option<&str> {
    (message[..BANNER_LEN] != banner())
        .then(|| get_name(&message[MAGIC.len()..BANNER_LEN]).unwrap_or("unknown"))
}

pub fn version_mismatch(theirs: &str, ours: &str) -> String {
    format!("it runs Ferrule {theirs} and this process runs {ours}; use one version on both")
}

pub fn refuse_version(dialer: &str) -> String {
    version_mismatch(VERSION, dialer)
}

pub fn prologue(proc: &str) -> io::Result<Vec<u8>> {
    let mut bytes = banner();
    put_name(&mut bytes, proc, NAME_LEN)?;
    Ok(bytes)
}

pub fn proc_of(opening: &[u8]) -> Option<&str> {
    get_name(&opening[BANNER_LEN..PROLOGUE_LEN])
}

pub fn answer(status: Status, handshake: &[u8; HANDSHAKE_LEN]) -> Vec<u8> {
    [&banner()[..], &[status as u8], handshake].concat()
}

/// The second Noise message, or why the peer refused.
pub fn parse_answer(answer: &[u8]) -> io::Result<&[u8]> {
    let refusal = match (other_version(answer), answer[BANNER_LEN]) {
        (Some(theirs), _) => version_mismatch(theirs, VERSION),
        (None, 0) => return Ok(&answer[BANNER_LEN + 1..]),
        (None, 2) => "it holds another key; use one key file on both sides".into(),
        (None, _) => return Err(io::Error::other("that proc is not running on its host")),
    };
    Err(io::Error::new(io::ErrorKind::PermissionDenied, refusal))
}

impl Hello {
    pub(crate) fn encode(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(HELLO_LEN);
        put_name(&mut bytes, &self.inbox, NAME_LEN)?;
        bytes.push(self.wait.into());
        let millis = self.heartbeat.map_or(0, |heartbeat| {
            heartbeat.as_millis().clamp(1, u32::MAX.into())
        });
        bytes.extend_from_slice(&(millis as u32).to_le_bytes());
        Ok(bytes)
    }

    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let (name, rest) = bytes.split_at_checked(NAME_LEN)?;
        let (&wait, millis) = rest.split_first()?;
        let millis = u32::from_le_bytes(millis.try_into().ok()?);
        Some(Self {
            inbox: get_name(name)?.to_owned(),
            wait: wait != 0,
            heartbeat: (millis > 0).then(|| Duration::from_millis(millis.into())),
        })
    }
}
