"""Mistakes in arguments are reported at the call, before any host is touched."""

import sys

import pytest

from ferrule import FerruleError
from ferrule._messaging import parse_address
from ferrule.alloc import SSH, AllocationError, Ray, RemoteAllocator, Slurm, Static, join_ranks

KEY = "ab" * 32
MISTAKES = {
    'SSH("host")': "list of strings",
    "SSH([])": "at least one",
    "SSH([1])": "list of strings",
    'SSH(["-oProxyCommand=x"])': "cannot name a host",
    'SSH(["a b"])': "cannot name a host",
    'SSH(["a\\n"])': "cannot name a host",
    'SSH(["`x`@a"])': "cannot name a host",
    'SSH(["a;b"])': "cannot name a host",
    'SSH(["a"], ssh_args="-p 22")': "list of strings",
    'SSH(["a"], python="")': "name or path",
    "Slurm()": "say how many",
    "Slurm(0)": "from 1 up",
    'Slurm("2")': "from 1 up",
    'Slurm(1, python="--help")': "name or path",
    'Slurm(1, sbatch_args="--hold")': "list of strings",
    "Ray()": "from 1 up",
    "Ray(1, gpus_per_node=-1)": "from 0 up",
    "Ray(1, cpus_per_node=0)": "ask for a CPU",
    'Static("a:1", KEY)': "list of strings",
    "Static([], KEY)": "at least one",
    'Static(["a"], KEY)': "HOST:PORT",
    'Static(["a:70000"], KEY)': "HOST:PORT",
    'Static(["::1:5"], KEY)': "IPV6",
    'Static([":5"], KEY)': "a host and a port",
    'Static(["a:1"], 5)': "path or text",
    'Static(["a:1"], KEY, wait=-1)': "seconds",
    'RemoteAllocator(["a"])': "a launcher",
    'RemoteAllocator(SSH(["a"]), workspace="/absent")': "no file or folder",
    'RemoteAllocator(SSH(["a"]), workspace=[5])': "paths and modules",
    'RemoteAllocator(SSH(["a"]), workspace=sys)': "has no file",
    'RemoteAllocator(SSH(["a"]), env={"A": 1})': "strings",
    'RemoteAllocator(SSH(["a"]), env={"A=": "1"})': "cannot name a variable",
    'RemoteAllocator(SSH(["a"]), interface=0)': "name of a network interface",
    "join_ranks(timeout=0)": "seconds",
    "join_ranks()": "torchrun",
}


@pytest.mark.parametrize("call", MISTAKES)
def test_a_mistake_is_explained(call, monkeypatch):
    for name in ("SLURM_JOB_ID", "RANK"):
        monkeypatch.delenv(name, raising=False)
    names = [SSH, Ray, RemoteAllocator, Slurm, Static, join_ranks, sys]
    with pytest.raises(FerruleError, match=MISTAKES[call]):
        eval(call, {"KEY": KEY, **{value.__name__: value for value in names}})


def test_the_usual_forms_of_a_host_are_taken():
    assert SSH(["a", "me@a.b-c", "me@corp@a", "::1", "ssh://me@[::1]:22"]).size == 5
    forms = ["a:1", "tcp://a:1", "[::1]:1", ":1"]
    assert [parse_address(form)[0] for form in forms] == ["a", "a", "::1", ""]


@pytest.mark.parametrize("engine", [lambda: SSH(["a"]), lambda: Slurm(1, submit=True)])
def test_a_missing_launcher_is_named(engine, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    hosts = RemoteAllocator(engine()).allocate()
    with hosts, pytest.raises(AllocationError, match=r"annot run (ssh|sbatch): No such file"):
        hosts.initialized.get()


def test_a_missing_ray_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(AllocationError, match="pip install ray"):
        RemoteAllocator(Ray(1)).allocate()
