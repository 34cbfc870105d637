//! Another process of this host, whose memory we may copy.

use std::collections::HashMap;
use std::net::UdpSocket;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, io};

use super::mapped::Mappings;
use crate::error::no_descriptor;
use crate::lease_table::{Table, file_name};
use crate::reaper::{self, Cache, IDLE};
use crate::{Error, Kind, Owner, PerProcess, Result, host_id, lock};

/// The kernel's limit on the ranges in one call.
const IOV_MAX: usize = 1024;
/// The kernel hands out pids in turn, so it cannot come round to an ended owner's in this time.
const PID_GRACE: Duration = Duration::from_micros(100);
const ELSEWHERE: &str = "the owner is on another host, or in another container";

pub struct Peer {
    pub owner: Arc<Owner>,
    pub table: Table,
    pub row: usize,
    pub mappings: Mappings,
    /// A time at which the owner was alive.
    seen_alive: Mutex<Option<Instant>>,
}

fn unavailable(why: impl Into<String>) -> Error {
    Error::new(Kind::Unavailable, why)
}

/// Opens a file that `pid` has open, if `name` is in its name. After the owner's end its pid may be
/// another's, with any file at that number.
pub fn open_descriptor(pid: i32, descriptor: i32, name: &str, write: bool) -> io::Result<fs::File> {
    let path = format!("/proc/{pid}/fd/{descriptor}");
    if !fs::read_link(&path)?.to_string_lossy().contains(name) {
        return Err(io::ErrorKind::NotFound.into());
    }
    fs::File::options().read(true).write(write).open(&path)
}

/// Whether `pid`, whose table could not be opened, is certainly no longer the process that had
/// it. A process that we may not inspect is not taken for dead.
fn has_ended(pid: i32, error: &io::Error) -> bool {
    /// Among the flags in /proc/PID/stat, from before a process closes its files.
    const EXITING: u64 = 4;
    // SAFETY: signal 0 is not sent; the call only looks the process up.
    if unsafe { libc::kill(pid, 0) } < 0 {
        return io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH);
    }
    let own_proc = fs::read_link("/proc/self")
        .is_ok_and(|me| me.as_os_str() == std::process::id().to_string().as_str());
    let exiting = |stat: &str| {
        let flags = stat.rsplit(") ").next()?.split(' ').nth(6)?;
        Some(flags.parse::<u64>().ok()? & EXITING != 0)
    };
    own_proc
        && fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| {
            error.kind() == io::ErrorKind::NotFound || exiting(&stat) == Some(true)
        })
}

/// Virtual machines that were cloned from one snapshot have one boot id, but not one address.
fn is_elsewhere(owner: &Owner) -> bool {
    UdpSocket::bind((owner.address.ip(), 0))
        .is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}

/// By owner, with the time of the last use.
type Peers = HashMap<u128, (Arc<Peer>, Instant)>;

fn peers() -> &'static Mutex<Peers> {
    static PEERS: PerProcess<Mutex<Peers>> = PerProcess::new();
    PEERS.get(Mutex::default)
}

static CACHE: Cache = Cache {
    name: "lease tables",
    close_idle,
};

/// A table that is in use stays listed, so that it is not opened twice: closing either
/// descriptor would release the POSIX lock that marks our leases as live.
fn close_idle() -> bool {
    // Declared first, so that they are unmapped after the lock is released.
    let mut mappings = Vec::new();
    let mut peers = lock(peers());
    peers.retain(|_, (peer, used)| {
        let keep =
            Arc::strong_count(peer) > 1 || used.elapsed() < IDLE && peer.table.owner_is_alive();
        let idle = if keep { IDLE } else { Duration::ZERO };
        mappings.extend(peer.mappings.take_idle(idle));
        keep
    });
    !peers.is_empty()
}

impl Peer {
    pub fn get(owner: &Arc<Owner>) -> Result<Arc<Self>> {
        let mut peers = lock(peers());
        if let Some((peer, used)) = peers.get_mut(&owner.id) {
            *used = Instant::now();
            return Ok(peer.clone());
        }
        let peer = Arc::new(Self::open(owner)?);
        peers.insert(owner.id, (peer.clone(), Instant::now()));
        drop(peers);
        reaper::watch(&CACHE);
        Ok(peer)
    }

