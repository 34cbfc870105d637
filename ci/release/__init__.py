"""The steps of `nox -s release`."""
