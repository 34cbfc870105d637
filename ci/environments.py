"""`python -m ci.environments GROUP [WHEEL]`: makes `.nox/GROUP` and prints its interpreter.

It holds that dependency group of pyproject.toml, the toolchain, and the wheel. A group
`GROUP-no-deps` is added without its packages' own dependencies.
"""

import sys
from pathlib import Path
from typing import Any

from ci.bootstrap import ROOT
from ferrule_tools.cache import digest, remove_tree
from ferrule_tools.conda import conda_environment
from ferrule_tools.config import read_toml
from ferrule_tools.errors import without_traceback
from ferrule_tools.progress import step
from ferrule_tools.venvs import make_venv, uv

# conda-forge's CPU build takes 1 GB, and PyPI's CUDA build 5.6.
TORCH = ("python=3.11", "pytorch ==2.13.0 cpu_generic*", "numpy")


def _groups() -> dict[str, Any]:
    return dict(read_toml(ROOT / "pyproject.toml")["dependency-groups"])


def requirements(group: str) -> list[str]:
    entries = _groups()[group]
    nested = [[e] if isinstance(e, str) else requirements(e["include-group"]) for e in entries]
    return [requirement for each in nested for requirement in each]


def make_environment(group: str, wheel: Path | None) -> Path:
    # The cache never prunes an environment whose name starts with "nox-".
    name, specs = ("nox-torch", TORCH) if wheel else ("nox-python", TORCH[:1])
    base = conda_environment(name, specs)
    folder = ROOT / ".nox" / group
    wanted = requirements(group)
    bare = _groups().get(f"{group}-no-deps", [])
    stamp = folder / digest(folder, base, wanted + bare)
    with step(f"prepare the {group} environment") as current:
        if not stamp.exists():
            remove_tree(folder)
            python = make_venv(current, folder, base / "bin/python", wanted, system_site=True)
            if bare:
                uv(current, ["pip", "install", "--no-deps", f"--python={python}", *bare])
            stamp.touch()
        fresh = ["--reinstall-package=ferrule", "--reinstall-package=ferrule-tools"]
        ours = [ROOT / "build/scripts", *([wheel.absolute()] if wheel else [])]
        options = ["--compile-bytecode", f"--python={folder / 'bin/python'}"]
        uv(current, ["pip", "install", *options, *fresh, *ours])
    return folder / "bin/python"


if __name__ == "__main__":
    with without_traceback():
        print(make_environment(sys.argv[1], Path(sys.argv[2]) if sys.argv[2:] else None))