    fn open(owner: &Arc<Owner>) -> Result<Self> {
        if owner.host != host_id() {
            return Err(unavailable(ELSEWHERE));
        }
        let descriptor = owner
            .table
            .ok_or_else(|| unavailable("the owner could not make a lease table"))?;
        let file = open_descriptor(owner.pid, descriptor, &file_name(owner.id), true);
        let table = file.and_then(Table::map).map_err(|error| match error.raw_os_error() {
            Some(libc::EMFILE) => no_descriptor("reach the buffer's owner"),
            _ if is_elsewhere(owner) => unavailable(ELSEWHERE),
            _ if has_ended(owner.pid, &error) => owner.lost("its process has ended"),
            _ => unavailable(format!(
                "the owner's lease table, /proc/{}/fd/{descriptor}, cannot be opened ({error}); \
                 both processes must belong to one user",
                owner.pid
            )),
        })?;
        let row = table
            .claim_row()
            .ok_or_else(|| unavailable("the owner's lease table has no room for another peer"))?;
        Ok(Self {
            owner: owner.clone(),
            table,
            row,
            mappings: Mappings::default(),
            seen_alive: Mutex::default(),
        })
    }

    /// Finds out whether the kernel will copy to and from this peer.
    pub fn try_copying(&self) -> Result<()> {
        let mut word = 0u64;
        for write in [false, true] {
            let span = (&raw mut word as usize, self.table.scratch_address(), 8);
            // SAFETY: `word` is ours to read and write.
            unsafe { self.copy(write, std::iter::once(span)) }?;
        }
        Ok(())
    }

    pub fn check_alive(&self) -> Result<()> {
        match self.table.owner_is_alive() {
            true => Ok(()),
            false => Err(self.owner.lost("its process has ended")),
        }
    }

    /// Fails if the owner's pid may have passed to another process. A copy finds out by itself if
    /// no process has the pid, so a run of small ones need not ask for the owner's lock each time.
    fn check_pid(&self) -> Result<()> {
        let now = Instant::now();
        if lock(&self.seen_alive).is_none_or(|seen| now - seen > PID_GRACE) {
            self.check_alive()?;
            *lock(&self.seen_alive) = Some(now);
        }
        Ok(())
    }

    /// Copies spans of local address, remote address and size, in as few calls as it can.
    ///
    /// # Safety
    /// The local side of each span must be readable, and writable unless `write`.
    pub unsafe fn copy(
        &self,
        write: bool,
        spans: impl Iterator<Item = (usize, usize, usize)>,
    ) -> Result<()> {
        let mut spans = spans.peekable();
        let (mut here, mut there) = (Vec::new(), Vec::new());
        let call = if write {
            libc::SYS_process_vm_writev
        } else {
            libc::SYS_process_vm_readv
        };
        while spans.peek().is_some() {
            let mut total = 0;
            while here.len().max(there.len()) < IOV_MAX
                && let Some((local, remote, len)) = spans.next()
            {
                extend(&mut here, local, len);
                extend(&mut there, remote, len);
                total += len;
            }
            self.check_pid()?;
            let pid = libc::c_long::from(self.owner.pid);
            // SAFETY: the caller vouches for the local ranges, and the kernel checks the rest.
            let moved = unsafe {
                libc::syscall(
                    call,
                    pid,
                    here.as_ptr(),
                    here.len(),
                    there.as_ptr(),
                    there.len(),
                    0usize,
                )
            };
            if moved < 0 {
                return Err(self.explain(io::Error::last_os_error()));
            }
            if moved as usize != total {
                return Err(self.explain(io::Error::from_raw_os_error(libc::EFAULT)));
            }
            here.clear();
            there.clear();
        }
        Ok(())
    }

    fn explain(&self, error: io::Error) -> Error {
        match error.raw_os_error() {
            code if code == Some(libc::ESRCH) || !self.table.owner_is_alive() => {
                self.owner.lost("its process has ended")
            }
            Some(libc::ENOSYS) => unavailable(
                "there is no process_vm_readv here, as under qemu-user and in some sandboxes",
            ),
            // The owner could allow it with PR_SET_PTRACER_ANY, but that lets in every process
            // of the user, which is just what the administrator has forbidden.
            Some(libc::EPERM | libc::EACCES) => unavailable(format!(
                "the kernel refuses process_vm_readv or process_vm_writev ({error}), as it does \
                 under some seccomp profiles, and under kernel.yama.ptrace_scope=1 unless both \
                 processes are procs of one allocation; memory from ferrule.buffer.allocate needs \
                 neither call"
            )),
            _ => Error::new(
                Kind::Failed,
                format!(
                    "The copy between processes failed: {error}. Memory must stay mapped, and a \
                     tensor's storage must keep its size, until drop()."
                ),
            ),
        }
    }
}

/// Adds a range, or lengthens the last: the kernel pins pages anew for each remote range.
fn extend(ranges: &mut Vec<libc::iovec>, address: usize, len: usize) {
    match ranges.last_mut() {
        Some(last) if last.iov_base as usize + last.iov_len == address => last.iov_len += len,
        _ => ranges.push(libc::iovec {
            iov_base: address as *mut _,
            iov_len: len,
        }),
    }
}
