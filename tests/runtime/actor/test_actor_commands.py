"""`ferrule ps`, `status`, `logs` and `debug`, run against a job as from another terminal."""

import json
import os
import pty
import random
import select
import shlex
import signal
import subprocess
import sys

import pytest
from actor_kit import LONG, Worker, read_proc, until

from ci.suspending import suspend
from ferrule._commands._render import Detail, fitted, render
from ferrule._commands._report import find_cycles
from ferrule.actor import SupervisionError

HOSTILE = "a\x1b]0;title\x07\x1b[8m\nb\u202e"

STUCK_JOB = f"""
import asyncio

class Ping(Actor):
    @endpoint
    def ask(self, other, me):
        return other.ask.call_one(me).get()

class Pong(Actor):
    @endpoint
    async def ask(self, other):
        return await asyncio.gather(asyncio.wait_for(other.ask.call_one(None, None), 999))

class Patient(Actor):
    @concurrent_endpoint
    async def ask(self, me):
        await me.never.call_one()

    @concurrent_endpoint
    async def never(self):
        await asyncio.sleep(999)

    @concurrent_endpoint
    async def twice(self, number):
        breakpoint()
        await asyncio.sleep(0.5)
        return number

def buggy():
    secret = 41
    breakpoint()
    secret += 1
    return secret

procs = this_host().spawn_procs({{"gpus": 3}}, name="trainers")
workers = procs.spawn("workers", Worker)
workers.run.call(lambda: print("hello", current_rank().rank, {HOSTILE!r})).get()
ping, pong = procs.slice(gpus=0).spawn("ping", Ping), procs.slice(gpus=1).spawn("pong", Pong)
patient = procs.slice(gpus=2).spawn({HOSTILE!r}, Patient)
patient.ask.call_one(patient)
stuck = ping.ask.call_one(pong, ping)
print("ready", flush=True)
for line in sys.stdin:
    print("=", eval(line), flush=True)
"""


