//! Framed messages over sockets.
