"""`--torch`: one wheel of a torch extension, for several releases of torch.

releases   reads the option, and finds each release on the index
install    gets a release without NVIDIA's gigabytes, so that it still imports
addon      what a project's backend sees of one release
libraries  reads how a built library uses torch, and loosens its ties to CUDA and OpenMP
selector   makes the small library that loads the right build
merge      packs the builds into one wheel
gate       imports that wheel beside each release
build      runs the above in order
"""
