"""A store in `ferrule status`, and its phases in the timeline."""

import json
import os
import subprocess
import sys

PROGRAM = """
import subprocess, sys, os, threading
from ferrule import store

store.initialize(store_name="weights").get()
store.put("w", bytes(3 << 20), store_name="weights").get()
command = [sys.executable, "-m", "ferrule", "status", str(os.getpid())]
subprocess.run(command, stdout=sys.stderr, check=True)
status = subprocess.Popen([*command, "--json"])
while status.poll() is None:
    store.get("w", store_name="weights").get()
"""


def test_use_throughput_and_phases_are_shown(tmp_path):
    environ = {**os.environ, "FERRULE_TRACE": str(tmp_path / "trace.json")}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environ, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "store weights: 1 key, 3 MiB stored" in done.stderr
    assert "puts 0 B/s (3 MiB in all), gets 0 B/s (0 B in all)" in done.stderr
    [found] = json.loads(done.stdout)["stores"]
    assert found["bytes_read_per_second"] > 0 == found["bytes_written_per_second"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    phases = {e["name"]: e["args"] for e in events if e.get("cat") == "span"}
    assert phases["put: transfer"]["bytes"] >= 3 << 20 and phases["get: commit"]["key"] == "w"
