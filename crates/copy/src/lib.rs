//! Threaded copies of contiguous and strided memory.
