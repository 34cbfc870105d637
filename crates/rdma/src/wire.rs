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

/// How to reach a registered buffer through one of its owner's ports.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grant {
    pub port: usize,
    pub base: u64,
    pub rkey: u32,
}

/// A port of one end, and its standing for the memory at that end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Port {
    /// Its index in its own process.
    pub index: usize,
    pub tier: u32,
    pub ethernet: bool,
    pub gigabits: u32,
    pub gid: [u8; 16],
}

/// The ports through which an owner serves a buffer.
#[derive(Debug, PartialEq)]
pub struct Offer {
    /// The buffer is registered for one port already.
    pub grant: Grant,
    /// 0 for the host, or else a number for each GPU. Buffers of one place have the same tiers.
    pub place: u64,
    /// False if the owner's memlock limit has no room for a registration with each device.
    pub may_stripe: bool,
    /// Best first.
    pub ports: Vec<Port>,
}

#[derive(Debug, PartialEq)]
pub enum SetupRequest {
    /// Answered with an `Offer`, whose grant is for `prefer` if that port may serve the buffer.
    Offer { prefer: Option<usize> },
    /// Answered with a `Grant`.
    Register { port: usize },
    /// Answered with an `Endpoint`. `id` is random, so only its reader can retire a connection.
    Connect {
        port: usize,
        id: u64,
        endpoint: Endpoint,
    },
    /// Closes the owner's end of these connections.
    Retire(Vec<u64>),
    /// Answered with one byte: 1 if the port is up.
    IsUp { port: usize },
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

fn gid_words(gid: [u8; 16]) -> [u64; 2] {
    let whole = u128::from_le_bytes(gid);
    [whole as u64, (whole >> 64) as u64]
}

fn gid_from(low: u64, high: u64) -> [u8; 16] {
    (u128::from(low) | u128::from(high) << 64).to_le_bytes()
}

pub fn malformed() -> Error {
    let message = "An rdma message is malformed. Run one version of Ferrule on both ends.";
    Error::new(Kind::Failed, message)
}

impl Endpoint {
    fn words(&self) -> [u64; 9] {
        let [low, high] = gid_words(self.gid);
        [
            low,
            high,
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
        Self {
            gid: gid_from(words[0], words[1]),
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
    fn words(&self) -> [u64; 3] {
        [self.port as u64, self.base, self.rkey.into()]
    }

    fn from_words(&[port, base, rkey]: &[u64; 3]) -> Self {
        Self {
            port: port as usize,
            base,
            rkey: rkey as u32,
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

impl Port {
    fn words(&self) -> [u64; 6] {
        let [low, high] = gid_words(self.gid);
        [
            self.index as u64,
            self.tier.into(),
            self.ethernet.into(),
            self.gigabits.into(),
            low,
            high,
        ]
    }

    fn from_words(&[index, tier, ethernet, gigabits, low, high]: &[u64; 6]) -> Self {
        Self {
            index: index as usize,
            tier: tier as u32,
            ethernet: ethernet != 0,
            gigabits: gigabits as u32,
            gid: gid_from(low, high),
        }
    }
}

impl Offer {
    pub fn encode(&self) -> Vec<u8> {
        let head = self
            .grant
            .words()
            .into_iter()
            .chain([self.place, self.may_stripe.into()]);
        pack(head.chain(self.ports.iter().flat_map(Port::words)))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let words = unpack(bytes)?;
        let Some((grant, [place, may_stripe, ports @ ..])) = words.split_first_chunk() else {
            return Err(malformed());
        };
        let (ports @ [_, ..], []) = ports.as_chunks() else {
            return Err(malformed());
        };
        Ok(Self {
            grant: Grant::from_words(grant),
            place: *place,
            may_stripe: *may_stripe != 0,
            ports: ports.iter().map(Port::from_words).collect(),
        })
    }
}

/// Requests 1 and 2 were those of release 0.1.0, and are refused.
impl SetupRequest {
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Offer { prefer } => pack([3].into_iter().chain(prefer.map(|port| port as u64))),
            Self::Register { port } => pack([4, *port as u64]),
            Self::Connect { port, id, endpoint } => {
                pack([5, *port as u64, *id].into_iter().chain(endpoint.words()))
            }
            Self::Retire(ids) => pack([&[6], &ids[..]].concat()),
            Self::IsUp { port } => pack([7, *port as u64]),
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Ok(match &unpack(bytes)?[..] {
            [3] => Self::Offer { prefer: None },
            [3, port] => Self::Offer {
                prefer: Some(*port as usize),
            },
            [4, port] => Self::Register {
                port: *port as usize,
            },
            [5, port, id, rest @ ..] => Self::Connect {
                port: *port as usize,
                id: *id,
                endpoint: Endpoint::from_words(rest.try_into().map_err(|_| malformed())?),
            },
            [6, ids @ ..] => Self::Retire(ids.into()),
            [7, port] => Self::IsUp {
                port: *port as usize,
            },
            _ => return Err(malformed()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_survives_the_wire_and_a_cut_one_is_refused() {
        let endpoint = Endpoint::from_words(&[u64::MAX - 1, 2, 3, 4, 5, 6, 7, 8, 9]);
        let ask = SetupRequest::Connect {
            port: 1,
            id: u64::MAX,
            endpoint,
        };
        let bytes = ask.encode();
        assert_eq!(SetupRequest::decode(&bytes).unwrap(), ask);
        assert!((0..bytes.len()).all(|len| SetupRequest::decode(&bytes[..len]).is_err()));
    }

    #[test]
    fn an_offer_survives_the_wire_and_a_cut_one_is_refused() {
        let offer = Offer {
            grant: Grant::from_words(&[1, u64::MAX, 3]),
            place: 4,
            may_stripe: true,
            ports: vec![Port::from_words(&[1, 2, 1, 400, 5, u64::MAX])],
        };
        let bytes = offer.encode();
        assert_eq!(Offer::decode(&bytes).unwrap(), offer);
        assert!((0..bytes.len()).all(|len| Offer::decode(&bytes[..len]).is_err()));
    }
}
