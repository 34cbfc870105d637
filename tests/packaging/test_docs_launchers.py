"""The launcher that docs/launchers.md writes, run against stand-ins for PBS's commands."""

import ast
import os
import socket
import subprocess
import sys

import pytest

from ci.manual import block

PROGRAM = block("launchers.md", "class PBS(Launcher)").text
COMMANDS = {
    "qsub": "echo 7.server",
    # Queued at the first look, and running at the second.
    "qstat": """state=$([ "$(grep -c qstat calls)" = 1 ] && echo Q || echo R)
echo '{"Jobs": {"7.server": {"job_state": "'$state'", "exec_host": "'$NODES'"}}}'""",
    "qdel": "",
    "ssh": 'echo "Welcome to $3"; [ "$3" = down ] && exit 255; exec sh -c "$4"',
}


@pytest.fixture
def run(tmp_path):
    for name, body in COMMANDS.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$1" "$2" "$3" >> calls\n{body}\n')
        (tmp_path / name).chmod(0o755)
    (tmp_path / "python3").symlink_to(os.path.realpath(sys.executable))
    (tmp_path / "train.py").write_text(PROGRAM + "    hosts.initialized.get()\n")

    def run(nodes):
        environ = {
            **os.environ,
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "NODES": nodes,
            "FERRULE_ADDRESS": "127.0.0.1",
            "FERRULE_HOST_CACHE": str(tmp_path / "cache"),
        }
        command = [sys.executable, "train.py"]
        done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)
        return done, [line.strip() for line in (tmp_path / "calls").read_text().splitlines()]

    return run


def test_it_uses_public_names_alone():
    nodes = list(ast.walk(ast.parse(PROGRAM)))
    names = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    names += [part for n in nodes if isinstance(n, ast.ImportFrom) for part in n.module.split(".")]
    assert [name for name in names if name.startswith("_")] == ["__init__"]


def test_it_waits_for_its_job_runs_actors_and_deletes_the_job(run):
    done, calls = run("a/0*8+b/0*8")
    assert done.stdout == f"{[socket.gethostname()] * 2}\n", done.stderr
    assert done.stderr == "ferrule: PBS job 7.server is queued\n"
    assert calls[0] == "qsub -l select=2,place=scatter,walltime=1:00:00 --"
    assert sorted(call[-1] for call in calls if call.startswith("ssh")) == ["a", "b"]
    assert calls[-1] == "qdel 7.server"


@pytest.mark.parametrize(
    ("nodes", "told"),
    [
        ("a/0+down/0", "down: ssh exited with status 255.\nIts last output:\n  | Welcome to down"),
        ("a/0", "The launcher's size is 2, but its acquire() named 1 hosts"),
    ],
)
def test_a_failed_start_is_explained_and_deletes_the_job(run, nodes, told):
    done, calls = run(nodes)
    assert done.returncode == 1
    assert told in done.stderr
    assert calls[-1] == "qdel 7.server"
