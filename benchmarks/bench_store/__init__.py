"""The store.

One client and one volume on one host, with float32 tensors. Each figure is the median of three
starts of all the processes, taken in turns with its floor (at 4 KiB, with Ray). memcpy is libc's,
on one thread, between memory that has been touched; the store's copy uses every core. A first touch
is a memcpy into a new memfd. The state dict has the shapes of GPT-2's 148 parameters, each cut in
two. Ray has its zero-copy setting on, so its get is a view and a `copy_` into place; its small get
is the view alone. DCP is `torch.distributed.checkpoint` on tmpfs, and is too slow to run for 30,000
tensors. About a third of the store's time for those is Python's garbage collector.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from benchmarks.bench_store.figures import Figures, row_of
from benchmarks.harness import Row
from benchmarks.offline_ray import offline_environ

STARTS = 3
ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run() -> Iterable[Row]:
    return map(row_of, zip(*(_start() for _ in range(STARTS)), strict=True))


def _start() -> list[Figures]:
    command = [*ISOLATED, sys.executable, "-m", "benchmarks.bench_store.cases"]
    with tempfile.TemporaryDirectory(prefix="bench") as home:
        environ = {**offline_environ(home), "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1"}
        root = Path(__file__).parents[2]
        printed = subprocess.check_output(command, cwd=root, env=environ)
    return [Figures(**json.loads(line)) for line in printed.splitlines() if line.startswith(b"{")]
