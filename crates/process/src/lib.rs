//! State that a forked child must not inherit, and that outlives a panic.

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
