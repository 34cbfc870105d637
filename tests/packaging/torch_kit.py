"""Builds torch extensions, and runs them beside a real torch of conda-forge or PyPI."""

import email.parser
import json
import subprocess
import zipfile
from contextlib import contextmanager
from pathlib import Path

from packaging.requirements import Requirement

from ferrule_tools.audit.torch_manifest import MANIFEST
from ferrule_tools.matrix import cells
from ferrule_tools.matrix.environments import environment
from ferrule_tools.progress import step
from ferrule_tools.venvs import uv


def build(tools, project, out, *options):
    return Path(json.loads(tools("wheel", project, "-o", out, "--json", *options).stdout)["wheel"])


def dist_info(wheel, name):
    with zipfile.ZipFile(wheel) as archive:
        (member,) = (each for each in archive.namelist() if each.endswith(f".dist-info/{name}"))
        return archive.read(member)


def builds_of(wheel):
    return json.loads(dist_info(wheel, MANIFEST))["builds"]


def admitted(wheel):
    """The releases from 2.0 to 2.19 that the wheel's requirement admits."""
    fields = email.parser.BytesHeaderParser().parsebytes(dist_info(wheel, "METADATA"))
    (torch,) = (r for r in map(Requirement, fields.get_all("Requires-Dist")) if r.name == "torch")
    return [f"2.{minor}" for minor in range(20) if f"2.{minor}.0" in torch.specifier]


def run_python(python, *arguments, cwd, status=0, **variables):
    """All that it prints."""
    done = subprocess.run(
        [python, *arguments],
        env={"PATH": "/usr/bin:/bin", "HOME": str(cwd), **variables},
        cwd=cwd,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


@contextmanager
def beside(cell, wheel, *requirements):
    """The Python of a matrix cell, such as "2.10/3.12", with the wheel but not its requirements."""
    (chosen,) = cells.select(cell)
    with environment(chosen, ["pytest", *requirements], discard=chosen.source == "pypi") as made:
        with step(f"install {wheel.name}") as current:
            uv(current, ["pip", "install", "--python", made.executable, "--no-deps", wheel])
        yield made.executable
