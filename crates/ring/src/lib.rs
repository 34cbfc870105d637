//! A shared-memory ring that carries a socket's bytes while their reader is awake.
//!
//! A ring serves one direction of one stream socket, and the two make one ordered stream:
//!
//! - The reader *opens* the ring when it is sure to look at it again, and *closes* it before anyone
//!   sleeps on the socket. The writer publishes with one compare-and-swap, which fails on a closed
//!   ring. The bytes then go by the socket, so they are their own wake-up.
//! - What does not fit goes by the socket too, which keeps its backpressure. So does a death.
//! - After writing to the socket, the writer leaves the ring alone until the reader has received
//!   all of that. So whatever is in the ring comes before whatever is in the socket.
//!
//! The peer may write anything into the memory, or die at any instruction. Each end keeps its own
//! position in private, checks the other's, and copies bytes out before anything parses them.

mod protocol;
mod shared;

pub use protocol::{Control, Memory, Reader, Writer};
pub use shared::{Shared, current_core};
