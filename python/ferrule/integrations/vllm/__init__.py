"""The store as vLLM's weight transfer backend.

    vllm serve MODEL --weight-transfer-config '{"backend": "ferrule"}'

    store.put_state_dict(model.state_dict(), "policy", version=step).get()   # every trainer rank
    update_servers("http://inference:8000", "policy", step).get()            # one of them

`update_servers` needs no vLLM. `FerruleTrainerInitInfo` is for vLLM's own trainer factory.
"""

# A map of this package, by the process that each module runs in:
#   any of vLLM's       _plugin: the entry point; _versions: which vLLMs are known
#   the engine core     _core: keeps the ranks, the scheduler and the caches in step with an update
#   each worker         _worker: the engine; _loading: from the store into the model;
#                       _checks: whether a state dict fits, by _layers' rules, tried on _stand_ins
#   the trainer         _servers: tells servers to pull; _trainer: the engine for vLLM's factory

from __future__ import annotations

from typing import Any

from ferrule._public import publish
from ferrule.integrations.vllm._plugin import register
from ferrule.integrations.vllm._servers import UpdateError, update_servers
from ferrule.integrations.vllm._versions import check_vllm

__all__ = ["UpdateError", "register", "update_servers"]

publish(globals())


def __getattr__(name: str) -> Any:
    """The classes that derive from vLLM's, and so import it."""
    if name in ("FerruleTrainerInitInfo", "FerruleTrainerEngine"):
        check_vllm()
        from ferrule.integrations.vllm import _trainer

        return getattr(_trainer, name)
    if name == "FerruleWorkerEngine":
        check_vllm()
        from ferrule.integrations.vllm import _worker

        return _worker.FerruleWorkerEngine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
