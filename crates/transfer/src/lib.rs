//! One-sided reads and writes of another process's memory.
