"""Installs the pinned programs."""

import platform
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ferrule_tools import pins
from ferrule_tools.cache import cached, digest
from ferrule_tools.conda import conda_environment
from ferrule_tools.progress import step
from ferrule_tools.toolchain.parallel import within_jobs
from ferrule_tools.venvs import uv


@dataclass(frozen=True)
class Programs:
    """The folders of the pinned tools: those from PyPI, and those from conda-forge."""

    pypi: Path
    conda: Path

    @property
    def zig(self) -> Path:
        """Installed when it is first asked for: a build with GCC never does."""
        return install_zig()

    @property
    def ccache(self) -> Path:
        return self.conda / "bin/ccache"

    def llvm(self, tool: str) -> Path:
        """The path of one of LLVM's binary tools, such as `strip`."""
        return self.conda / "bin" / f"llvm-{tool}"

    def by_name(self) -> dict[str, Path]:
        """The names under which a build finds them."""
        binutils = ("ar", "nm", "objcopy", "objdump", "ranlib", "readelf", "strings", "strip")
        return {
            **{name: self.llvm(name) for name in binutils},
            **{f"llvm-{name}": self.llvm(name) for name in binutils},
            **{name: self.pypi / "cmake/data/bin" / name for name in ("cmake", "ctest")},
            **{name: self.pypi / "bin" / name for name in ("ninja", "patchelf")},
            **dict.fromkeys(("make", "gmake"), self.conda / "bin/make"),
            **dict.fromkeys(("pkg-config", "pkgconf"), self.conda / "bin/pkgconf"),
        }


def install_programs() -> Programs:
    """Installs the pinned tools unless the cache has them. Raises `StepError` if it cannot."""
    tools = pins.tools()
    names = [name for name in tools["pypi"] if name != "ziglang"]
    specs = [f"{name}=={version}" for name, version in tools["conda"].items()]
    pypi, conda = within_jobs(
        [partial(_from_pypi, names), partial(conda_environment, "binary-tools", specs)]
    )
    return Programs(pypi, conda)


def install_zig() -> Path:
    """The program, which is also clang and lld. Raises `StepError` if it cannot be installed."""
    return _from_pypi(["ziglang"]) / "ziglang" / "zig"


def _from_pypi(names: list[str]) -> Path:
    requirements = [f"{name}=={pins.tools()['pypi'][name]}" for name in names]

    def make(folder: Path) -> None:
        with step(f"install {', '.join(names)} from PyPI") as install:
            options = ["--no-deps", "--only-binary=:all:", f"--python={sys.executable}"]
            uv(install, ["pip", "install", *options, "--target", folder, *requirements])

    return cached("programs", digest(requirements, platform.machine()), make)
