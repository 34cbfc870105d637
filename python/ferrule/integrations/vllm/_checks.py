"""Whether a state dict fits this rank's model, found out before any weight is written."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
from vllm.config import set_current_vllm_config

from ferrule._errors import UnavailableError
from ferrule.integrations._staging import Piece
from ferrule.integrations.vllm._core import logger
from ferrule.integrations.vllm._layers import Experts, Needs, needs_of
from ferrule.integrations.vllm._stand_ins import created, stand_ins
from ferrule.store import MismatchError

_WEIGHTS = ("weight", "bias", "qweight", "weight_packed")
_NO_SUCH_NAME = re.compile(r"There is no module or parameter named ('.*?')")


def check_updatable(model: Any) -> None:
    """Refuses a model that vLLM would leave wrong after any update."""
    for module in model.modules():
        backend = getattr(getattr(module, "quant_method", None), "unquantized_backend", None)
        if getattr(backend, "name", "") == "CPU" and not getattr(module, "_use_zentorch", False):
            raise UnavailableError(
                "vLLM's CPU backend packs a mixture's experts only when it starts, so after an "
                "update this model would generate wrongly. Restart the server from a checkpoint, "
                "or serve it on GPUs."
            )


def check_fit(model: Any, vllm_config: Any, wholes: list[Piece]) -> None:
    """Rehearses `load_weights` with no data, and raises `MismatchError` for what does not fit."""
    key = wholes[0].key
    with stand_ins(model) as tensors, set_current_vllm_config(vllm_config), torch.no_grad():
        rehearsal = _Rehearsal(model, tensors, wholes)
        try:
            loaded = model.load_weights(rehearsal.entries())
            loaded = None if loaded is None else set(loaded)
        except Exception as error:
            rehearsal.check_shapes()
            if found := _NO_SUCH_NAME.match(str(error)):
                raise MismatchError(
                    f"{key!r} has {rehearsal.current}, but the model has nothing named {found[1]}. "
                    "Put only the checkpoint's entries, under the names that they have in its "
                    "files: some of a transformers model's differ, as the manual shows."
                ) from None
            # Such as a loader that looks at values. If the fault is real, the load will meet it.
            logger.warning(
                "Ferrule: cannot check that %r is complete and has the right shapes, since at %s "
                "load_weights does not run without data: %r",
                *(key, rehearsal.current, error),
            )
            return
        rehearsal.check_shapes()
        missing = [
            entry
            for needs in rehearsal.judged(loaded)
            if not _is_frozen(vllm_config, needs.name)
            for entry in needs.missing()
        ]
        if loaded is not None:
            reached = {needs.name for needs in rehearsal.needs if needs.reached}
            missing += _unwritten(model, vllm_config, loaded | reached)
        _refuse_missing(key, missing)


def check_written(model: Any, vllm_config: Any, key: str, loaded: set[str]) -> None:
    """After a load, for the models that `check_fit` cannot rehearse."""
    if vllm_config.model_config.quantization is None:  # Or else the names have changed again.
        _refuse_missing(key, _unwritten(model, vllm_config, loaded))


class _Rehearsal:
    """Takes the place of each parameter's loader, and notes what it is given."""

    def __init__(self, model: Any, tensors: dict[str, Any], wholes: list[Piece]) -> None:
        self._wholes = wholes
        #: The entry that was last handed out.
        self.current = wholes[0].name
        #: Each entry by its storage, which its views share. The tensor keeps that alive.
        self._handed: dict[int, tuple[Piece, torch.Tensor]] = {}
        self._misfits: dict[str, str] = {}
        self.needs = [needs_of(name, tensor, model) for name, tensor in tensors.items()]
        for needs in self.needs:
            needs.parameter.weight_loader = self._recorder(needs)

    def entries(self) -> Iterator[tuple[str, torch.Tensor]]:
        for whole in self._wholes:
            self.current = whole.name
            tensor = torch.empty(whole.shape, dtype=whole.dtype, device="meta")
            self._handed[tensor.untyped_storage()._cdata] = whole, tensor
            yield whole.name, tensor

    def _recorder(self, needs: Needs) -> Any:
        @functools.wraps(needs.loader)
        def record(*args: Any, **kwargs: Any) -> bool:
            if misfit := needs.give(*args, **kwargs):
                self._note(*misfit)
            return needs.succeeds(*args, **kwargs)

        return record

    def _note(self, tensor: torch.Tensor, due: tuple[int, ...]) -> None:
        whole, _ = self._handed.get(tensor.untyped_storage()._cdata, (None, None))
        name, shape = self.current if whole is None else whole.name, tuple(tensor.shape)
        verb = "is" if whole is not None and whole.shape == shape else "gives a part that is"
        self._misfits.setdefault(name, f"{name} {verb} {shape} where the model needs {due}")

    def check_shapes(self) -> None:
        if self._misfits:
            raise MismatchError(
                f"The shapes of {self._wholes[0].key!r} do not fit: "
                f"{_some(self._misfits.values(), '; ')}. The trainer and the server must have the "
                "same model, with the same configuration."
            ) from None

    def judged(self, loaded: set[str] | None) -> list[Needs]:
        """The parameters whose loaders were called, and the experts that got nothing at all."""
        untouched = {needs.name for needs in self.needs if isinstance(needs, Experts)}
        # Some models write their experts by themselves, and may report them under other names.
        if loaded is None or {name for name in loaded if name.endswith("w13_weight")} - untouched:
            untouched.clear()
        untouched -= loaded or set()
        return [needs for needs in self.needs if needs.reached or needs.name in untouched]


def _unwritten(model: Any, vllm_config: Any, loaded: set[str]) -> list[str]:
    """The parameters that a checkpoint is sure to have, and that are not in `loaded`."""
    if vllm_config.lora_config is not None:
        return []  # Its parameters are not the checkpoint's.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    written = {id(parameters[name]) for name in loaded & parameters.keys()}
    kinds = {name.rpartition(".")[2] for name in loaded & parameters.keys()}

    def is_needed(name: str) -> bool:
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        if leaf != "bias" and leaf not in created(module):
            return False  # vLLM has derived it.
        if vllm_config.model_config.quantization is not None:
            return leaf in _WEIGHTS  # vLLM may compute a scale.
        return leaf in _WEIGHTS or leaf in kinds or getattr(module, "quant_method", None) is None

    return [
        name
        for name, parameter in model.named_parameters()
        if id(parameter) not in written and parameter.numel() and is_needed(name)
        if not _is_frozen(vllm_config, name)
    ]


def _is_frozen(vllm_config: Any, name: str) -> bool:
    frozen = getattr(vllm_config.model_config, "sleep_preserve_parameter_names", None) or ()
    return any(fnmatchcase(name, pattern) for pattern in frozen)


def _refuse_missing(key: str, missing: list[str]) -> None:
    if missing:
        raise MismatchError(
            f"{key!r} has nothing for {_some(missing, ', ')}. Put the whole state dict, with the "
            "checkpoint's names."
        )


def _some(texts: Iterable[str], separator: str) -> str:
    listed = list(texts)
    return separator.join(listed[:3]) + (f" and {len(listed) - 3} more" if listed[3:] else "")
