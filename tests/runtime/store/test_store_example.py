"""examples/weight_sync.py, with a real model."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "weight_sync.py"


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.timeout(900)
@pytest.mark.skipif(find_spec("transformers") is None, reason="needs transformers")
def test_readers_in_another_layout_get_the_trainers_logits():
    done = subprocess.run([sys.executable, EXAMPLE, "2"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "version 1: 3 readers got the trainers' logits" in done.stdout
    moved = re.search(r"version 2: 3 readers got the trainers' logits, (\S+) from", done.stdout)
    assert float(moved[1]) > 0.01
    # Two versions of 82 million float32 weights, with the tied embedding counted once.
    assert "624 MiB stored" in done.stdout
