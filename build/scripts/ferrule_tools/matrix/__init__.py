"""Runs a project's tests on its wheels, on many versions of torch and Python."""
