//! Properties of the frame parser, on seeded random input.

use ferrule_channel::{Decoder, Frame, Header, Kind};

const KINDS: [Kind; 5] = [
    Kind::Request,
    Kind::Reply,
    Kind::Raised,
    Kind::Bye,
    Kind::Heartbeat,
];

/// A linear congruential generator: each seed is one case, and can be run again.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        self.0 ^ self.0 >> 32
    }

    fn below(&mut self, limit: usize) -> usize {
        (self.next() >> 16) as usize % limit
    }

    fn part(&mut self) -> Vec<u8> {
        let limit = [1, 20, 600][self.below(3)];
        (0..self.below(limit)).map(|_| self.next() as u8).collect()
    }

    fn frames(&mut self) -> Vec<Frame> {
        let count = 1 + self.below(5);
        let frame = |_| Frame {
            header: Header {
                kind: KINDS[self.below(KINDS.len())],
                rank: self.next() as u32,
                id: self.next(),
            },
            parts: (0..self.below(5)).map(|_| self.part()).collect(),
        };
        (0..count).map(frame).collect()
    }
}

fn encode(frames: &[Frame]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for frame in frames {
        let parts: Vec<_> = frame.parts.iter().map(Vec::as_slice).collect();
        frame.header.encode(&parts, |piece| bytes.extend(piece));
    }
    bytes
}

/// The frames in `bytes`, fed in pieces of the sizes that `cut` gives, and the error if any.
fn decode(mut bytes: &[u8], mut cut: impl FnMut() -> usize) -> (Vec<Frame>, Option<String>) {
    let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
    while !bytes.is_empty() {
        let piece;
        (piece, bytes) = bytes.split_at(cut().min(bytes.len()));
        if let Err(error) = decoder.feed(piece, &mut |frame| frames.push(frame)) {
            return (frames, Some(error.to_string()));
        }
    }
    (frames, None)
}

#[test]
fn frames_survive_any_cutting() {
    for seed in 0..1000 {
        let mut random = Random(seed);
        let frames = random.frames();
        let most = [2, 30, 5000][random.below(3)];
        let decoded = decode(&encode(&frames), || random.below(most));
        assert_eq!(decoded, (frames, None), "seed {seed}");
    }
}

#[test]
fn a_stream_that_ends_early_gives_just_its_whole_frames() {
    for seed in 0..1000 {
        let mut random = Random(seed);
        let frames = random.frames();
        let bytes = encode(&frames);
        let end = random.below(bytes.len());
        let whole = (0..frames.len()).rfind(|&count| encode(&frames[..count]).len() <= end);
        let expected = frames[..whole.unwrap()].to_vec();
        assert_eq!(
            decode(&bytes[..end], || 64),
            (expected, None),
            "seed {seed}"
        );
    }
}

#[test]
fn a_damaged_stream_gives_only_what_it_holds() {
    let mut refused = 0;
    for seed in 0..3000 {
        let mut random = Random(seed);
        let mut bytes = encode(&random.frames());
        for _ in 0..3 {
            let at = random.below(bytes.len());
            bytes[at] = random.next() as u8;
        }
        let (frames, error) = decode(&bytes, || random.below(100));
        assert!(bytes.starts_with(&encode(&frames)), "seed {seed}");
        refused += usize::from(error.is_some());
    }
    assert!(refused > 100);
}

#[test]
fn impossible_frames_are_named() {
    let frame = Frame {
        header: Header::of(Kind::Request),
        parts: vec![Vec::new()],
    };
    for (at, byte, words) in [
        (0, Kind::Lost as u8, "unknown kind"),
        (0, Kind::Joined as u8, "unknown kind"),
        (16, 0xff, "number of parts"),
        (24, 0xff, "impossible length"),
    ] {
        let mut bytes = encode(std::slice::from_ref(&frame));
        bytes[at] = byte;
        let (frames, error) = decode(&bytes, || 1);
        assert!(frames.is_empty() && error.unwrap().contains(words));
    }
}
