"""How one proc is started: Monarch's `BootstrapCommand`, as far as it applies."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ferrule._errors import FerruleTypeError
from ferrule._hosts import ProcOverrides, checked_variables
from ferrule._shape import Extent, Point


class BootstrapCommand:
    """An interpreter and variables, for `spawn_procs(bootstrap_command=...)`.

    Args:
        program: The Python on the proc's host, by default that of the other procs there.
        env: Variables to add to those that the proc inherits.

    Raises:
        TypeError: A name or a value in `env` is no string.
    """

    def __init__(self, program: str | None = None, env: Mapping[str, str] | None = None) -> None:
        self.program, self.env = program, checked_variables(env or {})

    def with_env(self, env: Mapping[str, str]) -> BootstrapCommand:
        """A copy of this command with more variables.

        Args:
            env: The variables, which replace any of the same names.

        Returns:
            The new command.

        Raises:
            TypeError: A name or a value is no string.
        """
        return BootstrapCommand(self.program, {**self.env, **checked_variables(env)})


def default_bootstrap_cmd() -> BootstrapCommand:
    """The command that `spawn_procs` uses unless it is given another.

    Returns:
        A command that changes nothing, to call `with_env` on.

    Example:
        command = default_bootstrap_cmd().with_env({"CUDA_VISIBLE_DEVICES": "4,5"})
        procs = this_host().spawn_procs({"gpus": 2}, bootstrap_command=command)
    """
    return BootstrapCommand()


def proc_overrides(extent: Extent, env: object, command: object) -> dict[int, ProcOverrides]:
    """By rank, for the procs that have any. `env` and `command` may be functions of the point."""
    overrides = {}
    for rank in range(extent.nelements):
        point = Point(rank, extent)
        own_env = env(point) if callable(env) else env
        own = command(point) if callable(command) else command
        if own is None:
            own = BootstrapCommand()
        if not isinstance(own, BootstrapCommand):
            raise FerruleTypeError(
                f"bootstrap_command must come from default_bootstrap_cmd(), not be {own!r}."
            )
        variables = {**own.env, **checked_variables({} if own_env is None else own_env)}
        if variables or own.program:
            overrides[rank] = ProcOverrides(variables, own.program and os.fspath(own.program))
    return overrides
