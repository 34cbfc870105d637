//! Rings in real shared memory, with a peer that misbehaves too.

use std::fs::File;
use std::os::fd::AsFd;

use ferrule_ring::{Control, Memory, Reader, Shared, Writer};
use std::sync::atomic::Ordering::Relaxed;

/// Both ends of an open ring, and a third view of it.
fn ring() -> (Writer<Shared>, Reader<Shared>, Shared) {
    let (memory, fd) = Shared::create().unwrap();
    let map = || Shared::map(fd.as_fd()).unwrap();
    let mut reader = Reader::new(map());
    reader.open(0);
    (Writer::new(memory), reader, map())
}

#[test]
fn records_of_every_length_survive_the_wrap() {
    let (mut writer, mut reader, _) = ring();
    for len in 0..1000 {
        let bytes: Vec<_> = (len..2 * len).map(|number| number as u8).collect();
        assert!(writer.write(&bytes, 0) && writer.write(b"end", 0));
        let mut got = Vec::new();
        reader.read(&mut got, 0).unwrap();
        assert_eq!(got, [&bytes[..], b"end"].concat());
    }
}

#[test]
fn a_full_ring_refuses_until_it_is_read() {
    let (mut writer, mut reader, _) = ring();
    let most = vec![7; (Shared::SLOTS as usize - 1) * 8];
    assert!(!writer.write(&[&most[..], b"!"].concat(), 0));
    assert!(writer.write(&most, 0) && !writer.write(b"", 0));
    reader.read(&mut Vec::new(), 0).unwrap();
    assert!(writer.write(&most, 0));
}

#[test]
fn impossible_positions_and_lengths_are_errors() {
    let far = (Shared::SLOTS + 1) << 1;
    for (state, len) in [(far, 0), (u64::MAX, 0), (2 << 1, 9), (2 << 1, u64::MAX)] {
        let (_, mut reader, peer) = ring();
        peer.store(Control::State, state, Relaxed);
        peer.set(0, len);
        assert!(reader.read(&mut Vec::new(), 0).is_err());
    }
    for head in [1, u64::MAX / 2] {
        let (mut writer, _, peer) = ring();
        peer.store(Control::Head, head, Relaxed);
        assert!(!writer.write(b"by the socket", 0));
    }
}

#[test]
fn only_a_sealed_file_of_the_right_size_is_mapped() {
    let ring = File::from(Shared::create().unwrap().1);
    assert!(ring.set_len(0).is_err());
    let short = ferrule_segment::create(4096).unwrap();
    assert!(Shared::map(short.as_fd()).is_err());
    // SAFETY: the name ends with a zero, and nothing else owns the new descriptor.
    let unsealed: File = unsafe {
        let fd = libc::syscall(libc::SYS_memfd_create, c"unsealed".as_ptr(), 0);
        std::os::fd::FromRawFd::from_raw_fd(fd as i32)
    };
    unsealed.set_len(ring.metadata().unwrap().len()).unwrap();
    assert!(Shared::map(unsealed.as_fd()).is_err());
}
