//! Bindings to the statically linked libzmq.
