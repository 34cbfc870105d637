"""Real optimiser steps. All but `download` runs on the trainer's host."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ci.labs.readers import KEY, digest, held
from ferrule import store

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 128


class Step(NamedTuple):
    changed: int
    xor_under_zstd: int
    digest: str


def download() -> str:
    from huggingface_hub import snapshot_download

    return str(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def _publish() -> dict[str, Any]:
    """The bits of the bf16 weights, as integers, so that a reader needs no torch."""
    import torch

    held.state = {
        name: weight.detach().bfloat16().view(torch.int16).numpy().view(np.uint16)
        for name, weight in held.model.named_parameters()
    }
    store.put_state_dict(held.state, KEY).get()
    return dict(held.state)


def load(folder: str) -> int:
    """Gives the number of elements."""
    import torch
    import transformers

    torch.manual_seed(0)
    held.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for weight in held.model.parameters():
        bits = weight.detach().view(torch.int32)
        bits += torch.randint_like(bits, 0, 1 << 16)
    held.optimiser = torch.optim.AdamW(held.model.parameters(), lr=1e-6, fused=True)
    text = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    held.batches = iter(tokens.input_ids.split(TOKENS, dim=1))
    return sum(array.size for array in _publish().values())


def step() -> Step:
    import zstandard

    batch, before = next(held.batches), held.state
    held.model(batch, labels=batch).loss.backward()
    held.optimiser.step()
    held.optimiser.zero_grad()
    changed = compressed = 0
    for name, now in _publish().items():
        xor = now ^ before[name]
        changed += int(np.count_nonzero(xor))
        compressed += len(zstandard.compress(xor.tobytes(), 3))
    return Step(changed, compressed, digest(held.state))
