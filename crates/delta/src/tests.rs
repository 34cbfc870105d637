use super::*;

/// xorshift64*, seeded.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 ^= self.0 >> 12;
        self.0 ^= self.0 << 25;
        self.0 ^= self.0 >> 27;
        self.0.wrapping_mul(0x2545_f491_4f6c_dd1d)
    }

    fn below(&mut self, limit: usize) -> usize {
        (self.next() >> 32) as usize % limit
    }

    fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| (self.next() >> 56) as u8).collect()
    }
}

fn packed(bytes: &[u8]) -> Block<'_> {
    Block::new(bytes, 0, bytes.len(), &[]).unwrap()
}

/// Checks that the delta, if there is one, makes `new`. Gives its size.
fn round_trip(old: &[u8], new: &[u8], itemsize: usize) -> Option<usize> {
    let found = find(Some(&packed(old)), &packed(new), itemsize);
    assert_eq!(found.checksum, checksum(new));
    let (delta, mut result) = (found.delta?, old.to_vec());
    assert_eq!(apply(&mut result, &delta, itemsize), Some(found.checksum));
    assert!(result == new);
    Some(delta.len())
}

#[test]
fn any_changes_of_any_width_come_back_exactly() {
    let (mut random, mut deltas) = (Random(1), 0);
    for case in 0..600 {
        let itemsize = [1, 2, 3, 4, 8, 16][case % 6];
        let elements = 1 + random.below([40, 3000, 3 * TILE / itemsize][case / 6 % 3]);
        let old = random.bytes(elements * itemsize);
        let mut new = old.clone();
        // Changes that crowd in one place leave gaps far above the mean.
        let span = 1 + random.below(new.len());
        for _ in 0..random.below(2 + span / 20 / itemsize) {
            let at = new.len() - 1 - random.below(span);
            new[at] = new[at].wrapping_add([1, 255, 128, 77][random.below(4)]);
        }
        deltas += usize::from(round_trip(&old, &new, itemsize).is_some());
    }
    assert!(deltas > 500, "{deltas}");
}

#[test]
fn the_largest_differences_fit() {
    for value in [1 << 63, (1 << 63) - 1, (1 << 63) + 1, 1 << 62, u64::MAX] {
        let (old, mut new) = (vec![0; 8000], vec![0; 8000]);
        for at in [0, 80, 7992] {
            new[at..at + 8].copy_from_slice(&u64::to_le_bytes(value));
        }
        assert!(round_trip(&old, &new, 8).is_some() && round_trip(&new, &old, 8).is_some());
    }
}

#[test]
fn a_small_step_takes_little_more_than_a_byte() {
    let mut random = Random(2);
    let old = random.bytes(1 << 20);
    let (mut new, mut changes) = (old.clone(), 0);
    for element in new.as_chunks_mut().0 {
        if random.below(50) == 0 {
            let step = [1, u16::MAX][random.below(2)];
            *element = u16::from_le_bytes(*element)
                .wrapping_add(step)
                .to_le_bytes();
            changes += 1;
        }
    }
    assert!(round_trip(&old, &new, 2).unwrap() * 100 < changes * 120);
}

#[test]
fn no_change_takes_nothing_and_too_many_give_no_delta() {
    let mut random = Random(3);
    let (old, other) = (random.bytes(3 * TILE), random.bytes(3 * TILE));
    assert_eq!(round_trip(&old, &old, 2), Some(0));
    assert_eq!(round_trip(&old, &other, 2), None);
    assert_eq!(round_trip(&old[2..], &old, 2), None);
    assert_eq!(find(None, &packed(&old), 2).delta, None);
}

#[test]
fn a_strided_block_reads_as_its_packed_bytes() {
    let memory = Random(4).bytes(1 << 20);
    let mut expected = Vec::new();
    for plane in 0..5 {
        for row in 0..90 {
            expected.extend(&memory[6 + plane * 200_000 + row * 2000..][..702]);
        }
    }
    let block = Block::new(&memory, 6, 702, &[(5, 200_000), (90, 2000)]).unwrap();
    let found = find(Some(&packed(&expected)), &block, 2);
    assert_eq!(found.checksum, checksum(&expected));
    assert_eq!(found.delta, Some(Vec::new()));
    assert!(Block::new(&memory, 6, 702, &[(7, 200_000)]).is_none());
    assert!(Block::new(&memory, 6, 702, &[(usize::MAX, 2)]).is_none());
}

#[test]
fn a_wrong_base_or_a_damaged_delta_never_passes() {
    let mut random = Random(5);
    let old = random.bytes(4096);
    let mut new = old.clone();
    new.iter_mut().step_by(61).for_each(|byte| *byte ^= 1);
    for itemsize in [1, 2, 4, 8] {
        let found = find(Some(&packed(&old)), &packed(&new), itemsize);
        let delta = found.delta.unwrap();
        for _ in 0..2000 {
            let (mut result, mut damaged) = (old.clone(), delta.clone());
            match random.below(4) {
                0 => result[random.below(4096)] ^= 1 << random.below(8),
                1 => damaged[random.below(delta.len())] ^= 1 << random.below(8),
                2 => damaged.truncate(random.below(delta.len())),
                _ => damaged = random.bytes(64),
            }
            let passed = apply(&mut result, &damaged, itemsize) == Some(found.checksum);
            assert_eq!(passed, passed && result == new);
        }
    }
}

#[test]
fn the_portable_comparison_finds_each_byte() {
    let mut random = Random(6);
    for _ in 0..2000 {
        let old: [u8; 64] = random.bytes(64).try_into().unwrap();
        let (mut new, mask) = (old, random.next());
        for at in (0..64).filter(|at| mask >> at & 1 == 1) {
            new[at] ^= 1 + random.below(255) as u8;
        }
        assert_eq!(scan::differing_by_words(&old, &new), mask);
    }
}
