//! Errors, which cross the wire and become Python exceptions.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// This backend cannot serve this pair of processes; another may.
    Unavailable = 1,
    Dropped,
    OwnerLost,
    Timeout,
    Range,
    ReadOnly,
    Failed,
    /// This backend cannot serve one buffer, but may serve the owner's others.
    Refused,
}

impl Kind {
    pub(crate) fn from_code(code: u8) -> Self {
        use Kind::*;
        let kinds = [
            Unavailable,
            Dropped,
            OwnerLost,
            Timeout,
            Range,
            ReadOnly,
            Refused,
        ];
        kinds
            .into_iter()
            .find(|kind| *kind as u8 == code)
            .unwrap_or(Failed)
    }
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: Kind,
    pub message: String,
    /// The other end closed the connection, which does not show that the owner has ended.
    pub(crate) closed_by_peer: bool,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            closed_by_peer: false,
        }
    }

    pub fn dropped() -> Self {
        Self::new(
            Kind::Dropped,
            "The buffer has been dropped. Ask its owner for a new one.",
        )
    }

    pub fn read_only() -> Self {
        Self::new(
            Kind::ReadOnly,
            "The buffer is read-only. To write to it, its owner must register writable memory, \
             without readonly=True.",
        )
    }

    /// Runs `work`, and turns its panic into an error, so that no waiter hangs.
    pub(crate) fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text
                .or(panic.downcast_ref::<&str>().copied())
                .unwrap_or("a panic");
            Err(Self::new(
                Kind::Failed,
                format!("A bug in Ferrule: {text}."),
            ))
        })
    }
}

/// The process has no descriptor left for `what`.
pub(crate) fn no_descriptor(what: &str) -> Error {
    let message = format!("Too many files are open to {what}. Raise the limit with `ulimit -n`.");
    Error::new(Kind::Failed, message)
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
