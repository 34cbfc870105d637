"""Builds, audits, tests and injects Linux wheels that load anywhere."""
