//! An epoll set with a waker, by which another thread wakes the one that sleeps on it.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};

use crate::stream::timespec;

/// The token of the waker's events. No socket has it.
pub const WAKER: u64 = 0;

pub struct Poller {
    epoll: OwnedFd,
    waker: OwnedFd,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let poller = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            waker: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        };
        poller.add(&poller.waker, WAKER, EventFlags::IN)?;
        Ok(poller)
    }

    pub fn add(&self, fd: &OwnedFd, token: u64, flags: EventFlags) -> rustix::io::Result<()> {
        epoll::add(&self.epoll, fd, EventData::new_u64(token), flags)
    }

    pub fn modify(&self, fd: &OwnedFd, token: u64, flags: EventFlags) -> rustix::io::Result<()> {
        epoll::modify(&self.epoll, fd, EventData::new_u64(token), flags)
    }

    /// Closing a descriptor is not enough: epoll keeps a socket that was passed on or forked.
    pub fn remove(&self, fd: &OwnedFd) -> rustix::io::Result<()> {
        epoll::delete(&self.epoll, fd)
    }

    /// No events after the timeout, and after a signal.
    pub fn wait<'a, const N: usize>(
        &self,
        events: &'a mut [MaybeUninit<Event>; N],
        timeout: Option<Duration>,
    ) -> &'a [Event] {
        epoll::wait(&self.epoll, events, timeout.map(timespec).as_ref())
            .map_or(&[], |(events, _)| events)
    }

    pub fn wake(&self) {
        let _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
    }

    pub fn reset_waker(&self) {
        let _ = rustix::io::read(&self.waker, &mut [0; 8]);
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
