"""Compiles are limited by memory as well as by cores, whatever starts them."""

import os
import subprocess

import pytest
from old_glibc import SERIES
from test_small_projects import write

from ferrule_tools.errors import UsageError
from ferrule_tools.toolchain import parallel
from ferrule_tools.toolchain.environment import assemble
from ferrule_tools.toolchain.setup import GIB, Setup
from ferrule_tools.toolchain.target import Target
from ferrule_tools.wheel import statics


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step", {}, 8 * GIB),
        ("0::/job/step", {"job/step/memory.max": "max\n"}, 8 * GIB),
        (
            "0::/job/step",
            {"job/memory.max": f"{3 * GIB}\n", "job/memory.stat": f"anon {GIB}\nfile {GIB}\n"},
            2 * GIB,
        ),
        ("5:cpu:/x\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": str(GIB)}, GIB),
    ],
)
def test_free_memory_is_the_least_of_the_machines_and_its_groups(
    tmp_path, membership, files, expected
):
    meminfo = f"MemTotal: 99999999 kB\nMemAvailable:  {8 << 20} kB\n"
    proc = write(tmp_path / "proc", {"meminfo": meminfo, "self/cgroup": membership})
    assert parallel.free_memory(proc, write(tmp_path / "groups", files)) == expected


def test_the_number_of_compiles(monkeypatch):
    monkeypatch.delenv("FERRULE_JOBS", raising=False)
    assert parallel.compile_jobs(1) == len(os.sched_getaffinity(0))
    assert parallel.compile_jobs(1 << 60) == 1
    monkeypatch.setenv("FERRULE_JOBS", "7")
    assert parallel.compile_jobs(1 << 60) == 7
    monkeypatch.setenv("FERRULE_JOBS", "0")
    with pytest.raises(UsageError, match="FERRULE_JOBS is '0'"):
        parallel.compile_jobs(1)


@pytest.mark.slow
def test_compiles_that_do_not_fit_wait_and_one_may_run_another(tmp_path, monkeypatch):
    monkeypatch.delenv("FERRULE_JOBS", raising=False)
    # Like nvcc, it runs the C compiler. mkdir fails if another is running.
    driver = '#!/bin/sh\nmkdir busy && sleep 0.2 && cc -c a.c -o "$1" && rmdir busy'
    write(tmp_path, {"a.c": "int a;", "driver": driver})
    (tmp_path / "driver").chmod(0o755)
    variables = assemble(
        Target(),
        SERIES,
        source=tmp_path,
        project=tmp_path,
        static=statics.merge([]),
        with_rust=False,
        setup=Setup("gcc", memory_per_compile=1 << 60),
    ).variables
    assert variables["MAX_JOBS"] == variables["CARGO_BUILD_JOBS"] == "1"
    script = "for n in 1 2 3 4; do ferrule-launch ./driver $n.o & done; wait"
    variables["FERRULE_SLOTS"] = str(tmp_path)
    subprocess.run(script, shell=True, cwd=tmp_path, env=variables, check=True, timeout=120)
    assert len(list(tmp_path.glob("*.o"))) == 4
