//! What a reader and the owner of a GPU buffer tell each other. Both are on one host, so numbers
//! are plain little-endian 64-bit words.

#![forbid(unsafe_code)]

use ferrule_cuda_dl::Allocation;

/// The most allocations that one `Share` exports, since each may take a descriptor at both ends.
pub const SHARED_AT_ONCE: usize = 32;

#[derive(Debug, PartialEq)]
pub enum Request {
    /// Answered with a `Location`.
    Locate,
    /// Answered with a `Shared` for each allocation from `first` on, up to `SHARED_AT_ONCE`. The
    /// owner keeps their descriptors open until the next request with this `token`.
    Share { token: u64, first: usize },
}

/// Where a buffer is in its owner.
#[derive(Debug, PartialEq)]
pub struct Location {
    pub address: usize,
    pub pci_address: String,
    /// Those that hold it, in order.
    pub allocations: Vec<Allocation>,
    /// Its one allocation's IPC handle. Virtual memory has none, and is shared in pieces.
    pub handle: Option<[u8; 64]>,
}

/// An exported allocation.
#[derive(Debug, PartialEq)]
pub enum Shared {
    /// The number of a descriptor in the owner.
    Descriptor(i32),
    Fabric([u8; 64]),
}

fn pack(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

/// Takes the first `N` bytes off `bytes`.
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let first;
    (first, *bytes) = bytes.split_first_chunk()?;
    Some(*first)
}

fn word(bytes: &mut &[u8]) -> Option<u64> {
    take(bytes).map(u64::from_le_bytes)
}

impl Request {
    pub fn encode(&self) -> Vec<u8> {
        match *self {
            Self::Locate => Vec::new(),
            Self::Share { token, first } => pack([token, first as u64]),
        }
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        if bytes.is_empty() {
            return Some(Self::Locate);
        }
        let (token, first) = (word(&mut bytes)?, word(&mut bytes)? as usize);
        Some(Self::Share { token, first })
    }
}

impl Location {
    pub fn encode(&self) -> Vec<u8> {
        let head = [
            self.address as u64,
            self.handle.is_some().into(),
            self.allocations.len() as u64,
        ];
        let allocations = self
            .allocations
            .iter()
            .flat_map(|it| [it.base as u64, it.len as u64, it.id]);
        let words = pack(head.into_iter().chain(allocations));
        [
            &words[..],
            &self.handle.unwrap_or([0; 64]),
            self.pci_address.as_bytes(),
        ]
        .concat()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        let (address, has_handle, count) = (word(bytes)? as usize, word(bytes)? != 0, word(bytes)?);
        let allocation = |_| {
            Some(Allocation {
                base: word(bytes)? as usize,
                len: word(bytes)? as usize,
                id: word(bytes)?,
            })
        };
        Some(Self {
            address,
            allocations: (0..count).map(allocation).collect::<Option<_>>()?,
            handle: Some(take(bytes)?).filter(|_| has_handle),
            pci_address: String::from_utf8(bytes.to_vec()).ok()?,
        })
    }
}

impl Shared {
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Descriptor(number) => [&[0][..], &number.to_le_bytes()].concat(),
            Self::Fabric(handle) => [&[1][..], handle].concat(),
        }
    }

    /// Takes the first off `bytes`.
    pub fn decode(bytes: &mut &[u8]) -> Option<Self> {
        match take(bytes)? {
            [0] => take(bytes).map(i32::from_le_bytes).map(Self::Descriptor),
            _ => take(bytes).map(Self::Fabric),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_survives_the_wire() {
        let location = Location {
            address: 5 << 30,
            pci_address: "0000:3b:00.0".into(),
            allocations: vec![
                Allocation {
                    base: 1,
                    len: 2,
                    id: 3
                };
                2
            ],
            handle: Some([7; 64]),
        };
        let bytes = location.encode();
        assert_eq!(Location::decode(&bytes[..135]), None);
        assert_eq!(Location::decode(&bytes), Some(location));
    }
}
