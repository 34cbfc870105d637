#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <stdexcept>

using torch::stable::Tensor;

// The input as a kernel needs it. Python gets these exceptions as RuntimeError and ValueError.
inline Tensor checked_input(const Tensor &x, double limit) {
    STD_TORCH_CHECK(x.scalar_type() == torch::headeronly::ScalarType::Float, "x must be float32");
    if (!(limit > 0))
        throw std::invalid_argument("limit must be positive");
    return torch::stable::contiguous(x);
}
