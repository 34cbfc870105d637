//! A thread that closes what is kept for owners that are no longer used, and then ends. So a
//! process that has stopped transferring returns to the descriptors and threads that it had.

#![forbid(unsafe_code)]

use std::sync::Mutex;
use std::time::Duration;

use crate::{PerProcess, local, lock, tcp};

/// How long an unused connection, lease table or thread is kept.
pub const IDLE: Duration = Duration::from_secs(10);
const ROUND: Duration = Duration::from_secs(1);

/// To be called, with no lock held, after something has been put by.
pub fn summon() {
    static RUNNING: PerProcess<Mutex<bool>> = PerProcess::new();
    let running = RUNNING.get(Mutex::default);
    let work = || {
        loop {
            std::thread::sleep(ROUND);
            let mut running = lock(running);
            *running = local::close_idle() | tcp::close_idle();
            if !*running {
                return;
            }
        }
    };
    let mut running = lock(running);
    if !*running {
        // If no thread can be started, the next call tries again.
        let thread = std::thread::Builder::new().name("ferrule-tidy".into());
        *running = thread.spawn(work).is_ok();
    }
}
