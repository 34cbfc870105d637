"""Runs each command and function that gives JSON or a dict, and lists the keys that it gave.

`python json_outputs.py FOLDER` prints them, for a release's `json_keys.json`.
"""

import json
import subprocess
import sys
from pathlib import Path

from fixture_wheels import compile_c, extension, library, make_wheel, native_wheel

STORE = """
import json, numpy
from ferrule import buffer, store
store.initialize().get()
with store.LatencyTracker() as tracker:
    store.put("w", numpy.ones(4)).get()
tracker.export_trace("trace.json")
trace = json.load(open("trace.json"))
print(json.dumps(dict(store=store.stats().get(), buffer=buffer.stats(), trace=trace)))
"""
SETUP = "from setuptools import setup\nsetup(name='demo', version='1', py_modules=['demo'])"
ALLOW = "[tool.ferrule]\nallow = [{ rule = 'needed', file = '*/one.*', reason = 'supplied' }]"


def keys(value, path=""):
    """The path of each key, as in `needs.glibc` or `findings[].rule`."""
    if isinstance(value, dict):
        below = (keys(each, f"{path}.{key}") | {f"{path}.{key}"} for key, each in value.items())
        return set().union(*below)
    if isinstance(value, list):
        return set().union(*(keys(each, f"{path}[]") for each in value))
    return set()


def _run(folder, *arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def _tools(folder, verb, *arguments):
    return _run(folder, "-m", "ferrule_tools", verb, "--json", *arguments)


def _project(folder):
    (folder / "project/tests").mkdir(parents=True)
    (folder / "project/setup.py").write_text(SETUP)
    (folder / "project/demo.py").write_text("")
    (folder / "project/tests/test_demo.py").write_text("def test_import():\n    import demo\n")
    return folder / "project"


def audit(folder):
    module = compile_c(extension(), link=[library("libother.so")])
    wheel = make_wheel(folder, {"pkg/one.abi3.so": module, "pkg/two.abi3.so": module})
    (folder / "pyproject.toml").write_text(ALLOW)
    return _tools(folder, "audit", wheel, "missing.whl", "--config", "pyproject.toml")


def info(folder):
    report = _run(folder, "-m", "ferrule", "info", "--json")
    # The record is from a machine without these devices. One that has them gives no `reason`.
    for device in ("cuda", "nccl", "rdma"):
        if report[device]["available"]:
            report[device]["reason"] = None
    return report


def inject(folder):
    wheel = native_wheel(folder)
    return _tools(folder, "inject", wheel, "--python", sys.executable, "--target", folder / "site")


def matrix(folder):
    wheel = make_wheel(folder, {"demo.py": ""}, tag="py3-none-any")
    cell = "none/{}.{}".format(*sys.version_info)
    return _tools(folder, "matrix", wheel, "--tests", _project(folder) / "tests", "--torch", cell)


OUTPUTS = {
    "audit": audit,
    "error": lambda folder: _tools(folder, "wheel", "missing"),
    "info": info,
    "inject": inject,
    "matrix": matrix,
    "run": lambda folder: _tools(_project(folder), "run", "true"),
    "stats": lambda folder: _run(folder, "-c", STORE),
    "wheel": lambda folder: _tools(folder, "wheel", _project(folder)),
}

if __name__ == "__main__":
    found = {}
    for name, output in OUTPUTS.items():
        (folder := Path(sys.argv[1], name).absolute()).mkdir(parents=True)
        found[name] = sorted(keys(output(folder)))
    print(json.dumps(found, indent=1))
