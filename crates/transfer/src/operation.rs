//! The outcome of work that is under way.

#![forbid(unsafe_code)]

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::{Result, events, lock};

#[derive(Default)]
struct State {
    outcome: Option<Result<()>>,
    watcher: Option<u64>,
}

#[derive(Default)]
pub struct Operation {
    state: Mutex<State>,
    ended: Condvar,
}

impl Operation {
    pub(crate) fn ended(outcome: Result<()>) -> Self {
        let state = State {
            outcome: Some(outcome),
            watcher: None,
        };
        Self {
            state: Mutex::new(state),
            ended: Condvar::new(),
        }
    }

    /// The work must have let go of the caller's memory (invariant 3).
    pub(crate) fn end(&self, outcome: Result<()>) {
        let mut state = lock(&self.state);
        state.outcome = Some(outcome);
        if let Some(token) = state.watcher.take() {
            events::post(token);
        }
        drop(state);
        self.ended.notify_all();
    }

    pub fn outcome(&self) -> Option<Result<()>> {
        lock(&self.state).outcome.clone()
    }

    /// Whether the work ended within `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        let waited = self
            .ended
            .wait_timeout_while(lock(&self.state), timeout, |state| state.outcome.is_none());
        waited
            .unwrap_or_else(PoisonError::into_inner)
            .0
            .outcome
            .is_some()
    }

    /// Posts `token` to [`events`] when the work has ended. There is one watcher.
    pub fn watch(&self, token: u64) {
        let mut state = lock(&self.state);
        match state.outcome {
            Some(_) => events::post(token),
            None => state.watcher = Some(token),
        }
    }
}
