//! Encryption between hosts: the Noise protocol, from the `snow` crate.

use std::io;

use snow::{Builder, HandshakeState, StatelessTransportState};

/// Both sides prove that they hold the key, and fresh X25519 keys give forward secrecy.
const SESSION: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
/// One message to the holder of a public key.
const ONE_WAY: &str = "Noise_N_25519_ChaChaPoly_BLAKE2s";

pub const TAG_LEN: usize = 16;
/// Either message of the handshake: a public key and a tag.
pub const HANDSHAKE_LEN: usize = 32 + TAG_LEN;
/// Noise caps a message at 65,535 bytes.
pub const MAX_PLAIN: usize = u16::MAX as usize - TAG_LEN;

pub fn failure(error: snow::Error) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("encryption failed: {error}"),
    )
}

fn builder(pattern: &str) -> Result<Builder<'static>, snow::Error> {
    Ok(Builder::new(pattern.parse()?))
}

/// `prologue` is what went before in the clear; the handshake fails if it was altered.
pub fn handshake(key: &[u8; 32], prologue: &[u8], dialing: bool) -> io::Result<HandshakeState> {
    let build = || {
        let builder = builder(SESSION)?.psk(0, key)?.prologue(prologue)?;
        if dialing {
            builder.build_initiator()
        } else {
            builder.build_responder()
        }
    };
    build().map_err(failure)
}

/// A record is a two-byte length and a Noise message. Each direction counts its own records.
pub struct Cipher(StatelessTransportState);

impl Cipher {
    pub fn new(finished: HandshakeState) -> io::Result<Self> {
        finished
            .into_stateless_transport_mode()
            .map(Self)
            .map_err(failure)
    }

    /// Appends one record to `out`.
    pub fn seal(&self, nonce: u64, plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        let len = plain.len() + TAG_LEN;
        out.extend_from_slice(&(len as u16).to_le_bytes());
        let start = out.len();
        out.resize(start + len, 0);
        self.0
            .write_message(nonce, plain, &mut out[start..])
            .map(drop)
            .map_err(failure)
    }

    /// Decrypts a record without its length, and returns the part of `out` that it filled.
    pub fn open<'a>(&self, nonce: u64, sealed: &[u8], out: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let len = self.0.read_message(nonce, sealed, out).map_err(failure)?;
        Ok(&out[..len])
    }
}

/// A fresh private and public key for [`seal_for`].
pub fn key_pair() -> io::Result<(Vec<u8>, Vec<u8>)> {
    let pair = builder(ONE_WAY)
        .and_then(|b| b.generate_keypair())
        .map_err(failure)?;
    Ok((pair.private, pair.public))
}

fn check_len(key: &[u8]) -> io::Result<()> {
    if key.len() == 32 {
        Ok(())
    } else {
        Err(failure(snow::Error::Input))
    }
}

/// Encrypts a short message so that only the holder of the private key can read it.
pub fn seal_for(public: &[u8], plain: &[u8]) -> io::Result<Vec<u8>> {
    check_len(public)?;
    let mut sealed = vec![0; plain.len() + HANDSHAKE_LEN];
    builder(ONE_WAY)
        .and_then(|b| b.remote_public_key(public)?.build_initiator())
        .and_then(|mut state| state.write_message(plain, &mut sealed))
        .map_err(failure)?;
    Ok(sealed)
}

pub fn unseal(private: &[u8], sealed: &[u8]) -> io::Result<Vec<u8>> {
    check_len(private)?;
    let mut plain = vec![0; sealed.len()];
    let len = builder(ONE_WAY)
        .and_then(|b| b.local_private_key(private)?.build_responder())
        .and_then(|mut state| state.read_message(sealed, &mut plain))
        .map_err(failure)?;
    plain.truncate(len);
    Ok(plain)
}
