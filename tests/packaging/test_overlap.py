"""Steps that run at once stop together, keep the cache's locks, and share one limit on jobs."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import psutil
import pytest
from test_small_projects import write

from benchmarks.tree_time import time_tree
from ferrule_tools.cache import cached, locked
from ferrule_tools.errors import ToolError
from ferrule_tools.overlap import together
from ferrule_tools.progress import showing_output, step
from ferrule_tools.toolchain.parallel import on_cores, within_jobs

# As ninja does, it gives its command a process group of its own.
SLEEPER = "set -m; sleep 600 & echo $! > {0}.new; mv {0}.new {0}; wait"
TWO_SLEEPERS = """
import sys
from functools import partial
from ferrule_tools.cache import cached
from ferrule_tools.overlap import together
from ferrule_tools.progress import step

def make(script, folder):
    with step("sleep") as current:
        current.run(["bash", "-c", script])

together([partial(cached, "things", str(n), partial(make, sys.argv[n])) for n in (1, 2)])
"""
# It notes the folder of its slots, and ends only once the other library's build has begun.
BACKEND = """
import os, pathlib, time, zipfile

def build_wheel(out, config_settings=None, metadata_directory=None):
    meeting = pathlib.Path({meeting!r})
    (meeting / "{name}.new").write_text(os.environ["FERRULE_SLOTS"])
    (meeting / "{name}.new").rename(meeting / "{name}")
    while len(list(meeting.glob("lib?"))) < 2:
        time.sleep(0.01)
    with zipfile.ZipFile(f"{{out}}/{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("{name}/include/{name}.h", "")
        wheel.writestr("{name}-1.dist-info/METADATA", "Name: {name}\\nVersion: 1\\n")
        wheel.writestr("{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nTag: py3-none-any\\n")
        wheel.writestr("{name}-1.dist-info/RECORD", "")
    return "{name}-1-py3-none-any.whl"
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "ferrule"


def shell(title, script, **options):
    with step(title) as current:
        return current.run(["bash", "-c", script], **options)


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def ends(pid_file):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        try:
            if psutil.Process(int(pid_file.read_text())).status() == "zombie":
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False


def fail_after(path):
    shell("fail", f"until [ -e {path} ]; do sleep 0.01; done; echo the cause; exit 3")


def test_tasks_overlap_and_their_results_keep_their_order():
    second_ended = threading.Event()
    assert together([partial(second_ended.wait, 60), second_ended.set]) == [True, None]


@pytest.mark.parametrize("jobs", [1, 2])
def test_no_more_tasks_run_at_once_than_there_are_jobs(monkeypatch, jobs):
    monkeypatch.setenv("FERRULE_JOBS", str(jobs))
    full = threading.Barrier(jobs, timeout=60)

    def task():
        full.wait()
        return threading.get_ident()

    assert len(set(within_jobs([task] * 6))) == jobs


def test_a_failure_stops_the_others_however_deep_and_is_the_error(cache, tmp_path):
    pid, started = tmp_path / "pid", []
    sleep = partial(cached, "things", "key", lambda _: shell("sleep", SLEEPER.format(pid)))
    tasks = [partial(together, [sleep, sleep]), partial(fail_after, pid), lambda: started.append(1)]
    with pytest.raises(ToolError, match=r"Could not fail: .* status 3.\n  \| the cause"):
        together(tasks, at_once=2)
    assert ends(pid)
    assert not started
    assert [path.name for path in (cache / "things").iterdir()] == ["key.lock"]


def test_a_task_that_waits_for_another_process_is_stopped_too(cache, capsys):
    def fail_once_it_waits():
        while "waiting for another process" not in capsys.readouterr().err:
            time.sleep(0.01)
        raise ToolError("the cause")

    (cache / "things").mkdir(parents=True)
    with (cache / "things/key.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(ToolError, match="the cause"):
            together([partial(cached, "things", "key", print), fail_once_it_waits])


def test_ctrl_c_ends_every_task_and_leaves_nothing(cache, tmp_path):
    pids = [tmp_path / "first", tmp_path / "second"]
    build = subprocess.Popen(
        [sys.executable, "-c", TWO_SLEEPERS, *map(SLEEPER.format, pids)],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    for pid in pids:
        wait_for(pid)
    build.send_signal(signal.SIGINT)
    said = build.communicate()[1]
    assert said.count("sleep: stopped after") == 2
    assert said.endswith("KeyboardInterrupt\n")
    assert all(map(ends, pids))
    assert sorted(path.name for path in (cache / "things").iterdir()) == ["1.lock", "2.lock"]


def test_a_command_can_be_held_to_fewer_cores(cache):
    before = os.sched_getaffinity(0)
    with on_cores(1):
        assert shell("count", "nproc", env={"PATH": os.defpath}) == "1\n"
    assert os.sched_getaffinity(0) == before


def test_a_command_still_times_out(cache):
    with pytest.raises(ToolError, match=r"did not finish in 0\.3 s"):
        together([partial(shell, "sleep", "sleep 600", timeout=0.3), list])


def test_tasks_that_need_one_entry_make_it_once_and_quietly(cache, capsys):
    made = []

    def make(folder):
        made.append(folder)
        time.sleep(0.2)

    assert together([partial(cached, "things", "key", make)] * 4) == made * 4
    assert capsys.readouterr().err == ""


def test_a_command_inherits_its_own_tasks_locks_and_no_others(cache):
    both = threading.Barrier(2, timeout=60)

    def locks_of_a_command(name):
        with locked(cache / name):
            both.wait()
            files = shell("list", "readlink /proc/$$/fd/*; true").split()
            both.wait()
        return sorted(os.path.basename(file) for file in files if file.endswith(".lock"))

    with locked(cache / "outer"):
        seen = together([partial(locks_of_a_command, name) for name in "ab"])
    assert seen == [["a.lock", "outer.lock"], ["b.lock", "outer.lock"]]


def test_verbose_output_says_whose_each_line_is(cache, capsys):
    with showing_output(True):
        together([partial(shell, f"build {name}", f"echo from {name}") for name in "ab"])
    lines = capsys.readouterr().err.splitlines()
    assert {"  build a | from a", "  build b | from b"} <= set(lines)


@pytest.mark.slow
def test_static_libraries_are_built_at_once_with_one_set_of_slots(tools, tmp_path):
    (meeting := tmp_path / "meeting").mkdir()
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    files = {"pyproject.toml": f'{system}[tool.ferrule]\nstatic = ["liba", "libb"]\n'}
    for name in ("liba", "libb"):
        files[f"{name}/pyproject.toml"] = system
        files[f"{name}/backend.py"] = BACKEND.format(name=name, meeting=str(meeting))
    project = write(tmp_path / "demo", files)
    source = write(tmp_path, {"a.c": "#include <liba.h>\n#include <libb.h>\n"}) / "a.c"
    tools("run", "--project", project, "cc", "-fsyntax-only", source, FERRULE_JOBS=2)
    assert (meeting / "liba").read_text() == (meeting / "libb").read_text()


def test_the_benchmark_counts_the_cpu_time_of_a_daemon(tmp_path):
    done = tmp_path / "done"
    daemon = (
        "import os, time\nwhile time.process_time() < 0.3: pass\n"
        f"open('{done}', 'w').write(str(os.getpid())); os.mkdir('{done}.ok')\n"
        "time.sleep(600)"
    )
    script = f'(setsid "$0" -c "$1" &); until [ -e {done}.ok ]; do sleep 0.1; done'
    times = time_tree(["sh", "-c", script, sys.executable, daemon], os.environ, cores=1)
    assert times.cpu >= 0.29
    assert ends(done)


def test_tasks_that_first_read_sysconfig_at_once_all_find_it_whole():
    program = """
import sys, sysconfig, time
from ferrule_tools.overlap import together

load = sysconfig._init_posix
sysconfig._init_posix = lambda variables: (time.sleep(0.2), load(variables))
sysconfig._CONFIG_VARS, sysconfig._CONFIG_VARS_INITIALIZED = None, False
print(together([lambda: sysconfig.get_config_var("EXE")] * 2))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "['', '']\n"
