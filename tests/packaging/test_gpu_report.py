"""`ferrule check` and `python -m ci.gpu`, on the simulated driver."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from ci.manual import block
from ci.nvidia import simulated_driver

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture
def run(build_environ, checkout, tmp_path):
    driver = {"LD_LIBRARY_PATH": str(simulated_driver(build_environ).parent)}
    (tmp_path / "torch.py").write_text("raise OSError('not here')")
    env = {**os.environ, **driver, "SIMULATED_GPU": str(tmp_path), "PYTHONPATH": str(tmp_path)}

    def python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)

    return python


def test_check_moves_the_memory_of_each_gpu(run):
    command = shlex.split(block("check.md", "ferrule check --size").text)
    done = run("-m", *command, "--all-gpus", "--json")
    assert (done.returncode, done.stderr) == (0, "")
    _, *pairs = json.loads(done.stdout)["pairs"]
    ends = [(pair["reader_memory"], pair["owner_memory"]) for pair in pairs]
    assert ends == [(f"gpu {gpu}", f"gpu {(gpu + 1) % 4}") for gpu in range(4)]
    for local, _, tcp in (pair["trials"] for pair in pairs):
        assert local["path"] == "CUDA IPC" and tcp["path"].endswith("through pinned memory")


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="needs a machine with no GPU")
def test_the_report_has_each_step_and_skipped_tests_are_no_success(run, runtime_wheel, tmp_path):
    _, *command, _ = shlex.split(block("testing.md", "ci.gpu").text)
    done = run(*command, runtime_wheel, "-o", tmp_path / "out", "--mebibytes=4")
    assert done.returncode == 1, done.stderr
    assert "FAILED: tests (every test was skipped). See" in done.stdout
    report = (tmp_path / "out/report.md").read_text()
    assert "| check | ok |" in report and "| benchmarks | ok |" in report
    assert "(gpu 0) reads and writes" in report and report.count(" from GPU to GPU | ") == 3
    assert "test_real_gpu.py::test_reads_and_writes" in report
