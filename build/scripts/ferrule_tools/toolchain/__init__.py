"""A compiler, linker and tools that owe nothing to the machine they run on."""
