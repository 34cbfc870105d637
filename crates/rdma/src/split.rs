//! Cutting a transfer into work requests.

use ferrule_verbs_sys::Request;

/// One end of a transfer: the address by which the NIC knows it, and the key.
#[derive(Clone, Copy)]
pub struct End {
    pub address: u64,
    pub key: u32,
}

/// Pairs consecutive local bytes with `runs`, each an offset and a length at the remote end.
/// No request is longer than `largest`, the most that the two ports take in one message.
pub fn requests(
    write: bool,
    local: End,
    remote: End,
    runs: impl Iterator<Item = (usize, usize)>,
    largest: u32,
) -> impl Iterator<Item = Request> {
    let mut next = local.address;
    runs.flat_map(move |run| cut(run, largest as usize))
        .map(move |(offset, len)| {
            next += len as u64;
            Request {
                local: next - len as u64,
                remote: remote.address.wrapping_add(offset as u64),
                len: len as u32,
                lkey: local.key,
                rkey: remote.key,
                write: write.into(),
            }
        })
}

/// The range as consecutive `(start, len)` of at most `most`.
pub fn cut((start, len): (usize, usize), most: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len)
        .step_by(most)
        .map(move |done| (start + done, most.min(len - done)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;
    const LOCAL: End = End {
        address: 1 << 40,
        key: 1,
    };
    const REMOTE: End = End {
        address: 1 << 60,
        key: 2,
    };

    #[test]
    fn sizes_around_and_over_4_gib_are_covered_exactly() {
        for len in [
            0,
            1,
            2 * GIB,
            4 * GIB - 1,
            4 * GIB,
            4 * GIB + 1,
            5 * GIB,
            65 * GIB + 7,
        ] {
            for largest in [8 << 20, 1 << 30, 1 << 31] {
                let mut done = 0;
                for request in requests(true, LOCAL, REMOTE, [(5 * GIB, len)].into_iter(), largest)
                {
                    assert!(0 < request.len && request.len <= largest);
                    assert_eq!(request.local, LOCAL.address + done);
                    assert_eq!(request.remote, REMOTE.address + 5 * GIB as u64 + done);
                    done += u64::from(request.len);
                }
                assert_eq!(done, len as u64);
            }
        }
    }

    #[test]
    fn scattered_runs_meet_consecutive_local_bytes() {
        let found: Vec<_> = requests(false, LOCAL, REMOTE, [(100, 5), (10, 2)].into_iter(), 4)
            .map(|r| (r.local - LOCAL.address, r.remote - REMOTE.address, r.len))
            .collect();
        assert_eq!(found, [(0, 100, 4), (4, 104, 1), (5, 10, 2)]);
    }
}
