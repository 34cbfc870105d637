//! ZMQ's wire protocol, ZMTP 3.0 with the NULL mechanism, spoken on plain sockets.
//!
//! libzmq passes each message through an I/O thread, so a round trip wakes six threads in turn.
//! Here the thread that wants a message reads the socket itself. Either end works with libzmq at
//! the other.

#![forbid(unsafe_code)]

mod dealer;
mod frames;
mod router;
mod stream;

pub use dealer::Dealer;
pub use router::serve;
