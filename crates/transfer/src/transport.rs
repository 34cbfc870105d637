//! Starting transfers and drops.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::scheduler::{self, LaneId, Step};
use crate::{Context, Item, Operation, Remote, Result, events, registry, tcp};

/// The rest of a transfer that [`Transport::try_now`] began.
pub type Rest = Box<dyn FnOnce(&[Item], &Context) -> Result<()> + Send>;

pub enum Attempt {
    Done(Result<()>),
    Begun(Rest),
    Declined,
}

/// The reader's half of a backend. All the items of a call have one owner, and are checked.
pub trait Transport: Send + Sync {
    /// Moves the bytes (invariant 2), and returns only when nothing can touch local memory any
    /// more (invariant 3). It calls [`Context::check`] every few milliseconds.
    fn run(&self, items: &[Item], context: &Context) -> Result<()>;

    /// Makes a small transfer on the caller's thread, which saves two thread switches. It
    /// blocks for about a millisecond at most.
    fn try_now(&self, _items: &[Item]) -> Attempt {
        Attempt::Declined
    }
}

fn context(lane: LaneId, timeout: Option<Duration>, on_timeout: &'static str) -> Context {
    Context {
        lane,
        started: Instant::now(),
        timeout,
        on_timeout,
    }
}

/// Starts a transfer. The items must have one owner, and have passed [`Item::check`].
pub fn submit(
    transport: &Arc<dyn Transport>,
    items: Vec<Item>,
    timeout: Option<Duration>,
) -> Arc<Operation> {
    let Some(first) = items.first() else {
        return Arc::new(Operation::ended(Ok(())));
    };
    let owner = first.remote.owner.id;
    let context = context(
        LaneId::Transfers(owner),
        timeout,
        "The transfer was given up, and its target range may be partly written. The owner may be \
         stopped or unreachable; if it is only slow, pass a longer timeout.",
    );
    assert!(items.iter().all(|item| item.remote.owner.id == owner));
    let mut rest = match transport.try_now(&items) {
        Attempt::Done(outcome) => return Arc::new(Operation::ended(outcome)),
        Attempt::Begun(rest) => Some(rest),
        Attempt::Declined => None,
    };
    let transport = transport.clone();
    let work = move |context: &Context| {
        match rest.take() {
            Some(rest) => rest(&items, context)?,
            None => transport.run(&items, context)?,
        }
        Ok(Step::Done)
    };
    scheduler::spawn(context, Box::new(work))
}

/// Starts to drop a buffer of this or another process.
pub fn drop_buffer(remote: Arc<Remote>, timeout: Option<Duration>) -> Arc<Operation> {
    let own = remote.owner.is_this_process();
    if own {
        match registry::try_drop(&remote.key) {
            Ok(false) => {}
            outcome => return Arc::new(Operation::ended(outcome.map(drop))),
        }
    }
    let context = context(
        LaneId::Drops(remote.owner.id),
        timeout,
        "A peer is stalled in a transfer, or the owner does not answer, so the memory is still \
         held. Call drop() again once that process has resumed or ended.",
    );
    let work = move |context: &Context| {
        let done = if own {
            registry::try_drop(&remote.key)?
        } else {
            tcp::try_drop(&remote, context)?
        };
        if done {
            if own {
                events::post(events::WAKE);
            }
            return Ok(Step::Done);
        }
        // A peer that dies sends no word, so leases are polled: often at first, then less.
        let (least, most) = (Duration::from_micros(100), Duration::from_millis(5));
        std::thread::sleep((context.started.elapsed() / 8).clamp(least, most));
        Ok(Step::Again)
    };
    scheduler::spawn(context, Box::new(work))
}
