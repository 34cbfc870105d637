//! Tensors seen through pyo3, with no libtorch.
