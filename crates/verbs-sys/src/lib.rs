//! Bindings to the statically linked libibverbs.
