"""The weight transfer engine in each of vLLM's workers."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)

from ferrule import store
from ferrule._errors import FerruleError, FerruleTypeError
from ferrule.integrations.vllm._core import logger
from ferrule.integrations.vllm._loading import Loader

#: The trainer's store, as a worker names it. It leaves the default name to the user.
_STORE = "vllm-weights"


@dataclass
class InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    #: From `store.address()`.
    address: str
    #: The key of the state dict, whose names are those of the model's checkpoint.
    key: str


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    #: By default, the newest.
    version: int | None = None


class FerruleWorkerEngine(WeightTransferEngine):  # type: ignore[misc]
    """Pulls this rank's part of a version from the store. vLLM makes it, with its own arguments."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._source: InitInfo | None = None
        self._loader: Loader | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """Connects. Repeating the call keeps what the host has, so a trainer may always make it."""
        if init_info != self._source:
            self.shutdown()
        store.connect(init_info.address, store_name=_STORE).get()
        if self._loader is None:
            self._loader = Loader(self.model, self.vllm_config, self.device, init_info.key, _STORE)
        self._source = init_info

    def start_weight_update(self) -> None:
        """Does nothing: `receive_weights` is a whole update, so the model can run until then."""

    def finish_weight_update(self) -> None:
        """Does nothing, as `start_weight_update`."""

    def find_version(self, update_info: Any) -> int:
        """The number of the version that an update would load. It leaves the model alone."""
        if not isinstance(update_info, dict):
            raise FerruleTypeError(
                f"update_info is one object for all ranks, not a {type(update_info).__name__}."
            )
        loader, version = self._connected(), self.parse_update_info(update_info).version
        try:
            return loader.find(version)
        except store.NoStoreError:
            # The connection may be to an earlier trainer at this address. A new call dials again.
            return loader.find(version)

    def receive_weights(self, update_info: UpdateInfo) -> None:
        loader = self._connected()
        version = loader.find(update_info.version)
        moved = loader.load(version)
        logger.info(
            "Ferrule: loaded version %d of %r: %d bytes by the load plan and %d by load_weights, "
            "of which %d crossed the network",
            version,
            loader.key,
            loader.planned_bytes,
            loader.unplanned_bytes,
            moved,
        )

    def shutdown(self) -> None:
        loader, self._loader, self._source = self._loader, None, None
        if loader is not None:
            loader.close()
            # The trainer's job may have ended first.
            with suppress(store.StoreError):
                store.shutdown(_STORE).get()

    def _connected(self) -> Loader:
        if self._loader is None:
            raise FerruleError(
                "This server knows of no store, as after a restart. Call "
                "init_weight_transfer_engine first, as update_servers() does."
            )
        return self._loader
