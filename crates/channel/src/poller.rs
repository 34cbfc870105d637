//! An epoll set with a bell, by which another thread wakes the one that sleeps on it.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};

use crate::stream::timespec;

/// The token of the bell's events. No socket has it.
pub const BELL: u64 = 0;

pub struct Poller {
    epoll: OwnedFd,
    bell: OwnedFd,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let poller = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        };
        poller.add(&poller.bell, BELL, EventFlags::IN)?;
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

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    pub fn hush(&self) {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
