"""Plug-ins that let PyPI's vLLM, whose kernels are for CUDA, generate on a CPU.

Plain torch stands in for the kernels of attention, batch bookkeeping and greedy sampling. The
models, their loaders, the scheduler, the prefix cache and the server are vLLM's own.
"""

from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

ENTRY_POINTS = f"""
[vllm.platform_plugins]
plain_cpu = {__name__}:platform
[vllm.general_plugins]
plain_cpu = {__name__}:replace_kernels
"""


def platform() -> str:
    return f"{__name__}.PlainCpu"


def __getattr__(name: str) -> type:
    """The platform's base cannot be imported until vLLM has asked for its name."""
    if name != "PlainCpu":
        raise AttributeError(name)
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import CpuArchEnum

    members = {
        # On x86, vLLM's runner needs Triton.
        "get_cpu_architecture": classmethod(lambda cls: CpuArchEnum.OTHER),
        "import_kernels": classmethod(lambda cls: None),
    }
    globals()[name] = made = type(name, (CpuPlatform,), members)
    return made


def replace_kernels() -> None:
    import torch

    if find_spec("vllm._cpu_ops"):
        ops = import_module("vllm._cpu_ops")
    else:  # vLLM 0.32
        ops = import_module("vllm._custom_ops")
        tables = import_module("vllm.v1.worker.block_table")
        tables.BlockTable.compute_slot_mapping = _slots_in_batch_order
        torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1).view(-1)
    for name, member in vars(_Kernels).items():
        if isinstance(member, staticmethod):
            setattr(ops, name, member.__func__)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    layers: Any = import_module("vllm.model_executor.layers.utils")
    layers.check_cpu_sgl_kernel = lambda *sizes: False


class Faults:
    """For `--worker-extension-cls`: `/collective_rpc` then calls its methods in each worker."""

    def fail_after_the_next_pull(self) -> None:
        from ferrule import store

        subscriber: Any = store.Subscriber
        pull = subscriber.pull

        def fail(*args: Any) -> None:
            subscriber.pull = pull
            pull(*args).get()
            raise store.StoreError("The lab has cut this pull short.")

        subscriber.pull = fail


def _requests(states: Any, starts: Any) -> Iterator[tuple[int, int, int]]:
    """Each request of a batch: its row in the runner's state, and the span of its tokens."""
    for state, span in zip(states.tolist(), pairwise(starts.tolist()), strict=False):
        yield state, *span


def _slots_in_batch_order(self: Any, count: int, starts: Any, positions: Any) -> None:
    rows, table, slots = (
        starts.new_tensor(range(count)),
        self.block_table.gpu,
        self.slot_mapping.gpu,
    )
    size = self.block_size
    _Kernels.compute_slot_mapping_cpu(table, slots, rows, starts, positions, size, True, -1)


class _Kernels:
    """Each has the name and the arguments of the function of vLLM's that it replaces."""

    @staticmethod
    def gather_block_table_cpu(table: Any, output: Any, states: Any, *unused: Any) -> None:
        output[: len(states)] = table[states.long()]

    @staticmethod
    def compute_slot_mapping_cpu(
        table: Any, slots: Any, states: Any, starts: Any, positions: Any, size: int, *rest: Any
    ) -> None:
        enabled, padding = rest
        slots.fill_(padding)
        for state, start, stop in _requests(states, starts) if enabled else ():
            at = positions[start:stop]
            slots[start:stop] = table[state, at // size] * size + at % size

    @staticmethod
    def prepare_prefill_inputs_cpu(
        inputs: Any, _: Any, states: Any, starts: Any, tokens: Any, prompt: Any, computed: Any
    ) -> None:
        for state, start, stop in _requests(states, starts):
            if (done := int(computed[state])) < prompt[state]:
                inputs[start:stop] = tokens[state, done : done + stop - start]

    @staticmethod
    def prepare_pos_seq_lens_cpu(
        states: Any, starts: Any, computed: Any, positions: Any, lengths: Any
    ) -> None:
        lengths.zero_()
        for row, (state, start, stop) in enumerate(_requests(states, starts)):
            done = int(computed[state])
            lengths[row] = done + stop - start
            positions[start:stop] = positions.new_tensor(range(done, done + stop - start))

    @staticmethod
    def combine_sampled_and_draft_tokens_cpu(
        inputs: Any, states: Any, sampled: Any, starts: Any, lengths: Any, prompt: Any, *unused: Any
    ) -> Any:
        for row, (state, _, stop) in enumerate(_requests(states, starts)):
            if lengths[row] > prompt[state]:
                inputs[stop - 1] = int(sampled[state])
        return starts[1 : len(states) + 1].long() - 1

    @staticmethod
    def post_update_cpu(states: Any, computed: Any, last: Any, _: Any, *rest: Any) -> None:
        sampled, counts, _rejected, starts, tokens, totals = rest
        for row, (state, start, stop) in enumerate(_requests(states, starts)):
            computed[state] += stop - start
            if counts[row]:
                last[state] = tokens[state, totals[state]] = int(sampled[row, 0])
                totals[state] += 1

    @staticmethod
    def gumbel_sample_cpu(logits: Any, states: Any, temperatures: Any, *unused: Any) -> Any:
        if temperatures[states.long()].any():
            raise NotImplementedError("This lab's vLLM samples only at temperature 0.")
        return logits.argmax(-1)

    @staticmethod
    def cpu_attn_get_scheduler_metadata(**unused: Any) -> None:
        return None

    @staticmethod
    def cpu_attn_reshape_and_cache(
        keys: Any, values: Any, key_cache: Any, value_cache: Any, slots: Any, *_: Any, **__: Any
    ) -> None:
        # A cache's dimensions are blocks, heads, tokens and features.
        used, size = (slots >= 0).nonzero()[:, 0], key_cache.shape[2]
        for cache, new in (key_cache, keys), (value_cache, values):
            cache[slots[used] // size, :, slots[used] % size] = new[used]

    @staticmethod
    def cpu_attention_with_kv_cache(**given: Any) -> None:
        import torch

        rows = torch.arange(len(given["seq_lens"]))
        for row, start, stop in _requests(rows, given["query_start_loc"]):
            length, size = int(given["seq_lens"][row]), given["key_cache"].shape[2]
            blocks = given["block_table"][row, : -(-length // size)].long()
            keys, values = (
                given[cache][blocks].transpose(0, 1).flatten(1, 2)[:, :length]
                for cache in ("key_cache", "value_cache")
            )
            seen = torch.ones(stop - start, length, dtype=torch.bool).tril(length - (stop - start))
            given["output"][start:stop] = torch.nn.functional.scaled_dot_product_attention(
                given["query"][start:stop].transpose(0, 1),
                keys,
                values,
                seen,
                scale=given["scale"],
                enable_gqa=True,
            ).transpose(0, 1)
