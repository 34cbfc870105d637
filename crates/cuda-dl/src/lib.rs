//! The CUDA driver and NCCL, loaded on first use.
