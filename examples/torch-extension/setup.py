from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CppExtension, CUDAExtension

# Keeps the code to what the stable ABI of torch 2.10 has.
flags = ["-O2", "-DTORCH_TARGET_VERSION=0x020A000000000000"]
sources = ["csrc/softclip.cpp"]
if CUDA_HOME:
    sources.append("csrc/softclip_cuda.cu")
    flags.append("-DUSE_CUDA")

extension = (CUDAExtension if CUDA_HOME else CppExtension)(
    "softclip._C", sources, extra_compile_args={"cxx": flags, "nvcc": flags}, py_limited_api=True
)
setup(
    packages=["softclip"],
    ext_modules=[extension],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
