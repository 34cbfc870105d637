//! The idle reaper: a thread that closes the connections and lease tables that are no longer
//! used, and ends when none is left. A process that has stopped transferring thus returns to the
//! descriptors and threads that it started with.
//!
//! Lock order: the reaper's state, then a cache's own lock.

#![forbid(unsafe_code)]

use std::sync::Mutex;
use std::time::Duration;

use crate::{PerProcess, lock};

/// How long an unused connection, lease table or thread is kept.
pub const IDLE: Duration = Duration::from_secs(10);
const INTERVAL: Duration = Duration::from_secs(1);

/// A backend's cache of resources that expire.
pub struct Cache {
    pub name: &'static str,
    /// Closes the idle entries, and returns whether any entry remains.
    pub close_idle: fn() -> bool,
}

#[derive(Default)]
struct State {
    caches: Vec<&'static Cache>,
    running: bool,
}

/// Has the reaper visit `cache` until it is empty. Call it after adding an entry, and without
/// the cache's lock.
pub fn watch(cache: &'static Cache) {
    static STATE: PerProcess<Mutex<State>> = PerProcess::new();
    let shared = STATE.get(Mutex::default);
    let reap = || {
        loop {
            std::thread::sleep(INTERVAL);
            let mut state = lock(shared);
            state.caches.retain(|cache| (cache.close_idle)());
            state.running = !state.caches.is_empty();
            if !state.running {
                return;
            }
        }
    };
    let mut state = lock(shared);
    if state.caches.iter().all(|known| known.name != cache.name) {
        state.caches.push(cache);
    }
    if !state.running {
        // If no thread can be started, the next call tries again.
        let thread = std::thread::Builder::new().name("ferrule-reaper".into());
        state.running = thread.spawn(reap).is_ok();
    }
}
