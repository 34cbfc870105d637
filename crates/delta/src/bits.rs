//! Streams of bits, lowest first, and the two codes for numbers.
//!
//! A Rice code of order k has `n >> k` in unary, then k bits. It suits the gaps between rare
//! events. An Exp-Golomb code has the number's length in unary, and so suits a long tail.

/// The most bits that one `put` or `peek` handles: a word, less a byte that is partly used.
const MOST: u32 = 56;

fn low(value: u64, bits: u32) -> u64 {
    value & ((1 << bits) - 1)
}

#[derive(Default)]
pub struct Writer {
    bytes: Vec<u8>,
    /// The whole bytes written. `pending` has `count` more bits.
    len: usize,
    pending: u64,
    count: u32,
}

impl Writer {
    /// Makes room for this many more bytes. Writing beyond that panics.
    pub fn reserve(&mut self, bytes: usize) {
        let needed = self.len + bytes + 8;
        if self.bytes.len() < needed {
            self.bytes.resize(needed, 0);
        }
    }

    #[inline(always)]
    fn put(&mut self, value: u64, bits: u32) {
        self.pending |= value << self.count;
        self.count += bits;
        self.bytes[self.len..self.len + 8].copy_from_slice(&self.pending.to_le_bytes());
        self.len += self.count as usize / 8;
        self.pending >>= self.count & !7;
        self.count &= 7;
    }

    /// `zeros` zeros, a one, and then `bits` bits.
    #[inline(always)]
    fn code(&mut self, zeros: u32, value: u64, bits: u32) {
        if zeros + 1 + bits <= MOST {
            self.put((value << 1 | 1) << zeros, zeros + 1 + bits);
        } else {
            self.long_code(zeros, value, bits);
        }
    }

    #[inline(always)]
    fn long_code(&mut self, zeros: u32, value: u64, bits: u32) {
        for _ in 0..zeros / MOST {
            self.put(0, MOST);
        }
        self.put(1 << (zeros % MOST), zeros % MOST + 1);
        self.put(low(value, 32), bits.min(32));
        self.put(value >> 32, bits.saturating_sub(32));
    }

    #[inline(always)]
    pub fn rice(&mut self, number: u32, order: u32) {
        self.code(number >> order, low(number.into(), order), order);
    }

    /// `number + 2^order` must fit in 64 bits.
    #[inline(always)]
    pub fn golomb(&mut self, number: u64, order: u32) {
        let shifted = number + (1 << order);
        let bits = (shifted | 1).ilog2();
        self.code(bits - order, low(shifted, bits), bits);
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.bytes.truncate(self.len + usize::from(self.count > 0));
        self.bytes
    }
}

pub struct Reader<'a> {
    bytes: &'a [u8],
    /// In bits.
    at: usize,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    pub fn is_at_end(&self) -> bool {
        self.at.div_ceil(8) == self.bytes.len()
    }

    /// At least the next `MOST` bits. Those beyond the end are zero.
    #[inline(always)]
    fn peek(&self) -> u64 {
        let rest = self.bytes.get(self.at / 8..).unwrap_or_default();
        let word = match rest.first_chunk() {
            Some(word) => u64::from_le_bytes(*word),
            None => rest.iter().rfold(0, |word, &b| word << 8 | u64::from(b)),
        };
        word >> (self.at % 8)
    }

    #[inline(always)]
    fn take(&mut self, bits: u32) -> u64 {
        let value = low(self.peek(), bits);
        self.at += bits as usize;
        value
    }

    /// Reads zeros, a one, and then `bits(zeros)` bits. Gives the zeros and those bits.
    #[inline(always)]
    fn code(&mut self, bits: impl Fn(u32) -> u32) -> Option<(u32, u64)> {
        let word = self.peek();
        let zeros = word.trailing_zeros();
        let length = zeros + 1 + bits(zeros);
        if length <= MOST {
            self.at += length as usize;
            return Some((zeros, low(word >> zeros >> 1, bits(zeros))));
        }
        let mut zeros = 0;
        while self.take(1) == 0 {
            zeros += 1;
            if self.at > self.bytes.len() * 8 || zeros > 1 << 24 {
                return None;
            }
        }
        let bits = Some(bits(zeros)).filter(|&bits| bits < 64)?;
        let first = self.take(bits.min(32));
        Some((zeros, first | self.take(bits.saturating_sub(32)) << 32))
    }

    /// `order` is below 32.
    #[inline(always)]
    pub fn rice(&mut self, order: u32) -> Option<u64> {
        let (zeros, rest) = self.code(|_| order)?;
        Some(u64::from(zeros) << order | rest)
    }

    /// `order` is below 64.
    #[inline(always)]
    pub fn golomb(&mut self, order: u32) -> Option<u64> {
        let (zeros, rest) = self.code(|zeros| zeros + order)?;
        Some((1 << (zeros + order) | rest) - (1 << order))
    }
}
