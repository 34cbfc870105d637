"""The part of an update that runs in vLLM's engine core, which owns the scheduler and the caches.

vLLM gives a backend no hook there, so this wraps the methods that call the workers and that resume.
The core runs no step during a call. An update is one call, so no request sees half of it.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from ferrule._errors import FerruleError
from ferrule.integrations.vllm._versions import BACKEND

#: Under vLLM's own logger, whose handler and level then apply.
logger = logging.getLogger("vllm.ferrule")

_METHODS = (
    "init_weight_transfer_engine",
    "start_weight_update",
    "update_weights",
    "finish_weight_update",
)


def coordinate_updates(core_class: Any) -> None:
    """Sends weight updates through a `_Coordinator`, in the engines that use this backend."""
    original, resume = core_class.collective_rpc, core_class.resume_scheduler

    @functools.wraps(original)
    def collective_rpc(core: Any, method: Any, *rest: Any, **named: Any) -> Any:
        if method in _METHODS:
            config = core.vllm_config.weight_transfer_config
            if config is not None and config.backend == BACKEND:
                if not hasattr(core, "_ferrule"):
                    core._ferrule = _Coordinator(core, functools.partial(original, core))
                return core._ferrule.call(method, *rest, **named)
        return original(core, method, *rest, **named)

    @functools.wraps(resume)
    def resume_scheduler(core: Any, *rest: Any, **named: Any) -> Any:
        if hasattr(core, "_ferrule") and core._ferrule.failed:
            raise FerruleError(
                "The last weight update failed part of the way, so this server must not generate. "
                "Run an update that succeeds, or restart it."
            )
        return resume(core, *rest, **named)

    core_class.collective_rpc, core_class.resume_scheduler = collective_rpc, resume_scheduler


class _Outcome(NamedTuple):
    value: Any
    error: str | None


def _attempt(worker: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Outcome:
    """In a worker. An error is returned, since one that is raised makes vLLM 0.35 and earlier
    stop reading the other ranks' replies, and take them for answers to later calls."""
    try:
        return _Outcome(getattr(worker, method)(*args, **kwargs), None)
    except Exception as error:
        logger.exception("Ferrule: %s failed", method)
        return _Outcome(None, f"{type(error).__name__}: {error}")


def _find_version(worker: Any, update_info: Any) -> _Outcome:
    return _attempt(worker.weight_transfer_engine, "find_version", (update_info,), {})


class _Coordinator:
    def __init__(self, core: Any, run_on_workers: Callable[..., list[_Outcome]]) -> None:
        self._core, self._run_on_workers = core, run_on_workers
        #: Whether the last update that began to write has failed.
        self.failed = False
        #: Whether the scheduler is paused for that reason, and not by the user.
        self._holding = False

    def call(
        self,
        method: str,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> list[Any]:
        if method == "update_weights":
            return self._update(timeout, *args, **kwargs or {})
        if method == "start_weight_update":
            # A failed update, or a trainer that died, leaves some workers in their session.
            self._run_on_workers(_end_session, timeout)
        return _values(self._run_on_workers(_attempt, timeout, (method, args, kwargs or {})), "")

    def _update(self, timeout: float | None, update_info: Any) -> list[Any]:
        found = self._run_on_workers(_find_version, timeout, (update_info,))
        # If the newest version was asked for, ranks may have seen different ones.
        agreed = {"version": max(_values(found, " The weights were not changed."))}
        core, self.failed = self._core, True
        try:
            outcomes = self._run_on_workers(_attempt, timeout, ("update_weights", (agreed,), {}))
            values = _values(
                outcomes,
                " The weights may be partly written, so the server is paused until an update "
                "succeeds.",
            )
            # Running requests are put back in the queue, and computed again with the new weights.
            if not core.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
                raise FerruleError(
                    "The weights were updated, but the KV connector could not drop its cache, so "
                    "the server is paused until an update succeeds."
                )
            core.reset_encoder_cache()
        except Exception:
            if not core.is_scheduler_paused():
                self._holding = True
                core.pause_scheduler(mode="keep", clear_cache=False)
            raise
        self.failed = False
        if self._holding:
            core.resume_scheduler()
            self._holding = False
        return values


def _end_session(worker: Any) -> None:
    try:
        worker.finish_weight_update()
    except RuntimeError:
        return  # It had none.


def _values(outcomes: list[_Outcome], effect: str) -> list[Any]:
    for rank, outcome in enumerate(outcomes):
        if outcome.error is not None:
            stop = "" if outcome.error.endswith((".", "?")) else "."
            raise FerruleError(f"On rank {rank}: {outcome.error}{stop}{effect}")
    return [outcome.value for outcome in outcomes]
