// A library that is loaded by its path.

#include <omp.h>
#include <torch/library.h>
#include <torch/version.h>

extern "C" int probe_minor() { return TORCH_VERSION_MINOR; }

static int64_t threads() {
    int64_t count = 0;
#pragma omp parallel reduction(+ : count)
    count += 1;
    return count;
}

static int64_t fail(int64_t how) {
    TORCH_CHECK(how != 0, "checked ", how);
    TORCH_CHECK_INDEX(how != 1, "no such index");
    TORCH_CHECK_TYPE(how != 2, "no such type");
    throw std::invalid_argument("from the standard library");
}

TORCH_LIBRARY(probe, m) {
    m.def("minor", []() -> int64_t { return probe_minor(); });
    m.def("threads", threads);
    m.def("fail", fail);
}
