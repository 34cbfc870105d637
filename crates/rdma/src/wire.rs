//! What a reader and an owner tell each other: little-endian 64-bit words.

use ferrule_transfer::{Error, Kind, Result};

/// How to reach a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Endpoint {
    pub gid: [u8; 16],
    pub lid: u32,
    pub needs_grh: u32,
    pub mtu: u32,
    pub max_message: u32,
    pub reads_served: u32,
    pub number: u32,
    pub sequence: u32,
}

/// How to reach a registered buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grant {
    /// The index of the owner's port.
    pub nic: usize,
    pub ethernet: bool,
    pub base: u64,
    pub rkey: u32,
}

#[derive(Debug, PartialEq)]
pub enum SetupRequest {
    /// Answered with a `Grant`.
    Register,
    /// Answered with an `Endpoint`. `id` is random, so only its reader can retire a connection.
    Connect {
        nic: usize,
        id: u64,
        endpoint: Endpoint,
        retired: Vec<u64>,
    },
}

fn pack(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

fn unpack(bytes: &[u8]) -> Result<Vec<u64>> {
    match bytes.as_chunks() {
        (words, []) => Ok(words.iter().copied().map(u64::from_le_bytes).collect()),
        _ => Err(malformed()),
    }
}

pub fn malformed() -> Error {
    let message = "An rdma message is malformed. Run one version of Ferrule on both ends.";
    Error::new(Kind::Failed, message)
}

impl Endpoint {
    fn words(&self) -> [u64; 9] {
        let gid = u128::from_le_bytes(self.gid);
        [
            gid as u64,
            (gid >> 64) as u64,
            self.lid.into(),
            self.needs_grh.into(),
            self.mtu.into(),
            self.max_message.into(),
            self.reads_served.into(),
            self.number.into(),
            self.sequence.into(),
        ]
    }

    fn from_words(words: &[u64; 9]) -> Self {
        let [
            _,
            _,
            lid,
            needs_grh,
            mtu,
            max_message,
            reads_served,
            number,
            sequence,
        ] = words.map(|word| word as u32);
        let gid = (u128::from(words[0]) | u128::from(words[1]) << 64).to_le_bytes();
        Self {
            gid,
            lid,
            needs_grh,
            mtu,
            max_message,
            reads_served,
            number,
            sequence,
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        pack(self.words())
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let words = unpack(bytes)?.try_into().map_err(|_| malformed())?;
        Ok(Self::from_words(&words))
    }
}

impl Grant {
    pub fn encode(&self) -> Vec<u8> {
        pack([
            self.nic as u64,
            self.ethernet.into(),
            self.base,
            self.rkey.into(),
        ])
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let [nic, ethernet, base, rkey] = unpack(bytes)?[..] else {
            return Err(malformed());
        };
        Ok(Self {
            nic: nic as usize,
            ethernet: ethernet != 0,
            base,
            rkey: rkey as u32,
        })
    }
}

impl SetupRequest {
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Register => pack([1]),
            Self::Connect {
                nic,
                id,
                endpoint,
                retired,
            } => pack([&[2, *nic as u64, *id][..], &endpoint.words(), retired].concat()),
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        match &unpack(bytes)?[..] {
            [1] => Ok(Self::Register),
            [2, nic, id, rest @ ..] => {
                let (endpoint, retired) = rest.split_first_chunk().ok_or_else(malformed)?;
                let endpoint = Endpoint::from_words(endpoint);
                Ok(Self::Connect {
                    nic: *nic as usize,
                    id: *id,
                    endpoint,
                    retired: retired.into(),
                })
            }
            _ => Err(malformed()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_survives_the_wire_and_a_cut_one_is_refused() {
        let endpoint = Endpoint::from_words(&[u64::MAX - 1, 2, 3, 4, 5, 6, 7, 8, 9]);
        let ask = SetupRequest::Connect {
            nic: 1,
            id: u64::MAX,
            endpoint,
            retired: vec![7],
        };
        let bytes = ask.encode();
        assert_eq!(SetupRequest::decode(&bytes).unwrap(), ask);
        assert!((0..bytes.len() - 8).all(|len| SetupRequest::decode(&bytes[..len]).is_err()));
    }
}
