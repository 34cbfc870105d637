"""Hosts from Ray: one bundle of a placement group for each, with an actor that holds it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from ferrule._errors import AllocationError, FerruleValueError
from ferrule._messaging import job
from ferrule.alloc._remote import (
    PYTHON_ARGS,
    HostEntry,
    Launcher,
    Reservation,
    node_count,
    python_program,
    source_of,
)

#: A placement group that takes longer than this is waiting for resources.
_QUIET_WAIT = 2.0


class Ray(Launcher):
    """Hosts from Ray: `nodes` nodes with these resources each, or a placement group's bundles.

    Args:
        nodes: How many. With a placement group, by default all its bundles.
        cpus_per_node: Reserved on each.
        gpus_per_node: Reserved on each.
        resources: Ray's custom resources, reserved on each.
        placement_group: A group of your own, in place of those resources.
        address: The running cluster to join, if this process has not called `ray.init`.
        python: The procs' interpreter, by default that of Ray's workers.

    Raises:
        ValueError: An amount is negative, nothing is asked for, or both a group and resources are.
    """

    def __init__(
        self,
        nodes: int | None = None,
        *,
        cpus_per_node: float = 1,
        gpus_per_node: float = 0,
        resources: Mapping[str, float] | None = None,
        placement_group: Any = None,
        address: str = "auto",
        python: str | os.PathLike[str] | None = None,
    ) -> None:
        self.group, self.address = placement_group, address
        self.python = "" if python is None else python_program(python)
        wanted = {"CPU": cpus_per_node, "GPU": gpus_per_node, **(resources or {})}
        if not all(isinstance(n, (int, float)) and n >= 0 for n in wanted.values()):
            raise FerruleValueError(f"Resources are numbers from 0 up, not {wanted}.")
        self.bundle = {name: amount for name, amount in wanted.items() if amount}
        if not self.bundle:
            raise FerruleValueError("Ray reserves no node for nothing: ask for a CPU or a GPU.")
        if placement_group is None:
            self.size = node_count(nodes)
            return
        if self.bundle != {"CPU": 1}:
            raise FerruleValueError("Give a placement group or resources, not both.")
        self.size = node_count(placement_group.bundle_count if nodes is None else nodes)
        if self.size > placement_group.bundle_count:
            raise FerruleValueError(
                f"The placement group has {placement_group.bundle_count} bundles, not {nodes}."
            )

    def reserve(self) -> Reservation:
        try:
            import ray
        except ImportError:
            raise AllocationError("Ray() needs the package ray: pip install ray") from None
        if not ray.is_initialized():
            # On the caller's thread, where ray.init installs its signal handlers.
            try:
                ray.init(address=self.address)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise AllocationError(f"Cannot join Ray at {self.address!r}: {error}") from error
        # Exit handlers run last first, and the procs must stop before Ray's own kills them.
        job().exit_first()
        return _Group(self, ray)


def _holder_class() -> type:
    """Defined in a function, so that Ray sends it by value to nodes that have no Ferrule."""

    class FerruleHost:
        def __init__(self, source: str, argv: list[str]) -> None:
            import sys

            module: dict[str, Any] = {"__name__": "ferrule_subprocess"}
            exec(compile(source, "<ferrule subprocess>", "exec"), module)
            # Ray kills an actor's own children as it ends. An agent that is a grandchild lives to
            # see its input close, and to kill what its procs have started.
            shield = ["/bin/sh", "-c", '"$@"; exit $?', "ferrule"]
            self.child = module["Subprocess"]([*shield, argv[0] or sys.executable, *argv[1:]])

        def call(self, method: str, *args: object) -> Any:
            return getattr(self.child, method)(*args)

    return FerruleHost


class _ActorPipe:
    """After `ray.shutdown()` nothing may call Ray, which would start a cluster for the call."""

    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor = ray, actor

    def _call(self, timeout: float | None, *call: object) -> Any:
        if not self._ray.is_initialized():
            raise self._ray.exceptions.RayError("Ray was shut down")
        return self._ray.get(self._actor.call.remote(*call), timeout=timeout)

    def exchange(self, message: bytes) -> str:
        try:
            return str(self._call(None, "exchange", message))
        except self._ray.exceptions.RayError as error:
            return ascii(("refused", "its Ray actor failed", str(error).splitlines()[-20:]))

    def output(self) -> list[str]:
        with suppress(self._ray.exceptions.RayError):
            return list(self._call(1, "output"))
        return []

    def hang_up(self) -> None:
        if self._ray.is_initialized():
            self._actor.call.remote("hang_up")

    def finish(self, timeout: float) -> None:
        if timeout:
            with suppress(self._ray.exceptions.RayError):
                self._call(timeout, "finish", timeout)
        if self._ray.is_initialized():
            self._ray.kill(self._actor)


class _Group(Reservation):
    def __init__(self, launcher: Ray, ray: Any) -> None:
        super().__init__()
        self._launcher, self._ray, self._group = launcher, ray, launcher.group
        self._holder = ray.remote(_holder_class())

    def _remove(self, group: Any) -> None:
        if self._ray.is_initialized():
            self._ray.util.remove_placement_group(group)

    def acquire(self) -> Sequence[str]:
        util, wanted, start = self._ray.util, self._launcher, monotonic()
        if self._group is None:
            bundles = [wanted.bundle] * wanted.size
            self._group = self.take(
                lambda: util.placement_group(bundles, strategy="STRICT_SPREAD"), self._remove
            )
        while (table := util.placement_group_table(self._group))["state"] != "CREATED":
            if table["state"] == "REMOVED":
                raise AllocationError("The Ray placement group was removed before it was ready.")
            waited = monotonic() - start
            if waited > _QUIET_WAIT:
                state = table["stats"]["scheduling_state"].lower().replace("_", " ")
                self.announce(f"waiting for Ray to place {wanted.size} bundles: {state}")
            self.pause(min(0.01 + waited / 10, 1.0))
        names = {node["NodeID"]: node["NodeManagerHostname"] for node in self._ray.nodes()}
        return [names[table["bundles_to_node_id"][index]] for index in range(wanted.size)]

    def _enter(self, index: int) -> HostEntry:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        # The actor takes the whole bundle, so that Ray sets CUDA_VISIBLE_DEVICES for the procs.
        bundle = dict(self._group.bundle_specs[index])
        holder = self._holder.options(
            num_cpus=bundle.pop("CPU", 0),
            num_gpus=bundle.pop("GPU", 0),
            memory=bundle.pop("memory", None),
            resources=bundle,
            max_concurrency=4,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
        )
        argv = [self._launcher.python, *PYTHON_ARGS]
        actor = self.take(lambda: holder.remote(source_of("_subprocess"), argv), lambda _: None)
        return HostEntry(_ActorPipe(self._ray, actor))
