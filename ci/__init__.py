"""The nox bootstrap, test environments, labs and release steps."""
