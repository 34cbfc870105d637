"""Imports a finished wheel beside a release of torch, and runs the project's smoke test there."""

import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

from ferrule_tools.audit.torch_manifest import MANIFEST
from ferrule_tools.cache import cache_root
from ferrule_tools.elf import open_elf
from ferrule_tools.errors import ToolError
from ferrule_tools.progress import say, step
from ferrule_tools.pytorch.install import Torch, install_without_torch, torch_environment
from ferrule_tools.pytorch.stand_ins import FILES
from ferrule_tools.wheel.finish import binaries

_TIMEOUT = 300
# Folders that a project ships by accident, and that nobody imports.
_NOT_PACKAGES = {"test", "tests", "benchmark", "benchmarks", "example", "examples", "docs"}
_NOT_DELIVERED = "The wheel was not delivered."


def check_beside(wheel: Path, torch: Torch, python: Path, smoke_test: Path | None) -> None:
    """Imports the wheel's packages and loads each of its libraries.

    A wheel with kernels is loaded twice: the second time as beside a CPU-only torch.

    Raises:
        ToolError: Something does not load, or the smoke test fails. The message names the release.
    """
    if smoke_test and not smoke_test.is_file():
        raise ToolError(
            f"The smoke test {smoke_test} is missing.", "Mend `smoke-test` in [tool.ferrule]."
        )
    interpreter = torch_environment(torch, python) / "bin/python"
    with tempfile.TemporaryDirectory(dir=cache_root(), prefix="gate-") as name:
        scratch, version = Path(name), torch.wheel.version
        site, env = scratch / "site", {"PATH": os.defpath, "HOME": name, "TMPDIR": name}
        with step(f"import the wheel beside torch {version}") as current:
            options = ["--python", str(interpreter), "--target", str(site)]
            install_without_torch(current, [*options, *["--no-deps"] * (not smoke_test), wheel])
            (scratch / "plan.json").write_text(json.dumps(_plan(wheel, site)))
            said = current.run(
                [interpreter, "-I", FILES / "import_wheel.py", site, "plan.json"],
                env=env,
                cwd=scratch,
                timeout=_TIMEOUT,
                fix=_NOT_DELIVERED,
            )
            for note in sorted({line for line in said.splitlines() if line.startswith("note: ")}):
                say(f"  {note}")
        if smoke_test:
            with step(f"run the smoke test beside torch {version}") as current:
                said = current.run(
                    [interpreter, "-s", shutil.copy(smoke_test, scratch)],
                    env={**env, "PYTHONPATH": str(site)},
                    cwd=scratch,
                    timeout=_TIMEOUT,
                    fix=_NOT_DELIVERED,
                )
                say(said.rstrip())


def _plan(wheel: Path, site: Path) -> dict[str, object]:
    """What import_wheel.py is to load."""
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        (manifest,) = (name for name in names if name.endswith(f".dist-info/{MANIFEST}"))
        builds = json.loads(archive.read(manifest))["builds"]
    libraries: dict[str, str | None] = {}
    for binary in binaries(site):
        path = binary.relative_to(site)
        if str(path) not in names or path.parts[0].endswith((".torch", ".libs")):
            continue
        with open_elf(binary) as elf:
            if not elf.interpreter():
                module = [*path.parts[:-1], path.name.partition(".")[0]]
                is_module = f"PyInit_{module[-1]}" in set(elf.defined_names())
                libraries[str(path)] = ".".join(module) if is_module else None
    tops = {name.partition("/")[0].removesuffix(".py") for name in names if name.endswith(".py")}
    return {
        "packages": sorted(name for name in tops - _NOT_PACKAGES if name.isidentifier()),
        "libraries": libraries,
        "cuda": any(build["cuda"] for build in builds),
    }
