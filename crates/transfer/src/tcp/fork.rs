//! Closes, in a forked child, the sockets that this backend opened in the parent. A child that kept
//! them, such as a data loader's worker, would hide the parent's death from its peers.

use std::mem::ManuallyDrop;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::FromRawFd;
use std::sync::OnceLock;

/// libzmq does not tell its descriptors, so ours carry a mark: this odd number of keepalive
/// probes. It has no other effect, as the retransmission timeout overrides it.
pub const KEEPALIVE_MARK: libc::c_int = 113;

/// libzmq's listener takes no such option, and is known by its address. The list has no lock,
/// since the fork may have come while another thread held it.
struct Listener {
    address: SocketAddr,
    pid: u32,
    next: OnceLock<Box<Listener>>,
}

static LISTENERS: OnceLock<Box<Listener>> = OnceLock::new();

pub fn note_listener(address: SocketAddr) {
    let mut entry = Box::new(Listener {
        address,
        pid: std::process::id(),
        next: OnceLock::new(),
    });
    let mut place = &LISTENERS;
    while let Err(refused) = place.set(entry) {
        entry = refused;
        place = &place.get().expect("the place is taken").next;
    }
}

fn is_marked(fd: libc::c_int) -> bool {
    let mut probes: libc::c_int = 0;
    let mut size = size_of_val(&probes) as libc::socklen_t;
    // SAFETY: `size` is the room in `probes`; a descriptor of another kind gives an error.
    let status = unsafe {
        libc::getsockopt(
            fd,
            libc::IPPROTO_TCP,
            libc::TCP_KEEPCNT,
            (&raw mut probes).cast(),
            &mut size,
        )
    };
    status == 0 && probes == KEEPALIVE_MARK
}

fn is_listener(fd: libc::c_int, parent: u32) -> bool {
    // SAFETY: the stream is only asked for its address, and is not closed.
    let address = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(fd) }).local_addr();
    let mut listeners = std::iter::successors(LISTENERS.get(), |entry| entry.next.get());
    address
        .is_ok_and(|address| listeners.any(|entry| entry.pid == parent && entry.address == address))
}

/// Closes the sockets that the process `parent` opened.
///
/// # Safety
/// The caller must be a forked child of `parent` that has not yet used a buffer. Its own sockets
/// would carry the same mark, and be closed while in use.
pub unsafe fn close_inherited(parent: u32) {
    let entries = std::fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    for fd in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        if is_marked(fd) || is_listener(fd, parent) {
            // SAFETY: the descriptor belongs to the parent's threads, pool or libzmq context,
            // which the child never uses.
            unsafe { libc::close(fd) };
        }
    }
}
