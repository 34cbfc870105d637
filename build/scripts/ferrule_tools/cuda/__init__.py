"""`--cuda`: NVIDIA's compiler for a build, and the check that the wheel holds its kernels."""
