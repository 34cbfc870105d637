use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ferrule_copy::{Batch, parallel_for, set_threads};

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|i| (i % 251) as u8 + 1).collect()
}

#[test]
fn contiguous_copies_touch_their_bytes_and_no_others() {
    for len in [0, 1, 63, 4097, (1 << 20) + 1, (17 << 20) + 77] {
        let src = pattern(len + 3);
        let mut dst = vec![0; len + 10];
        let mut batch = Batch::new();
        let (to, from) = (dst.as_mut_ptr() as usize + 5, src.as_ptr() as usize + 3);
        batch.push_strided(to, &[1], from, &[1], &[len], 1);
        // SAFETY: both vectors are longer than the offset plus `len`.
        unsafe { batch.run() };
        assert!(dst[5..5 + len] == src[3..], "length {len}");
        assert_eq!([&dst[..5], &dst[5 + len..]], [[0; 5]; 2]);
    }
}

#[test]
fn strided_copies_match_a_plain_loop() {
    // The shape, then the source's strides and first element, in elements.
    let cases: [([usize; 3], [isize; 3], isize); 7] = [
        ([3, 5, 7], [35, 7, 1], 0),
        ([2, 700, 900], [630_000, 1, 700], 0),
        ([70, 3, 50], [1, 70, 210], 0),
        ([3, 1100, 700], [1_000_000, 900, 1], 11),
        ([4, 40, 6], [0, -6, 1], 234),
        ([1, 1, 600_000], [9, 9, 2], 0),
        ([4, 0, 6], [6, 6, 1], 0),
    ];
    for item in [1, 2, 3, 4, 8] {
        let src = pattern(3_100_000 * item);
        for (shape, strides, first) in cases {
            let mut expected = Vec::new();
            for n in 0..shape.iter().product() {
                let index = [
                    n / (shape[1] * shape[2]),
                    n / shape[2] % shape[1],
                    n % shape[2],
                ];
                let at = first
                    + (0..3)
                        .map(|d| index[d] as isize * strides[d])
                        .sum::<isize>();
                expected.extend_from_slice(&src[at as usize * item..][..item]);
            }
            let mut dst = vec![0u8; expected.len()];
            let mut batch = Batch::new();
            batch.push_strided(
                dst.as_mut_ptr() as usize,
                &[shape[1] * shape[2], shape[2], 1].map(|s| (s * item) as isize),
                src.as_ptr() as usize + first as usize * item,
                &strides.map(|s| s * item as isize),
                &shape,
                item,
            );
            // SAFETY: the loop above indexed the same bytes with bounds checks.
            unsafe { batch.run() };
            assert!(dst == expected, "shape {shape:?}, item size {item}");
        }
    }
}

#[test]
fn each_task_runs_once_with_many_callers() {
    set_threads(4);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for count in 0..200 {
                    let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                    parallel_for(count, |i| _ = runs[i].fetch_add(1, Relaxed));
                    assert!(runs.iter().all(|run| run.load(Relaxed) == 1));
                }
            });
        }
    });
}

#[test]
#[should_panic(expected = "task 5")]
fn a_panic_reaches_the_caller() {
    set_threads(4);
    parallel_for(9, |i| assert!(i != 5, "task {i}"));
}
