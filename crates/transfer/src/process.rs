//! The identity of this process and host, and state that a forked child must not inherit.

use std::fs;
use std::io::Read;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

/// A static that starts afresh in a forked child. The parent's value is leaked there, since
/// its locks may be held by threads that the child does not have.
pub struct PerProcess<T>(AtomicPtr<(u32, OnceLock<T>)>, PhantomData<OnceLock<T>>);

impl<T> PerProcess<T> {
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    pub fn get(&'static self, make: impl FnOnce() -> T) -> &'static T {
        let pid = std::process::id();
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: the pointer is null or comes from a box that is never freed.
            match unsafe { seen.as_ref() } {
                Some((owner, cell)) if *owner == pid => return cell.get_or_init(make),
                _ => {
                    let fresh = Box::into_raw(Box::new((pid, OnceLock::new())));
                    // The loser of this race leaks an empty cell.
                    let _ =
                        self.0
                            .compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire);
                }
            }
        }
    }
}

/// Locks state that stays consistent even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    // SAFETY: the kernel writes at most N bytes. glibc 2.17 has no wrapper for this call.
    if unsafe { libc::syscall(libc::SYS_getrandom, bytes.as_mut_ptr(), N, 0) } != N as libc::c_long
    {
        fs::File::open("/dev/urandom")
            .and_then(|mut source| source.read_exact(&mut bytes))
            .expect("neither getrandom nor /dev/urandom works");
    }
    bytes
}

/// The most descriptors that this process may have open.
pub(crate) fn descriptor_limit() -> usize {
    // SAFETY: the call takes no pointer.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_OPEN_MAX) }).unwrap_or(usize::MAX)
}

/// A random name for this process: a pid can be reused, and means nothing on another host.
pub fn process_id() -> u128 {
    static ID: PerProcess<u128> = PerProcess::new();
    *ID.get(|| u128::from_le_bytes(random()))
}

/// Whether `host`, another process's [`host_id`], certainly has another loopback than ours.
pub(crate) fn has_other_loopback(host: &str) -> bool {
    let parts = |id| <[&str; 3]>::try_from(str::split(id, ' ').collect::<Vec<_>>());
    match (parts(host), parts(host_id())) {
        (Ok([boot, _, network]), Ok([our_boot, _, our_network])) => {
            (boot, network) != (our_boot, our_network)
        }
        _ => false,
    }
}

/// Equal for two processes that share a running kernel, a pid namespace and a network
/// namespace. The hostname plays no part: containers share and invent those freely.
pub fn host_id() -> &'static str {
    static ID: PerProcess<String> = PerProcess::new();
    fn read() -> std::io::Result<String> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let pids = fs::read_link("/proc/self/ns/pid")?;
        let network = fs::read_link("/proc/self/ns/net")?;
        Ok(format!(
            "{} {} {}",
            boot.trim(),
            pids.display(),
            network.display()
        ))
    }
    ID.get(|| read().unwrap_or_else(|_| format!("unknown-{:x}", process_id())))
}
