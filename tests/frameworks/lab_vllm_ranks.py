"""Single ranks of vLLM's models, with no server: what a state dict must have to fit each."""

import json
import logging
import shutil
from functools import cache
from logging.handlers import BufferingHandler

from ferrule import store
from ferrule._errors import FerruleError

SIZES = {
    "vocab_size": 100,  # vLLM pads it.
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "eos_token_id": 1,
}
MODELS = {
    "Qwen3": {"head_dim": 32, "tie_word_embeddings": True, "attention_bias": True},
    "Phi3": {},  # Its checkpoint has fused entries.
    "Mixtral": {"num_local_experts": 4, "head_dim": 32, "num_hidden_layers": 1},
    "Mamba2": {"num_heads": 8, "head_dim": 32, "n_groups": 1, "expand": 4},
}
#: The model, and the sizes of the server. The rank is the last of each group.
LAYOUTS = {
    "tied": ("Qwen3", {}),
    "replicated KV heads": ("Qwen3", {"tensor": 4}),
    "pipeline": ("Qwen3", {"pipeline": 2}),
    "fused": ("Phi3", {"tensor": 4}),
    "experts": ("Mixtral", {}),
    "split experts": ("Mixtral", {"tensor": 2}),
    "parallel experts": ("Mixtral", {"tensor": 2, "expert": 2}),
}
#: Those that have tests of their own.
OTHER_LAYOUTS = {"int8": ("int8", {"tensor": 2}), "state space": ("Mamba2", {"tensor": 2})}
_ALL = LAYOUTS | OTHER_LAYOUTS
held = {}


def start(folder):
    import torch
    import transformers
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.models import registry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    registry._run_in_subprocess = lambda inspect: inspect()  # Saves ten seconds for each model.
    transformers.logging.disable_progress_bar()
    for name, extra in MODELS.items():
        torch.manual_seed(0)
        config = getattr(transformers, f"{name}Config")(**SIZES | extra)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.detach().normal_()
        model.save_pretrained(folder / name)
    _quantise(shutil.copytree(folder / "Qwen3", folder / "int8"))
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
        distributed.initialize_model_parallel()
    held["folder"] = folder
    store.initialize().get()


def _quantise(folder):
    """Gives the checkpoint's projections the form of compressed-tensors' int8."""
    from safetensors.torch import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale"] = weights[name].abs().amax(1, keepdim=True) / 127
        weights[name] = (weights[name] / weights[f"{name}_scale"]).char()
    save_file(weights, folder / "model.safetensors")
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel"},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"all": group},
    }
    (folder / "config.json").write_text(json.dumps(config))


def checkpoint(layout):
    from safetensors.torch import load_file

    return load_file(held["folder"] / _ALL[layout][0] / "model.safetensors")


def _be_last_rank(layout):
    """Layers ask their groups only for these numbers until they generate."""
    from vllm.distributed import parallel_state

    sizes = _ALL[layout][1]
    for group, kind in (parallel_state._TP, "tensor"), (parallel_state._PP, "pipeline"):
        group.world_size = sizes.get(kind, 1)
        group.rank = group.rank_in_group = group.world_size - 1
        group.ranks = list(range(group.world_size))


@cache
def _config(layout):
    from vllm.config import CompilationConfig, ModelConfig, ParallelConfig, VllmConfig

    name, sizes = _ALL[layout]
    return VllmConfig(
        model_config=ModelConfig(
            str(held["folder"] / name),
            dtype="float32",
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=64,
        ),
        parallel_config=ParallelConfig(enable_expert_parallel="expert" in sizes),
        compilation_config=CompilationConfig(custom_ops=["none"]),
    )


def _build(layout):
    from vllm.model_executor.model_loader.utils import initialize_model

    _config(layout).compilation_config.static_forward_context.clear()
    _be_last_rank(layout)
    return initialize_model(_config(layout))


_built = cache(_build)


