"""The soak: actors, buffers and the store under load, while procs die and links are cut."""
