"""A project on torch's C++ ABI that does not declare torch, and writes its release into files."""

import os
from pathlib import Path

import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

release = ".".join(torch.__version__.split(".")[:2])
Path("probe/built.py").write_text(f'"""Generated."""\nRELEASE = "{release}"\nHERE = __file__\n')
if os.environ.get("FAIL_ON") == release:
    Path("module.cpp").write_text("#error not on this release\n")
openmp = {"extra_compile_args": ["-fopenmp"], "extra_link_args": ["-fopenmp"]}
setup(
    name="probe",
    version=f"1.0+torch{release}",
    packages=["probe"],
    install_requires=[f"torch=={release}.*"],
    ext_modules=[
        CppExtension("probe._module", ["module.cpp"]),
        CppExtension("probe._operators", ["operators.cpp"], **openmp),
    ],
    cmdclass={"build_ext": BuildExtension},
)
