"""The trainer's side, for vLLM's `WeightTransferTrainerFactory`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.distributed.weight_transfer.base import (
    ModuleSource,
    TrainerInitInfo,
    TrainerWeightTransferEngine,
)

from ferrule import store
from ferrule._errors import FerruleTypeError, FerruleValueError
from ferrule._torch.dtensor import is_dtensor
from ferrule.integrations.vllm._plugin import register
from ferrule.integrations.vllm._servers import update_servers
from ferrule.integrations.vllm._versions import BACKEND

# A trainer runs no engine of vLLM's, so nothing there loads the plug-ins.
register()


@dataclass
class FerruleTrainerInitInfo(TrainerInitInfo):  # type: ignore[misc]
    """Chooses this backend in `WeightTransferTrainerFactory.trainer_init`. Start the store first.

    Args:
        rank: This trainer's rank. Rank 0 calls the servers.
        key: The state dict's key in the store.
        transfer_dtype: The dtype in which floating tensors are stored, as for `put_state_dict`.
        preserve_dtype_keys: Names or globs that `transfer_dtype` leaves alone.
        address: The store's address for the servers. By default, what `store.address()` gives.
        timeout: Seconds that rank 0 waits for the other ranks' shards.
        store_name: The store, if the job has several.
    """

    backend: ClassVar[str] = BACKEND

    key: str = "policy"
    transfer_dtype: torch.dtype | None = None
    preserve_dtype_keys: Sequence[str] = ()
    address: str | None = None
    timeout: float = 600.0
    store_name: str = "store"


class FerruleTrainerEngine(TrainerWeightTransferEngine):  # type: ignore[misc]
    """Publishes a trainer's weights, and has the servers pull them. vLLM's factory makes it."""

    init_info_cls = FerruleTrainerInitInfo

    def __init__(self, info: FerruleTrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender)
        self._info = info
        try:
            #: The last version that was put. No rank can commit the next before all have read this.
            self.version = store.latest(info.key, store_name=info.store_name).get()
        except store.MissingKeyError:
            self.version = 0

    @classmethod
    def trainer_init(
        cls, init_info: FerruleTrainerInitInfo, *, client: Any, source: Any = None
    ) -> FerruleTrainerEngine:
        if source is None:
            raise FerruleTypeError(f"The backend {BACKEND!r} needs source=ModuleSource(model).")
        return cls(init_info, client, source)

    def send_weights(self) -> None:
        """Puts the next version. Every rank calls it, and rank 0 returns once the servers have it.

        Raises:
            UpdateError: The servers did not load it. Other errors are those of `put_state_dict`.
        """
        info = self._info
        self.version += 1
        if weights := self._own_weights():
            store.put_state_dict(
                weights,
                info.key,
                info.transfer_dtype,
                self.version,
                preserve_dtype_keys=info.preserve_dtype_keys,
                store_name=info.store_name,
            ).get()
        if self.is_sender:
            update_servers(
                [self.client],
                info.key,
                self.version,
                address=info.address,
                timeout=info.timeout,
                store_name=info.store_name,
            ).get()

    def _own_weights(self) -> dict[str, torch.Tensor]:
        """What this rank puts: its shards, or on rank 0 everything."""
        source = self.source
        if type(source) is ModuleSource:
            weights = dict(source._module.named_parameters())
            return weights if self.is_sender or any(map(is_dtensor, weights.values())) else {}
        # Any other source may rename and gather, with collectives that every rank must run.
        pairs = source.iter_full() if hasattr(source, "iter_full") else source
        weights = {name: t.detach().to("cpu", copy=True) for name, t in pairs if self.is_sender}
        declared = source.metadata() if callable(source.metadata) else source.metadata
        if self.is_sender and len(weights) < len(declared):
            raise FerruleValueError(
                f"Rank 0 holds {len(weights)} of the source's {len(declared)} parameters, and the "
                f"backend {BACKEND!r} needs all of them there. Gather the pipeline's stages."
            )
        return weights
