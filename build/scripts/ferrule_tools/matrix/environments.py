"""Makes a cell's environment, and proves that it holds the torch and Python that it names."""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ferrule_tools.cache import cache_root, evict
from ferrule_tools.conda import NoSuchPackageError, conda_environment
from ferrule_tools.errors import ToolError
from ferrule_tools.matrix.cells import NEWEST, NONE, Cell
from ferrule_tools.progress import Step, StepError, step
from ferrule_tools.venvs import make_venv, uv

PLUGIN = "ferrule_matrix_plugin"
_VERSIONS = """
import importlib.util, json, platform, sys
torch = __import__("torch").__version__ if importlib.util.find_spec("torch") else None
print("versions:", json.dumps([torch, platform.python_version() + sys.abiflags]))
"""


@dataclass(frozen=True)
class Environment:
    """A cell, ready to run. `torch` and `python` are the versions that it reported."""

    executable: Path
    torch: str | None
    python: str

    def variables(self) -> dict[str, str]:
        """Ours, without whatever would let another Python's packages or options in."""
        foreign = ["PYTHONPATH", "PYTHONHOME", "PYTEST_ADDOPTS", "PYTEST_PLUGINS", "VIRTUAL_ENV"]
        # uv compiles nothing, so with this set every process of every test would compile anew.
        foreign.append("PYTHONDONTWRITEBYTECODE")
        env = {key: value for key, value in os.environ.items() if key not in foreign}
        path = os.pathsep.join([str(self.executable.parent), env.get("PATH", os.defpath)])
        return {**env, "PATH": path, "PYTHONNOUSERSITE": "1"}


@contextmanager
def environment(
    cell: Cell, requirements: Sequence[str | Path], *, discard: bool = False
) -> Iterator[Environment]:
    """Makes a new virtual environment for a cell, over a cached one from conda-forge.

    Args:
        cell: Which torch and Python.
        requirements: Arguments for `uv pip install`, with absolute paths. None of them can
            replace the cell's torch.
        discard: Whether to remove the cached environment and its downloads afterwards.

    Yields:
        The environment, which is removed when the block ends.

    Raises:
        ToolError: It cannot be made, or holds another torch or Python than the cell names.

    Example:
        >>> with environment(select("2.10/3.12")[0], [wheel]) as env:
        ...     subprocess.run([env.executable, "-c", "import torch, pkg"], env=env.variables())
    """
    with ExitStack() as cleanup:
        base = _base(cell, discard)
        if discard:
            cleanup.callback(evict, base)
        # Beside uv's cache, so that gigabytes are linked rather than copied.
        (parent := cache_root() / "matrix").mkdir(exist_ok=True)
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=parent)))
        with step(f"install the wheel for {cell}") as install:
            python = make_venv(install, folder, base / "bin/python", system_site=True)
            options = [*_torch_options(cell, folder), *(["--no-cache"] * discard)]
            if requirements or cell.source == "pypi":
                _install(install, cell, ["--python", python, *options, *requirements])
            (site,) = folder.glob("lib/python*/site-packages")
            script = Path(__file__).parents[1] / "scripts/matrix_plugin.py"
            shutil.copy(script, site / f"{PLUGIN}.py")
            made = _verified(cell, python, install)
        yield made


def _install(current: Step, cell: Cell, arguments: Sequence[str | Path]) -> None:
    try:
        uv(current, ["pip", "install", *arguments])
    except StepError as error:
        if "No solution found" in error.output:
            error.message = f"No set of packages fits {cell}."
            error.fix = "Check that PyPI has its torch and each requirement for that Python."
        raise


def newest_torch() -> str:
    """The version that the index gives today.

    Raises:
        ToolError: The index cannot be reached, or names none.
    """
    with step("ask the index for its newest torch") as asking, tempfile.TemporaryDirectory() as tmp:
        (request := Path(tmp, "request.in")).write_text("torch")
        options = ["--no-deps", "--no-header", "--python", sys.executable, "--python-version=3.13"]
        answer = uv(asking, ["pip", "compile", *options, str(request)])
    if not (match := re.search(r"^torch==(\d+\.\d+\S*)", answer, re.MULTILINE)):
        raise ToolError("The index did not name a version of torch.", detail=answer)
    return match[1]


def conda_specs(cell: Cell) -> list[str]:
    """What a cell takes from conda-forge."""
    specs = [f"python={cell.python.removesuffix('t')}"]
    if cell.python.endswith("t"):
        specs.append(f"python_abi * *_cp{cell.python.replace('.', '')}")
    if cell.source.startswith("cpu"):
        specs += [f"pytorch {cell.torch}.* {cell.source}*", _numpy(cell)]
    return specs


def _base(cell: Cell, private: bool) -> Path:
    name = f"torch-{cell.torch}-" * cell.source.startswith("cpu") + f"python-{cell.python}"
    if private:
        name += "-once"
    try:
        return conda_environment(name, conda_specs(cell), keep_downloads=not private)
    except NoSuchPackageError as error:
        other = f", or take PyPI's build: pypi-{cell}" if cell.source.startswith("cpu") else ""
        error.fix = f"Name another Python{other}. {error.fix}"
        raise


def _numpy(cell: Cell) -> str:
    """Before 2.3, torch was compiled against numpy 1, and its metadata does not say so."""
    return "numpy<2" if cell.release < (2, 3) else "numpy"


def _torch_options(cell: Cell, folder: Path) -> list[str]:
    if cell.source == "pypi":
        release = newest_torch() if cell.torch == NEWEST else f"{cell.from_pypi or cell.torch}.*"
        (overrides := folder / "overrides.txt").write_text(f"torch=={release}\n")
        return [f"--overrides={overrides.as_uri()}", "torch", _numpy(cell)]
    # uv does not look into the base, and would cover its torch if anything asked for one.
    (excludes := folder / "excludes.txt").write_text("torch\n" + "numpy\n" * (cell.torch != NONE))
    return [f"--excludes={excludes.as_uri()}"]


def _verified(cell: Cell, python: Path, current: Step) -> Environment:
    env = Environment(python, None, "").variables()
    fix = f"The torch of {cell} does not import. If its cache is damaged, delete {cache_root()}."
    output = current.run([python, "-c", _VERSIONS], env=env, cwd=python.parent, fix=fix)
    torch, version = json.loads(output.rpartition("versions:")[2].partition("\n")[0])
    check_versions(cell, torch, version)
    return Environment(python, torch, version)


def check_versions(cell: Cell, torch: str | None, python: str) -> None:
    """Raises `ToolError` unless these versions, as an environment reported them, are the cell's."""
    release = ".".join(torch.split(".")[:2]) if torch else NONE
    right_torch = release != NONE if cell.torch == NEWEST else release == cell.torch
    same_series = python.startswith(f"{cell.python.removesuffix('t')}.")
    if not (right_torch and same_series and python.endswith("t") == cell.python.endswith("t")):
        raise ToolError(
            f"The cell {cell} runs torch {torch or NONE} on Python {python}.",
            "Look for a requirement of the wheel or the tests that brings another torch.",
        )
