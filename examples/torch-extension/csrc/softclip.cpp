#include <Python.h>

#include <cmath>

#include "softclip.h"

static Tensor softclip_cpu(const Tensor &x, double limit) {
    Tensor input = checked_input(x, limit);
    Tensor output = torch::stable::empty_like(input);
    auto *from = static_cast<const float *>(input.data_ptr());
    auto *to = static_cast<float *>(output.data_ptr());
    torch::stable::parallel_for(0, input.numel(), 4096, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; i++)
            to[i] = limit * std::tanh(from[i] / limit);
    });
    return output;
}

STABLE_TORCH_LIBRARY(softclip, m) { m.def("softclip(Tensor x, float limit) -> Tensor"); }

STABLE_TORCH_LIBRARY_IMPL(softclip, CPU, m) { m.impl("softclip", TORCH_BOX(&softclip_cpu)); }

// An empty module, so that `import` can load the library.
PyMODINIT_FUNC PyInit__C(void) {
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, nullptr};
    return PyModule_Create(&module);
}
