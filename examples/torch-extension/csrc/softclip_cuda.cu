#include <cuda_runtime.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>

#include "softclip.h"

__global__ void softclip_kernel(const float *from, float *to, int64_t count, float limit) {
    int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < count)
        to[i] = limit * tanhf(from[i] / limit);
}

static Tensor softclip_cuda(const Tensor &x, double limit) {
    torch::stable::accelerator::DeviceGuard guard(x.get_device_index());
    Tensor input = checked_input(x, limit);
    Tensor output = torch::stable::empty_like(input);
    int64_t count = input.numel();
    if (count == 0)
        return output;
    void *stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x.get_device_index(), &stream));
    softclip_kernel<<<(count + 255) / 256, 256, 0, static_cast<cudaStream_t>(stream)>>>(
        static_cast<const float *>(input.data_ptr()), static_cast<float *>(output.data_ptr()),
        count, limit);
    cudaError_t status = cudaGetLastError();
    STD_TORCH_CHECK(status == cudaSuccess, cudaGetErrorString(status));
    return output;
}

STABLE_TORCH_LIBRARY_IMPL(softclip, CUDA, m) { m.impl("softclip", TORCH_BOX(&softclip_cuda)); }
