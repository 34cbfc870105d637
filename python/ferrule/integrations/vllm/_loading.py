"""From a stored state dict into one rank of a vLLM model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.model_loader import reload

from ferrule import store
from ferrule._errors import FerruleError
from ferrule.integrations._staging import Batch, Piece, batches, subscribe
from ferrule.integrations.vllm._checks import check_fit, check_updatable, check_written
from ferrule.integrations.vllm._core import logger
from ferrule.integrations.vllm._versions import has

_RELOAD = "vllm.model_executor.model_loader.reload"
_HAS_MODES = has(f"{_RELOAD}:start_reload")
_HAS_PLAN = all(
    map(
        has,
        [f"{_RELOAD}:plan_loads", f"{_RELOAD}:check_plannable", f"{_RELOAD}.direct:mark_loaded"],
    )
)


class _Routes:
    """How each entry of one layout of the state dict reaches this rank. There are three ways."""

    def __init__(self, model: Any, wholes: list[Piece], store_name: str) -> None:
        """Call it during a reload, when the parameters are in the checkpoint's layout."""
        self._wholes = wholes
        #: The parameters that the load plan's writes fill.
        self.planned_parameters: set[str] = set()
        # Slices that the store writes into the live parameters.
        direct: list[tuple[Piece, torch.Tensor]] = []
        # Slices that torch must reshape or convert on the way.
        staged: dict[Piece, list[torch.Tensor]] = {}
        # Whole entries, for the model's `load_weights`.
        unplanned = []
        plan = _plan(model, wholes)
        self._addresses = None if plan is None else _addresses(model)
        for whole in wholes:
            destinations = None if plan is None else plan.get_dest(whole.name)
            if destinations is None:
                unplanned.append(whole)
                continue
            for write in plan.entries[whole.name].writes:
                self.planned_parameters.add(f"{write.module}.{write.tensor}".lstrip("."))
            for box, tensor in destinations:
                piece = whole._replace(box=box)
                floats = piece.dtype.is_floating_point and tensor.dtype.is_floating_point
                if tensor.shape == piece.shape and (floats or tensor.dtype == piece.dtype):
                    direct.append((piece, tensor))
                else:
                    staged.setdefault(piece, []).append(tensor)
        self.direct = subscribe(wholes[0].key, direct, store_name) if direct else None
        self.staged, self.staged_batches = staged, batches(list(staged), store_name)
        self.unplanned_batches = batches(unplanned, store_name)
        self.planned_bytes = sum(piece.nbytes for piece in [*dict(direct), *staged])
        self.unplanned_bytes = sum(piece.nbytes for piece in unplanned)

    def fit(self, model: Any, wholes: list[Piece]) -> bool:
        """A plan points into the parameters' memory, so it is void once one has moved."""
        moved = self._addresses is not None and self._addresses != _addresses(model)
        return wholes == self._wholes and not moved

    def close(self) -> None:
        for each in self.direct, *self.staged_batches, *self.unplanned_batches:
            if each is not None:
                each.close()


def _addresses(model: Any) -> list[int]:
    return [parameter.data_ptr() for parameter in model.parameters()]


def _plan(model: Any, wholes: list[Piece]) -> Any:
    """vLLM's load plan, or `None` where it has none for this model."""
    try:
        if not _HAS_PLAN:
            raise RuntimeError("this vLLM has no load plan")
        reload.check_plannable(model)
        return reload.plan_loads(model, [ParamMeta(w.name, w.dtype, w.shape) for w in wholes])
    except RuntimeError as reason:
        logger.warning("Ferrule: each rank passes whole tensors to load_weights: %s", reason)
        return None


class Loader:
    """Loads versions of one key. It stays subscribed, so that only the changes are fetched."""

    def __init__(
        self, model: Any, vllm_config: Any, device: torch.device, key: str, store_name: str
    ) -> None:
        self.key, self._store_name = key, store_name
        self._model, self._config, self._device = model, vllm_config, device
        self._routes: _Routes | None = None
        #: What `find` last found.
        self._wholes: list[Piece] = []
        #: The last layout that was found to fit the model.
        self._fitting: list[Piece] = []
        #: The entry that was last staged.
        self._staged = ""
        #: The bytes of the last load that went by vLLM's plan, and by `load_weights`.
        self.planned_bytes = self.unplanned_bytes = 0
        self._moved = 0

    def find(self, version: int | None) -> int:
        """Checks that the version, or the newest, is there and fits. Returns its number."""
        check_updatable(self._model)
        if version is None:
            version = store.latest(self.key, store_name=self._store_name).get()
        entries = store.describe(self.key, version, store_name=self._store_name).get()
        self._wholes = [Piece.whole(self.key, name, entry) for name, entry in entries.items()]
        if not self._wholes:
            raise store.MismatchError(f"{self.key!r} holds no tensor. Put the model's state dict.")
        if self._wholes != self._fitting:
            check_fit(self._model, self._config, self._wholes)
            self._fitting = self._wholes
        return version

    def load(self, version: int) -> int:
        """Loads the version that `find` has found. Returns the bytes that crossed the network."""
        model, replaced = self._model, None
        self._moved = 0
        if _HAS_MODES:
            reload.start_reload(model)
        else:
            reload.initialize_layerwise_reload(model)
        try:
            if self._routes is None or not self._routes.fit(model, self._wholes):
                replaced, self._routes = (
                    self._routes,
                    _Routes(model, self._wholes, self._store_name),
                )
            with torch.no_grad():
                loaded = self._write(self._routes, version)
        finally:
            # Only now, so that the host has kept its copy for the new subscribers.
            if replaced is not None:
                replaced.close()
        if _HAS_MODES:
            reload.finish_reload(model, self._config.model_config, self._device)
        else:
            reload.finalize_layerwise_reload(model, self._config.model_config)
        if loaded is not None:
            check_written(model, self._config, self.key, loaded)
        return self._moved

    def _write(self, routes: _Routes, version: int) -> set[str] | None:
        """Returns the parameters that were written, unless the model does not report them."""
        self.planned_bytes, self.unplanned_bytes = routes.planned_bytes, routes.unplanned_bytes
        if routes.direct is not None:
            self._moved += routes.direct.pull(version).get().bytes_moved
        for piece, tensor in self._stream(routes.staged_batches, version):
            for destination in routes.staged[piece]:
                destination.copy_(tensor.reshape(destination.shape))
        for name in routes.planned_parameters:
            reload.direct.mark_loaded(self._model, name)
        if not routes.unplanned_batches:
            return routes.planned_parameters
        stream = self._stream(routes.unplanned_batches, version)
        try:
            loaded = self._model.load_weights((piece.name, tensor) for piece, tensor in stream)
        except FerruleError:
            raise
        except Exception as error:
            # vLLM's own often name no entry, and its assertions have no text.
            raise FerruleError(
                f"vLLM's load_weights failed when it had come to {self._staged}: {error!r}"
            ) from error
        return None if loaded is None else routes.planned_parameters | set(loaded)

    def _stream(self, batches: list[Batch], version: int) -> Iterator[tuple[Piece, torch.Tensor]]:
        for batch in batches:
            self._moved += batch.pull(version).get().bytes_moved
            for piece, tensor in batch.tensors(self._device):
                self._staged = f"{piece.name}, of shape {piece.shape}"
                yield piece, tensor

    def close(self) -> None:
        if self._routes is not None:
            self._routes.close()
