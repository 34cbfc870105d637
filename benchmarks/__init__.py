"""Speed and memory, each beside its peers and its floor in the same run."""
