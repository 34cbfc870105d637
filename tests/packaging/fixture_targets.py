"""Pythons for the tests of `inject` to write into, and ways to look at them afterwards."""

import json
import os
import subprocess
import venv

from fixture_wheels import make_wheel

from ferrule_tools.cli import main

CLEAN = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")}


class Venv:
    """A virtual environment with no pip."""

    def __init__(self, prefix):
        venv.create(prefix, symlinks=True)
        self.prefix, self.python = prefix, prefix / "bin/python"
        (self.site,) = prefix.glob("lib/python*/site-packages")

    def run(self, code):
        done = subprocess.run([self.python, "-c", code], env=CLEAN, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def tree(self):
        return tree(self.prefix)

    def preinstall(self, name, version, requires=()):
        """A package as pip would have left it."""
        info = self.site / f"{name}-{version}.dist-info"
        info.mkdir()
        needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{needs}")
        (info / "INSTALLER").write_text("pip\n")
        (self.site / f"{name}.py").write_text(f"VERSION = {version!r}")


def tree(root, *, times=False):
    """Every path under `root`, with its mode and its content or where it links to."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (os.path.join(folder, name) for name in folders + files):
            status, content = os.lstat(path), None
            if os.path.islink(path):
                content = os.readlink(path)
            elif os.path.isfile(path):
                with open(path, "rb") as stream:
                    content = stream.read()
            key = os.path.relpath(path, root)
            found[key] = (status.st_mode, content, times and status.st_mtime_ns)
    return found


def pure_wheel(folder, name, version="1.0", requires=(), files=None, **options):
    files = files or {f"{name}.py": f"VERSION = {version!r}"}
    options.setdefault("tag", "py3-none-any")
    return make_wheel(folder, files, name=name, version=version, requires=requires, **options)


def run_inject(capsys, *arguments, status=0):
    """The command's JSON. For a failure, `said` is what it wrote to standard error."""
    capsys.readouterr()
    ended = main(["inject", "--json", *map(str, arguments)])
    output = capsys.readouterr()
    assert ended == status, output.err
    return {**json.loads(output.out), "said": output.err}


def names(packages):
    return [f"{package['name']} {package['version']}" for package in packages]
