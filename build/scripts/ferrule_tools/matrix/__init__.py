"""Runs one wheel's tests on many versions of torch and Python."""
