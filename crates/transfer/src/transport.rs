//! The interface of a backend's reading side, and the start of a transfer.

#![forbid(unsafe_code)]

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use crate::scheduler::{self, LaneId, Route, Step};
use crate::{Context, Error, Item, Kind, Operation, Result};

/// The rest of a transfer that [`Transport::try_now`] began.
pub type Continuation = Box<dyn FnOnce(&[Item], &Context) -> Result<()> + Send>;

pub enum Attempt {
    Done(Result<()>),
    Begun(Continuation),
    Declined,
}

/// The reader's half of a backend. [`submit`] gives it one or more items, all of one owner.
pub trait Transport: Any + Send + Sync {
    /// Moves the bytes (invariant 2), and returns only when nothing can touch local memory any
    /// more (invariant 3). It calls [`Context::check`] every few milliseconds.
    fn run(&self, items: &[Item], context: &Context) -> Result<()>;

    /// Makes a small transfer on the caller's thread, which saves two thread switches. It
    /// blocks for about a millisecond at most.
    fn try_now(&self, _items: &[Item]) -> Attempt {
        Attempt::Declined
    }
}

/// Starts a transfer. It fails unless all the items have one owner.
pub fn submit(
    transport: &Arc<dyn Transport>,
    items: Vec<Item>,
    timeout: Option<Duration>,
) -> Arc<Operation> {
    let Some(first) = items.first() else {
        return Arc::new(Operation::ended(Ok(())));
    };
    let owner = first.remote().owner.id;
    let context = Context::new(
        LaneId::Transfers(owner),
        timeout,
        "The transfer was given up, and its target range may be partly written. The owner may be \
         stopped or unreachable; if it is only slow, pass a longer timeout.",
    );
    if items.iter().any(|item| item.remote().owner.id != owner) {
        let message = "One transfer cannot span the buffers of several owners.";
        return Arc::new(Operation::ended(Err(Error::new(Kind::Failed, message))));
    }
    let route = Route {
        address: first.remote().owner.address,
        transport: Some((&**transport as &dyn Any).type_id()),
    };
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
    scheduler::spawn(context, route, Box::new(work))
}
