"""Puts wheels into a Python that may have no pip, no network and no compiler."""

from ferrule_tools.inject.operations import Outcome, clean, inject, remove

__all__ = ["Outcome", "clean", "inject", "remove"]
