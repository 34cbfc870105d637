# Put before torch's search for a CUDA toolkit. The index's torch is a CUDA build, whose package
# file would otherwise stop every project that is built without --cuda.
if(NOT DEFINED ENV{FERRULE_CUDA_VERSION} AND NOT TARGET torch::cudart)
  add_library(torch::cudart INTERFACE IMPORTED)
  return()
endif()

