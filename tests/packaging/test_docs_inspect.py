"""docs/inspect.md shows what the commands print."""

import re
import subprocess
import sys
import time

from ci.manual import block

PROGRAM = """
from ferrule.actor import Actor, endpoint, this_host

class Worker(Actor):
    @endpoint
    def ask(self, other, me):
        other.ask.call_one(me, other).get()

    @endpoint
    def buggy(self):
        breakpoint()

procs = this_host().spawn_procs({"gpus": 3}, name="trainers")
workers = procs.spawn("workers", Worker)
ping, pong = procs.slice(gpus=0).spawn("ping", Worker), procs.slice(gpus=1).spawn("pong", Worker)
ping.ask.call_one(pong, ping)
workers.slice(gpus=2).buggy.call_one().get()
"""


def test_a_pause_and_a_deadlock_look_as_shown(tmp_path):
    def with_the_manuals_id(text):
        return re.sub(r"\b[0-9a-f]{8}\b", "5f0c9a1e", text)

    (tmp_path / "train.py").write_text(PROGRAM)
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "train.py"], **options) as client:
        try:
            notice = with_the_manuals_id(client.stderr.readline())
            assert block("inspect.md", "is paused at").shows(notice), notice
            command = [sys.executable, "-m", "ferrule", "status", str(client.pid)]
            deadline = time.monotonic() + 120
            while "DEADLOCK" not in (report := subprocess.check_output(command, text=True)):
                assert time.monotonic() < deadline, report
            report = re.sub(r"[\d.]+ MiB", "1.0 MiB", with_the_manuals_id(report))
            assert block("inspect.md", "DEADLOCK").shows(report), report
        finally:
            client.kill()