def start(*args, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-m", "ferrule", *map(str, args)]
    return subprocess.Popen(command, encoding="utf-8", **{**pipes, **options})


def ferrule(*args, typed="", status=0):
    command = start(*args)
    out, err = command.communicate(typed, timeout=LONG)
    assert command.returncode == status, err
    assert all(c.isprintable() or c in "\n\t" for c in out + err)
    return out + err


def read_until(stream, text):
    while text not in (line := stream.readline()):
        assert line
    return line


class Job:
    def __init__(self, client):
        self.client, self.pid = client, client.pid
        read_until(client.stdout, "ready")

    def send(self, expression):
        print(expression, file=self.client.stdin, flush=True)

    def result(self):
        return read_until(self.client.stdout, "= ")[2:].strip()

    def status(self, wanted=lambda report: True):
        def look():
            report = json.loads(ferrule("status", self.pid, "--json"))
            return wanted(report) and report

        return until(look)


@pytest.fixture
def stuck(programs):
    client = programs.start(STUCK_JOB, file="train.py", env={"FERRULE_STOP_TIMEOUT": "0.1"})
    yield Job(client)
    client.kill()
    client.communicate()


def test_a_stuck_job_is_found_and_explained(stuck):
    [listed] = [job for job in json.loads(ferrule("ps", "--json")) if job["pid"] == stuck.pid]
    assert listed["procs"] == 3 and listed["command"][-1] == "train.py"
    stuck.send("stuck.get()")

    def is_all_there(report):
        return report["cycles"] and report["procs"][0]["actors"][0]["waits_for"]

    report = stuck.status(is_all_there)
    [cycle] = report["cycles"]
    assert sorted(each["name"] for each in cycle) == ["ping", "pong"]
    client, *procs = report["procs"]
    assert [(p["mesh"], p["rank"]) for p in procs] == [("trainers", rank) for rank in range(3)]
    assert [wait["name"] for wait in client["actors"][0]["waits_for"]] == ["ping"]
    ping, patient = procs[0]["actors"][1], procs[2]["actors"][1]
    assert "train.py" in ping["stack"][0] and ping["waiting"] == 1
    # It waits for itself, and that is no deadlock, since its endpoints are concurrent.
    assert patient["name"] == HOSTILE and patient["waits_for"][0]["id"] == patient["id"]
    assert all(proc["memory"] > 1 << 20 for proc in procs)
    assert read_proc(procs[2]["pid"], "comm") == b"trainers[2]\n"
    assert read_proc(procs[2]["pid"], "cmdline").endswith(b"mesh=trainers\0rank=2\0")

    # None of the client's Python can run now, nor any of rank 2's.
    for pid in (stuck.pid, procs[2]["pid"]):
        suspend(pid)
    [row] = [row for row in ferrule("ps").splitlines() if row.startswith(listed["job"])]
    # An emulator's command is too long for the row.
    assert shlex.join(listed["command"])[:60] in row
    text = ferrule("status", listed["job"])
    assert "DEADLOCK: p" in text and "waits for pong 0: ask" in text
    assert text.count("unresponsive: it is suspended") == 2
    logs = ferrule("logs", stuck.pid, "--rank", 1, "-n", 2).splitlines()
    assert logs == ["[trainers 1] hello 1 a\\x1b]0;title\\x07", "[trainers 1] b\\u202e"]
    os.kill(procs[2]["pid"], signal.SIGKILL)
    assert "failed: its proc" in ferrule("status", stuck.pid)
    assert "no proc has the rank 9" in ferrule("logs", stuck.pid, "--rank", 9, status=1)
    assert "You have no job 'nonesuch'" in ferrule("status", "nonesuch", status=1)


def test_a_breakpoint_waits_for_a_terminal_and_holds_up_nobody_else(stuck):
    assert "No actor of this job is waiting" in ferrule("debug", stuck.pid, status=1)
    follower = start("logs", stuck.pid, "-f", "--mesh", "trainers")
    read_until(follower.stdout, "hello 2")
    stuck.send("len(calls := [workers.slice(gpus=rank).run.call_one(buggy) for rank in (0, 2)])")
    stuck.result()
    notice = read_until(follower.stdout, "is paused at")
    read_until(follower.stdout, "is paused at")
    stuck.send("workers.slice(gpus=1).add.call_one().get()")
    assert stuck.result() == "1"
    report = stuck.status()
    assert f"ferrule debug {report['job']} --rank " in notice
    paused = report["procs"][1]["actors"][0]
    assert paused["state"] == "paused" and paused["stack"][0].endswith("in buggy")

    left = ferrule("debug", stuck.pid, typed="1\np secret\nsecret = 99\nprint('\\33[2J')\n")
    assert "workers on trainers 2" in left and "(Pdb) 41" in left and "Detached" in left
    stepped = ferrule("debug", stuck.pid, "--rank", 0, typed="n\n" * 9)
    assert "-> secret += 1" in stepped and "-> return secret" in stepped and "resumed" in stepped
    assert "BdbQuit" in ferrule("debug", stuck.pid, typed="q\n")
    stuck.send("calls[0].get(), type(calls[1].exception().exception).__name__")
    assert stuck.result() == "(100, 'BdbQuit')"
    # The second call reaches its breakpoint while the first is being stepped over its `await`.
    stuck.send("len(calls := [patient.twice.call_one(number) for number in (1, 2)])")
    stuck.result()
    read_until(follower.stdout, "is paused at")
    steps = "n\n" * (1 + (sys.version_info >= (3, 13)))
    stepped = ferrule("debug", stuck.pid, typed=f"{steps}p number\nw\nc\n")
    assert "(Pdb) 2" in stepped and "resumed" in stepped and "threading" not in stepped
    stuck.send("[call.get() for call in calls]")
    assert stuck.result() == "[1, 2]"
    stuck.client.stdin.close()
    stuck.client.stdin = None
    follower.communicate(timeout=LONG)
    assert follower.returncode == 0


def test_the_live_screen_redraws_and_gives_the_terminal_back(stuck):
    import termios

    ours, theirs = pty.openpty()
    modes, shown = termios.tcgetattr(theirs), b""
    watch = start("status", stuck.pid, "--watch", "--interval", 0.1, stdin=theirs, stdout=theirs)
    while shown.count(b"DEADLOCK") < 2:
        assert select.select([ours], [], [], LONG)[0]
        shown += os.read(ours, 1 << 16)
    os.write(ours, b"q")
    while not shown.endswith(b"\x1b[?1049l"):
        assert select.select([ours], [], [], LONG)[0]
        shown += os.read(ours, 1 << 16)
    watch.communicate(timeout=LONG)
    assert watch.returncode == 0 and termios.tcgetattr(theirs) == modes
    assert b"\x07" not in shown and b"\x1b[8m" not in shown
    os.close(ours)
    os.close(theirs)


def test_another_user_sees_nothing(stuck):
    if os.geteuid():
        pytest.skip("only root can become another user")
    source = (
        "import os, sys; from ferrule._commands import _jobs, ps; os.setuid(65534);"
        f"print({stuck.pid} in [p.pid for job in _jobs.local_jobs() for p in job.processes],"
        f"_jobs.read_memory_files({stuck.pid}, _jobs.INVITATION_FILE))"
    )
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "False []\n"


def test_a_thousand_ranks_fit_a_screen_and_the_odd_one_shows():
    def proc(rank, line):
        actor = {"name": "trainer", "state": "busy", "endpoint": "step", "seconds": rank / 10}
        actor |= {"reason": "", "waiting": 0, "unanswered": {}, "waits_for": []}
        actor["stack"] = [f"train.py:{line} in forward", "train.py:1 in step"]
        fields = {"id": str(rank), "mesh": "gpus", "rank": rank, "host": f"node{rank // 8}"}
        fields |= {"pid": 1 + rank, "memory": 1 << 30, "restarts": 0, "state": "running"}
        fields |= {"reason": "", "signal": None, "exit_code": None, "unsent": {}}
        return {**fields, "actors": [actor], "breakpoints": []}

    def report(line_of):
        procs = [proc(rank, line_of(rank)) for rank in range(1000)]
        procs[700].update(state="failed", reason="killed", signal=9, actors=[])
        return {"job": "j", "hosts": [], "cycles": [], "stores": [], "procs": procs}

    lines = fitted(report(lambda rank: 7 if rank == 512 else 9), 23)
    assert lines[2].startswith("gpus 700 (pid 701 on node87, 1 GiB): failed")
    assert lines[3].startswith("gpus 0-511,513-699,701-999 (998 procs on 125 hosts")
    assert lines[7].startswith("gpus 512 ") and lines[9] == "    at train.py:7 in forward"
    scattered = report(lambda rank: rank % 50)
    assert len(fitted(scattered, 23)) == 6 and len(render(scattered, Detail.EVERY_RANK)) > 3000


def test_a_cycle_is_found_exactly_when_there_is_one():
    from graphlib import CycleError, TopologicalSorter

    chance = random.Random(1)
    for _ in range(300):
        graph = {a: [b for b in "abcdefg" if chance.random() < 0.15] for a in "abcdef"}
        cycles = find_cycles(graph)
        for cycle in cycles:
            assert all(b in graph[a] for a, b in zip(cycle, cycle[1:] + cycle[:1], strict=True))
        try:
            TopologicalSorter(graph).prepare()
        except CycleError:
            assert cycles
    ring = {str(rank): [str((rank + 1) % 5000)] for rank in range(5000)}
    assert list(map(len, find_cycles(ring))) == [5000]


def test_output_also_goes_to_files(host, configure, tmp_path):
    configure(log_dir=tmp_path)
    with host.spawn_procs(name="../up") as procs:
        worker = procs.spawn("worker", Worker)
        worker.run.call_one(print, "\x1b[31mred\x1b[0m\x07").get(LONG)
        assert worker.run.call_one(lambda: sys.argv[1:]).get(LONG) == ["proc"]
        procs.restart().get(LONG)
        worker.run.call_one(lambda: print("no newline", end="")).get(LONG)
    [file] = tmp_path.glob("*/*")
    first, restart, *rest = file.read_text().splitlines()
    assert (file.name, file.stat().st_mode & 0o777, first) == ("_._up-0.log", 0o600, "red\\x07")
    assert "restart()" in restart and rest == ["no newline", "ferrule: its proc was stopped"]

    with host.spawn_procs(name="full") as procs:
        worker = procs.spawn("worker", Worker)
        worker.initialized.get(LONG)
        (full := file.with_name("full-0.log")).unlink()
        full.mkdir()
        worker.run.call_one(print, "kept").get(LONG)
        assert "kept\n" in procs.logs().get(LONG) and "cannot be written" in procs.logs().get(LONG)

    configure(log_dir=file)
    with pytest.raises(SupervisionError, match="Change the setting log_dir"):
        host.spawn_procs().initialized.get(LONG)
