//! Requests to a buffer's owner that move no data: drops, probes, and other backends' set-up.

#![forbid(unsafe_code)]

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use super::connection::ask;
use super::wire::{Range, Request};
use crate::scheduler::{self, LaneId, Route, Step};
use crate::{Context, Layout, Operation, Remote, Result, events, registry};

/// Calls the owner's [`crate::Service`] of that name, and returns its reply.
pub fn call(remote: &Remote, service: &str, request: &[u8], context: &Context) -> Result<Vec<u8>> {
    let call = Request::Call(remote.key, service);
    Ok(ask(&remote.owner, &call, request, context)?.to_vec())
}

/// Fails if the buffer has been dropped, or its owner is lost.
pub fn probe(remote: &Remote, context: &Context) -> Result<()> {
    let nothing = Range {
        write: false,
        key: remote.key,
        layout: Cow::Owned(Layout::contiguous(0, 0)),
        start: 0,
        len: 0,
    };
    ask(&remote.owner, &Request::Move(vec![nothing]), &[], context).map(drop)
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
    let context = Context::new(
        LaneId::Drops(remote.owner.id),
        timeout,
        "A peer is stalled in a transfer, or the owner does not answer, so the memory is still \
         held. Call drop() again once that process has resumed or ended.",
    );
    let route = Route {
        address: remote.owner.address,
        transport: None,
    };
    let work = move |context: &Context| {
        let done = if own {
            registry::try_drop(&remote.key)?
        } else {
            *ask(&remote.owner, &Request::Drop(remote.key), &[], context)? == [1]
        };
        if done {
            if own {
                events::post(events::WAKE);
            }
            return Ok(Step::Done);
        }
        // Nothing reports a peer's death, so leases are polled: often at first, then less.
        let (least, most) = (Duration::from_micros(100), Duration::from_millis(5));
        std::thread::sleep((context.elapsed() / 8).clamp(least, most));
        Ok(Step::Again)
    };
    scheduler::spawn(context, route, Box::new(work))
}
