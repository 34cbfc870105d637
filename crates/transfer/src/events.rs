//! A queue of tokens for the one Python thread that runs callbacks. Native threads never take
//! the GIL (invariant 1); they post a token here instead.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, PoisonError};

use crate::{PerProcess, lock};

/// A token with no callback. It wakes the thread to free objects released without the GIL.
pub const WAKE: u64 = 0;

fn queue() -> &'static (Mutex<VecDeque<u64>>, Condvar) {
    static QUEUE: PerProcess<(Mutex<VecDeque<u64>>, Condvar)> = PerProcess::new();
    QUEUE.get(Default::default)
}

pub(crate) fn post(token: u64) {
    let (tokens, posted) = queue();
    let mut tokens = lock(tokens);
    if token != WAKE || tokens.is_empty() {
        tokens.push_back(token);
    }
    posted.notify_one();
}

/// Blocks until there are tokens, and takes them all.
pub fn take() -> Vec<u64> {
    let (tokens, posted) = queue();
    let tokens = posted.wait_while(lock(tokens), |tokens| tokens.is_empty());
    tokens
        .unwrap_or_else(PoisonError::into_inner)
        .drain(..)
        .collect()
}
