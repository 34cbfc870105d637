//! Fuzzes the owner's side of the wire against plain indexing.
//!
//! `FERRULE_FUZZ_SECONDS=600 FERRULE_FUZZ_SEED=7 cargo test --release -p ferrule-transfer fuzz`
//! runs it for longer. Case `n` of a seed is always the same, but for the buffers' keys.

use std::sync::Arc;
use std::time::Instant;

use super::handler::Handler;
use super::wire;
use crate::{Key, Memory, registry};

const QUICK_CASES: u64 = 100_000;
const SIZE: usize = 200;
/// A margin, a writable buffer, a margin, a read-only buffer and a margin, each of `SIZE`.
const ARENA: usize = 5 * SIZE;
const STARTS: [usize; 2] = [SIZE, 3 * SIZE];
/// No buffer and no payload ever holds this byte.
const MARGIN: u8 = 0xff;

/// SplitMix64.
pub struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.next() % limit as u64) as usize
    }

    /// Mostly `usual`, and otherwise near a power of two, where sums and products wrap.
    fn or_extreme(&mut self, usual: u64) -> u64 {
        match self.below(24) {
            0 => (1u64 << self.below(64)).wrapping_add(self.below(3) as u64) - 1,
            1 => (1u64 << self.below(64)).wrapping_neg(),
            _ => usual,
        }
    }

    fn number(&mut self, limit: usize) -> u64 {
        let usual = self.below(limit) as u64;
        self.or_extreme(usual)
    }
}

/// A range as it is on the wire, where nothing need make sense.
struct Claim {
    write: bool,
    buffer: usize,
    start: u64,
    len: u64,
    offset: u64,
    run: u64,
    dims: Vec<(u64, i64)>,
}

impl Claim {
    fn new(random: &mut Random) -> Self {
        let dims: Vec<_> = (0..random.below(4))
            .map(|_| {
                (
                    random.number(5),
                    (random.number(40) as i64).wrapping_sub(12),
                )
            })
            .collect();
        let run = random.number(9);
        let total = dims
            .iter()
            .fold(run, |total, dim| total.wrapping_mul(dim.0));
        let total = total.min(300) as usize;
        let start = random.below(total + 1);
        Self {
            write: random.below(2) == 0,
            buffer: usize::from(random.below(4) == 0),
            start: random.or_extreme(start as u64),
            len: random.number(total - start + 1),
            offset: random.number(SIZE + 2),
            run,
            dims,
        }
    }

    fn encode(&self, keys: &[Key; 2], out: &mut Vec<u8>) {
        out.extend([u8::from(self.write), self.dims.len() as u8]);
        out.extend(keys[self.buffer].0);
        let dims = self.dims.iter().flat_map(|dim| [dim.0, dim.1 as u64]);
        for number in [self.start, self.len, self.offset, self.run]
            .into_iter()
            .chain(dims)
        {
            out.extend(number.to_le_bytes());
        }
    }

    /// Where in the arena each byte lies, or None if the owner must refuse.
    fn places(&self) -> Option<Vec<usize>> {
        let sizes = || self.dims.iter().map(|dim| dim.0).chain([self.run]);
        let total = match sizes().any(|size| size == 0) {
            true => 0,
            false => i64::try_from(sizes().try_fold(1, u64::checked_mul)?).ok()? as u64,
        };
        let (mut first, mut end) = (i128::from(self.offset), i128::from(self.offset));
        if total > 0 {
            for &(count, stride) in &self.dims {
                let reach = i128::from(count - 1) * i128::from(stride);
                (first, end) = (first + reach.min(0), end + reach.max(0));
            }
            end += i128::from(self.run);
        }
        let allowed = first >= 0
            && end <= SIZE as i128
            && self.start.checked_add(self.len)? <= total
            && self.len <= wire::MAX_PAYLOAD as u64
            && !(self.write && self.buffer == 1);
        let place = |position: u64| {
            let mut at = i128::from(self.offset + position % self.run);
            let mut rest = position / self.run;
            for &(count, stride) in self.dims.iter().rev() {
                at += i128::from(rest % count) * i128::from(stride);
                rest /= count;
            }
            STARTS[self.buffer] + at as usize
        };
        allowed.then(|| (self.start..self.start + self.len).map(place).collect())
    }
}

/// The reply to sound claims, whose writes it makes in `arena`.
fn expected(claims: &[Claim], payload: &[u8], arena: &mut [u8]) -> Option<Vec<u8>> {
    let places: Vec<_> = claims.iter().map(Claim::places).collect::<Option<_>>()?;
    let writes = claims.iter().filter(|claim| claim.write);
    if writes.map(|claim| claim.len).sum::<u64>() != payload.len() as u64
        || places.iter().map(Vec::len).sum::<usize>() > wire::MAX_PAYLOAD
    {
        return None;
    }
    let (mut reply, mut payload) = (Vec::new(), payload.iter());
    for (claim, places) in claims.iter().zip(places) {
        for at in places {
            match claim.write {
                true => arena[at] = *payload.next()?,
                false => reply.push(arena[at]),
            }
        }
    }
    Some(reply)
}

