"""The store.

One client and one volume on one host, with float32 tensors. memcpy is libc's, on one thread,
between memory that has been touched; the store's copy uses every core. Each figure is a median,
taken in turns with its floor (at 4 KiB, with Ray). The state dict has the shapes of GPT-2's 148
parameters, each cut in two. A first touch is a memcpy into a new memfd. Ray has its zero-copy
setting on, so its get is a view and a `copy_` into place; its small get is the view alone. DCP is
`torch.distributed.checkpoint` on tmpfs. All run in a network namespace of their own. Over a third
of the time for 30,000 tensors is Python's garbage collector, which Ferrule leaves on.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from benchmarks.harness import Row

ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run() -> Iterable[Row]:
    command = [*ISOLATED, sys.executable, "-m", "benchmarks.bench_store.cases"]
    with tempfile.TemporaryDirectory(prefix="bench") as home:
        # Without this file Ray asks cloud metadata addresses at start, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        environ = {
            **os.environ,
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1",
        }
        root = Path(__file__).parents[2]
        with subprocess.Popen(command, cwd=root, env=environ, stdout=subprocess.PIPE) as cases:
            assert cases.stdout is not None
            for line in cases.stdout:
                if line.startswith(b"{"):
                    yield Row(**json.loads(line))
    if cases.returncode:
        raise subprocess.CalledProcessError(cases.returncode, command)
