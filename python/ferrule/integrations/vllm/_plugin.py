"""The entry point, which vLLM calls in each of its processes."""

from __future__ import annotations

import functools

from ferrule.integrations.vllm._core import coordinate_updates
from ferrule.integrations.vllm._versions import BACKEND, has

_PACKAGE = "ferrule.integrations.vllm"
_CORE = "vllm.v1.engine.core:EngineCore"
_FACTORIES = "vllm.distributed.weight_transfer.factory"


@functools.cache
def register() -> None:
    """Makes the backend "ferrule" known to vLLM, which calls this by itself.

    It runs in every vLLM that has Ferrule installed, so it refuses none. An unknown one is
    refused only when the backend is chosen.
    """
    if has(f"{_FACTORIES}:WeightTransferEngineFactory"):
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine(BACKEND, _PACKAGE, "FerruleWorkerEngine")
    if has(f"{_FACTORIES}:WeightTransferTrainerFactory"):
        from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

        WeightTransferTrainerFactory.register_engine(BACKEND, _PACKAGE, "FerruleTrainerEngine")
    if has(f"{_CORE}.collective_rpc") and has(f"{_CORE}.resume_scheduler"):
        from vllm.v1.engine.core import EngineCore

        coordinate_updates(EngineCore)
