"""The arguments that start a store or add to one, checked."""

from __future__ import annotations

import os

from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule._settings import size
from ferrule.actor import ProcMesh
from ferrule.store._checks import check_name, whole_number
from ferrule.store._strategy import HostStrategy, Strategy


class Options:
    """What every way of starting a store takes, checked."""

    def __init__(
        self,
        name: str,
        strategy: Strategy | None,
        capacity: int | str | None,
        keep: int,
        replicas: int,
        path: str | os.PathLike[str] | None,
    ) -> None:
        check_name(name)
        if strategy is not None and not isinstance(strategy, Strategy):
            raise FerruleTypeError(
                f"strategy is an object such as LocalRankStrategy(), not {strategy!r}."
            )
        self.name, self.strategy = name, strategy or HostStrategy()
        self.capacity, self.keep = checked_capacity(capacity), whole_number("keep", keep, 1)
        self.replicas, self.path = whole_number("replicas", replicas, 1), _checked_path(path)

    def check_volumes(self, count: int) -> None:
        if count < self.replicas:
            raise FerruleValueError(
                f"replicas={self.replicas} needs at least as many volumes, and there would be "
                f"{count}. Give the store more procs, or lower replicas."
            )


def checked_capacity(capacity: int | str | None) -> int | None:
    if isinstance(capacity, str):
        try:
            capacity = size(capacity)
        except ValueError as error:
            raise FerruleValueError(f"capacity cannot be {capacity!r}: {error}.") from None
    return None if capacity is None else whole_number("capacity", capacity, 1)


def _checked_path(path: object) -> str | None:
    if path is None:
        return None
    if not isinstance(path, (str, os.PathLike)):
        raise FerruleTypeError(f"path is the name of a folder, not {path!r}.")
    name = os.fsdecode(path)
    if not name or "\0" in name or "://" in name:
        raise FerruleValueError(f"path is a folder of this host's file system, not {name!r}.")
    return os.path.abspath(os.path.expanduser(name))


def check_mesh(mesh: object) -> None:
    if not isinstance(mesh, ProcMesh):
        raise FerruleTypeError(f"mesh is a ProcMesh, from spawn_procs(), not {mesh!r}.")
