"""Puts wheels into a Python that may have no pip, no network and no compiler."""

from ferrule_tools.inject.operations import Outcome, inject, remove

__all__ = ["Outcome", "inject", "remove"]
