"""`ferrule check` on this host. The labs run it between hosts, and on simulated GPUs."""

import json
import os
import subprocess
import sys

import pytest

from ferrule._check import _command


@pytest.fixture
def check(tmp_path):
    # It spares each run the seconds that the real one takes to import.
    (tmp_path / "torch.py").write_text("raise OSError('not here')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))

    def run(*arguments, **variables):
        command = [sys.executable, "-m", "ferrule", "check", *arguments]
        env = {**os.environ, "PYTHONPATH": path, **variables}
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return run


def test_each_backend_has_its_rates_and_path_or_its_reason(check, tmp_path):
    done = check("--here", "--json", "--size=100001", SYSFS_PATH=str(tmp_path), NCCL_IB_TC="106")
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads(done.stdout)
    (host,), pair = report["hosts"], report["pairs"][0]
    assert (report["ok"], report["size"], host["variables"]["NCCL_IB_TC"]) == (True, 100001, "106")
    local, rdma, tcp = pair["trials"]
    assert pair["chosen"] == ("local" if local["status"] == "ok" else "tcp")
    assert (rdma["status"], rdma["read"]) == ("unavailable", None)
    assert rdma["reason"].startswith("in the owner: the kernel lists no RDMA device")
    assert (tcp["status"], tcp["path"]) == ("ok", "lo to 127.0.0.1")
    assert min(tcp["read"], tcp["write"]) > 0
    assert (report["store"], report["errors"], report["blocked"]) == ("ok", [], [])
    assert host["address"] == "127.0.0.1" and "FERRULE_BUFFER_ADDRESS" not in host["variables"]


def test_settings_that_a_job_would_refuse_or_ignore_are_named(check):
    wrong = {"STORE_TIMEOUT": "soon", "BUFFER_BACKEND": "tpc", "RDMA_DEVICE": "secret"}
    done = check("--here", "--size=1000", **{f"FERRULE_{k}": v for k, v in wrong.items()})
    assert done.returncode == 1 and "secret" not in done.stdout
    for words in (
        "FERRULE_RDMA_DEVICE is set, but the runtime has no such setting. Did you mean "
        "FERRULE_RDMA_DEVICES?",
        "FAILED     The setting store_timeout (FERRULE_STORE_TIMEOUT) cannot be 'soon'",
        "(host memory): FAILED: a buffer that names no backend fails",
        "FAILED: with FERRULE_BUFFER_BACKEND=tpc: There is no backend 'tpc'",
        "FAILED: 1 bad setting; 1 of",
    ):
        assert words in done.stdout


def test_a_store_that_loses_bytes_fails_the_check(check, tmp_path):
    (tmp_path / "torch.py").write_text(
        "from ferrule import store\nfrom ferrule._future import resolved\n"
        "store.get = lambda *a, **k: resolved(b'')\nraise OSError('not here')"
    )
    done = check("--here", "--size=1000")
    assert "FAILED: the store: A get succeeded, but the bytes are wrong" in done.stdout
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "FAILED: the store")


def test_there_is_a_report_even_if_nothing_can_start(check):
    done = check("--json", "--workers=127.0.0.1:1", FERRULE_KEY_FILE="", FERRULE_TCP_STREAMS="3")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["hosts"], report["store"]) == (1, False, [], None)
    assert "needs a key" in report["errors"][0]
    assert report["client"]["variables"]["FERRULE_TCP_STREAMS"] == "3"


FAULTS = {
    "read_into": ("lambda self, *a, **k: resolved(None)", "A read succeeded, but the bytes are"),
    "write_from": ("lambda self, *a, **k: resolved(None)", "A write succeeded, but the bytes are"),
    "size": ("lambda self: os._exit(3)", "exited with status 3"),
}


@pytest.mark.slow
@pytest.mark.parametrize("method", FAULTS)
def test_wrong_bytes_or_a_dead_proc_fail_the_check(check, tmp_path, method):
    fault, words = FAULTS[method]
    # The reader imports torch to describe its host.
    (tmp_path / "torch.py").write_text(
        "import os\nfrom ferrule._future import resolved\nfrom ferrule.buffer import RDMABuffer\n"
        f"RDMABuffer.{method} = {fault}\nraise OSError('not here')"
    )
    done = check("--here", "--size=1000")
    (row,) = [line for line in done.stdout.splitlines() if line.startswith("  tcp")][:1]
    assert done.returncode == 1 and "FAILED" in row and words in row
    assert done.stdout.splitlines()[-1].startswith("FAILED: 1 of")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--size=0"], 2, "from 1 byte to 16GiB"),
        (["--ray=2", "--ssh=a"], 2, "not allowed with"),
        (["--here", "--gpus-per-node=8"], 2, "goes with --slurm or --ray"),
        (["--ssh=,"], 2, "at least one host"),
        (["--workers=a"], 2, "is not an address"),
    ],
)
def test_bad_options_are_refused(check, arguments, status, words):
    done = check(*arguments)
    assert (done.returncode, done.stdout) == (status, "")
    assert words in done.stderr and "Traceback" not in done.stderr


def test_a_large_cluster_is_checked_in_a_ring_unless_every_pair_is_asked_for():
    def between(*given):
        return [pair for pair in _command._host_pairs(*given) if pair[0] != pair[1]]

    assert between(3, False) == [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)]
    ring = [(host, (host + 1) % 9) for host in range(9)]
    assert sorted(between(9, False)) == sorted(ring + [pair[::-1] for pair in ring])
    assert len(between(9, True)) == 72
