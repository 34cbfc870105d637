"""A real `vllm serve` on one of a lab's hosts, on the CPU.

vLLM sends usage statistics, and probes an outside address to find its own. Both are turned off
here, and no host of a lab has a route outside.
"""

import json
import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ci.labs import vllm_cpu
from ci.labs.network import Host, wait_until
from ci.labs.pythons import client_environ

PORT = 8000
#: The prefix cache holds whole blocks of this many tokens.
BLOCK_SIZE = 32
#: The arguments of `vllm.LLM`, and options of `vllm serve`, that a CPU needs.
ON_CPU = {
    "block_size": BLOCK_SIZE,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": 64 << 20,
    "max_model_len": 1024,
    "gpu_memory_utilization": 0.1,
}


def vllm_environ(host: Host, *path: Path) -> dict[str, str]:
    """The variables with which vLLM runs on that host. It can import from `path`."""
    plugins = host.folder / "plugins/plain_cpu-0.dist-info"
    plugins.mkdir(parents=True, exist_ok=True)
    (plugins / "METADATA").write_text("Metadata-Version: 2.1\nName: plain-cpu\nVersion: 0\n")
    (plugins / "entry_points.txt").write_text(vllm_cpu.ENTRY_POINTS)
    return client_environ(plugins.parent, *path) | {
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "TORCH_COMPILE_DISABLE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }


class VllmServer:
    """It has the host to itself. `arguments` follow `vllm serve`."""

    def __init__(self, host: Host, *arguments: str | Path, env: Mapping[str, str]) -> None:
        self.host, self.url = host, f"http://{host.name}:{PORT}"
        options = [f"--{k.replace('_', '-')}={json.dumps(v)}" for k, v in ON_CPU.items()]
        program = Path(sys.executable).with_name("vllm")
        self._command = program, "serve", *arguments, *options, "--enforce-eager"
        self._env = {**vllm_environ(host), **env}
        self._idle = set(host.processes())
        self.start()

    def start(self) -> None:
        """Returns at once: `wait` waits for it."""
        self._log = self.host.serve("vllm", *self._command, env=self._env)
        wait_until(self._processes, "vLLM's process")

    def wait(self) -> None:
        def is_ready() -> bool:
            if not self._processes():
                raise RuntimeError(f"vLLM did not start:\n{self.output()[-8000:]}")
            return "Application startup complete" in self.output()

        wait_until(is_ready, "vLLM", 900)

    def kill(self) -> None:
        def is_gone() -> bool:
            for pid in (left := self._processes()):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            # A dying process loses its command line before it closes its sockets.
            return not left and not self.host.is_listening(PORT)

        wait_until(is_gone, "vLLM to die")

    def output(self) -> str:
        """All that it has printed since it last started."""
        return self._log.read_text(errors="replace")

    def bytes_received(self) -> int:
        """At its host's network interface."""
        rows = Path(f"/proc/{self.host.pid}/net/dev").read_text().splitlines()
        return next(int(row.split()[1]) for row in rows if row.split()[0] == "eth0:")

    def _processes(self) -> set[int]:
        return set(self.host.processes()) - self._idle