fn damage(header: &mut Vec<u8>, random: &mut Random) {
    for _ in 0..=random.below(3) {
        let at = random.below(header.len() + 1);
        match random.below(5) {
            0 => header.truncate(at),
            1 => header.insert(at, random.next() as u8),
            2 => header.extend_from_within(at..),
            3 if at < header.len() => header[at] ^= 1 << random.below(8),
            _ if at < header.len() => header[at] = random.next() as u8,
            _ => {}
        }
    }
}

struct Owner {
    handler: Handler,
    arena: *mut [u8; ARENA],
    keys: [Key; 2],
}

impl Owner {
    fn new() -> Self {
        let byte = |at: usize| {
            if at / SIZE % 2 == 1 {
                at % 251
            } else {
                MARGIN.into()
            }
        };
        let arena = Box::into_raw(Box::new(std::array::from_fn(|at| byte(at) as u8)));
        let mut owner = Self {
            handler: Handler::default(),
            arena,
            keys: [Key([0; 16]); 2],
        };
        owner.register_dropped();
        owner
    }

    /// Damage can turn a request into a drop.
    fn register_dropped(&mut self) {
        for (buffer, key) in self.keys.iter_mut().enumerate() {
            if registry::lease(key).is_err() {
                let address = self.arena as usize + STARTS[buffer];
                // SAFETY: the range lies within the arena, which is never freed.
                let memory = unsafe { Memory::new(address, SIZE, buffer == 0, None, Arc::new(())) };
                *key = registry::register(memory, None).key();
            }
        }
    }

    fn contents(&self) -> [u8; ARENA] {
        // SAFETY: the arena is never freed, and only this thread writes it.
        unsafe { *self.arena }
    }

    /// Says whether the owner moved any byte.
    fn try_case(&mut self, seed: u64, case: u64) -> bool {
        let random = &mut Random(Random(seed).next() ^ Random(case).next());
        let claims: Vec<_> = (0..=random.below(3)).map(|_| Claim::new(random)).collect();
        let mut header = wire::Request::Move(Vec::new()).encode(random.next());
        claims
            .iter()
            .for_each(|claim| claim.encode(&self.keys, &mut header));
        let written = claims.iter().filter(|claim| claim.write);
        let size = written.map(|claim| claim.len.min(4096)).sum();
        let size = random.or_extreme(size).min(1 << 14);
        let payload: Vec<_> = (0..size)
            .map(|_| random.below(MARGIN.into()) as u8)
            .collect();
        let damaged = random.below(3) == 0;
        if damaged {
            damage(&mut header, random);
        }

        let mut before = self.contents();
        let reply = self
            .handler
            .handle(&header, &payload)
            .map(|reply| reply.to_vec());
        let (after, name) = (self.contents(), format_args!("seed {seed}, case {case}"));
        if let Err(error) = &reply {
            let sent = wire::decode_status(&wire::encode_error(error)).unwrap_err();
            assert_eq!(
                (sent.kind, &sent.message),
                (error.kind, &error.message),
                "{name}"
            );
            assert!(after == before, "{name}: a refused request changed a byte");
        }
        if damaged {
            let writable = STARTS[0]..STARTS[0] + SIZE;
            before[writable.clone()].copy_from_slice(&after[writable]);
            let leaked = reply.as_ref().is_ok_and(|reply| reply.contains(&MARGIN));
            assert!(!leaked, "{name}: a byte outside the buffers was read");
            self.register_dropped();
        } else {
            let expected = expected(&claims, &payload, &mut before);
            assert_eq!(reply.as_ref().ok(), expected.as_ref(), "{name}");
        }
        assert!(after == before, "{name}: the wrong bytes were written");
        reply.is_ok_and(|reply| !reply.is_empty() || !payload.is_empty())
    }
}

fn setting(name: &str) -> u64 {
    let parse = |text: String| {
        text.parse()
            .unwrap_or_else(|_| panic!("{name} is a whole number"))
    };
    std::env::var(name).map_or(0, parse)
}

/// Runs another fuzzer's `case` at least `quick` times, under the same seed and time as this one.
pub fn rounds(quick: u64, mut case: impl FnMut(&mut Random)) {
    let (mut random, started) = (Random(setting("FERRULE_FUZZ_SEED")), Instant::now());
    let (mut cases, seconds) = (0, setting("FERRULE_FUZZ_SECONDS"));
    while cases < quick || started.elapsed().as_secs() < seconds {
        case(&mut random);
        cases += 1;
    }
}

#[test]
fn fuzzed_requests_move_the_right_bytes_or_none() {
    let (seed, seconds) = (
        setting("FERRULE_FUZZ_SEED"),
        setting("FERRULE_FUZZ_SECONDS"),
    );
    let (mut owner, started) = (Owner::new(), Instant::now());
    let (mut cases, mut moved) = (0, 0);
    while cases < QUICK_CASES || started.elapsed().as_secs() < seconds {
        moved += u64::from(owner.try_case(seed, cases));
        cases += 1;
    }
    println!("seed {seed}: {cases} requests, of which {moved} moved bytes");
    assert!(moved > cases / 20 && moved < cases / 2);
}
