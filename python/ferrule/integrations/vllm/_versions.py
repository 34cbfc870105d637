"""Which releases of vLLM the plug-in knows, and what it needs of the others."""

from __future__ import annotations

import functools
import pkgutil
import warnings

from ferrule._errors import UnavailableError

BACKEND = "ferrule"
TESTED = ("0.32", "0.35", "0.36")

_TRANSFER = "vllm.distributed.weight_transfer"
_CORE = "vllm.v1.engine.core:EngineCore"
_NEEDED = (
    f"{_TRANSFER}.base:WeightTransferEngine.start_weight_update",
    f"{_TRANSFER}.base:WeightTransferEngine.finish_weight_update",
    f"{_TRANSFER}.base:TrainerWeightTransferEngine",
    f"{_TRANSFER}.base:ModuleSource",
    f"{_TRANSFER}.factory:WeightTransferTrainerFactory",
    "vllm.model_executor.model_loader.reload:initialize_layerwise_reload",
    "vllm.model_executor.model_loader.reload:finalize_layerwise_reload",
    "vllm.model_executor.model_loader.reload.layerwise:get_layerwise_info",
    "vllm.model_executor.model_loader.reload.meta:to_meta_tensor",
    "vllm.model_executor.model_loader.reload.sanitize:restore_layer_refs",
    f"{_CORE}.collective_rpc",
    f"{_CORE}.is_scheduler_paused",
    f"{_CORE}.pause_scheduler",
    f"{_CORE}.resume_scheduler",
    f"{_CORE}.reset_encoder_cache",
    f"{_CORE}.reset_prefix_cache",
)


def has(name: str) -> bool:
    """Whether vLLM has `module:attribute`."""
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


@functools.cache
def check_vllm() -> None:
    """Refuses a vLLM that lacks what the plug-in uses, and warns of one that is untested."""
    try:
        from vllm import __version__ as version
    except ImportError as error:
        raise UnavailableError(
            f"This needs vLLM, which cannot be imported: {error}. A trainer without it can call "
            "ferrule.integrations.vllm.update_servers()."
        ) from error
    tested = f"Ferrule is tested with vLLM {', '.join(TESTED)}."
    if missing := [name for name in _NEEDED if not has(name)]:
        raise UnavailableError(
            f"The weight transfer backend {BACKEND!r} cannot run on vLLM {version}, which lacks "
            f"{missing[0].replace(':', '.')}. {tested} Install one of those, or a newer Ferrule."
        )
    if ".".join(version.split(".")[:2]) not in TESTED:
        warnings.warn(
            f"{tested} This is {version}, which has the names that the backend {BACKEND!r} uses, "
            "but some are internal to vLLM. Compare its output with the trainer's after an update.",
            RuntimeWarning,
            stacklevel=2,
        )