def _judge(layout, weights, model=None):
    """Why the check refuses the weights, or `None`. It must leave the model's tensors alone."""
    from ferrule.integrations._staging import Piece
    from ferrule.integrations.vllm._checks import check_fit

    model = model or _built(layout)
    before = [(id(each), each.device) for each in model.parameters()]
    pieces = [
        Piece("policy", name, tuple((0, size) for size in tensor.shape), tensor.dtype)
        for name, tensor in weights.items()
    ]
    logger, log = logging.getLogger("vllm.ferrule"), BufferingHandler(100)
    logger.addHandler(log)
    _be_last_rank(layout)
    try:
        check_fit(model, _config(layout), pieces)
    except store.MismatchError as error:
        return str(error)
    finally:
        logger.removeHandler(log)
        assert before == [(id(each), each.device) for each in model.parameters()]
    return log.buffer[0].getMessage() if log.buffer else None


def _load(layout, weights):
    """The rank's parameters once vLLM alone has loaded the weights."""
    import torch

    model = _built(layout)
    for parameter in model.parameters():
        parameter.detach().zero_()
    _be_last_rank(layout)
    with torch.no_grad():
        model.load_weights((name, tensor.detach()) for name, tensor in weights.items())
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@cache
def entries_read(layout):
    """Those without which vLLM gives this rank other values."""
    weights = checkpoint(layout)
    return [name for name in weights if _load(layout, {name: weights[name]}).any()]


def verdict(layout, without="nothing"):
    return _judge(layout, {n: t for n, t in checkpoint(layout).items() if without not in n})


def doubled(layout, name):
    import torch

    weights = checkpoint(layout)
    return _judge(layout, weights | {name: torch.cat([weights[name]] * 2)})


def without_each(layout):
    return {name: verdict(layout, name) for name in checkpoint(layout)}


def resized_each(layout):
    """Each entry that the rank reads, with twice and with half the size in each dimension."""
    import torch

    weights, found = checkpoint(layout), []
    for name in entries_read(layout):
        due = tuple(weights[name].shape)
        for dimension, size in enumerate(due):
            for other in size * 2, size // 2:
                shape = (*due[:dimension], other, *due[dimension + 1 :])
                changed = weights | {name: torch.empty(shape, device="meta")}
                found.append((name, shape, due, _judge(layout, changed)))
    return found


def as_transformers_has_it(code):
    """`code` makes `weights` of a Mixtral. If they fit, they must load as its checkpoint does."""
    import transformers

    names = {"model": transformers.AutoModelForCausalLM.from_pretrained(held["folder"] / "Mixtral")}
    exec(code, names)
    for layout in "experts", "split experts", "parallel experts":
        if refusal := _judge(layout, names["weights"]):
            return refusal
        assert _load(layout, names["weights"]).equal(_load(layout, checkpoint(layout)))
    return None


def with_a_loader_of_values():
    model = _build("tied")
    model.load_weights = lambda weights: {name for name, tensor in weights if tensor.any()}
    return _judge("tied", checkpoint("tied"), model)


def _update(layout, model, load):
    """The error of a real `Loader`, or `None`."""
    import torch

    from ferrule.integrations.vllm._loading import Loader

    store.put_state_dict(checkpoint(layout), layout).get()
    loader = Loader(model, _config(layout), torch.device("cpu"), layout, "store")
    _be_last_rank(layout)
    try:
        version = loader.find(None)
        if load:
            loader.load(version)
    except FerruleError as error:
        return str(error)
    finally:
        loader.close()
    return None


def found(layout):
    return _update(layout, _built(layout), load=False)


def after_a_failed_load():
    """The verdict on the checkpoint, which has no head, and why the load before it failed."""
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

    def loader_of_its_own(param, loaded_weight):
        raise AssertionError

    model = _build("tied")
    model.model.norm.weight.weight_loader = loader_of_its_own
    record_metadata_for_reloading(model)
    reason = _update("tied", model, load=True)
    return _judge("tied", checkpoint("tied"), model), reason
