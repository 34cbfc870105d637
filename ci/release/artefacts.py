"""The files of a release. Each is built when it is first asked for."""

from functools import cached_property
from pathlib import Path

from ferrule_tools.toolchain.target import ARCHES, Target
from ferrule_tools.wheel.pipeline import build_wheel
from ferrule_tools.wheel.sdist import build_sdist

FREE_THREADED = "3.14t"
ABI3T = "3.15"


class Artefacts:
    def __init__(self, checkout: Path, out: Path) -> None:
        self.checkout, self.out = checkout, out

    def _wheel(self, source: Path, arch: str = "x86_64", python: str | None = None) -> Path:
        return build_wheel(source, self.out, target=Target(arch), python=python)[0]

    @cached_property
    def sdist(self) -> Path:
        return build_sdist(self.checkout, self.out)

    @cached_property
    def x86_64(self) -> Path:
        return self._wheel(self.sdist, python="3.12")

    @cached_property
    def aarch64(self) -> Path:
        return self._wheel(self.sdist, "aarch64", "3.12")

    @cached_property
    def free_threaded(self) -> Path:
        return self._wheel(self.sdist, python=FREE_THREADED)

    @cached_property
    def free_threaded_aarch64(self) -> Path:
        return self._wheel(self.sdist, "aarch64", FREE_THREADED)

    @cached_property
    def abi3t(self) -> Path:
        return self._wheel(self.sdist, python=ABI3T)

    @cached_property
    def toolchain(self) -> list[Path]:
        sdist = build_sdist(self.checkout / "build/scripts", self.out)
        return [sdist, self._wheel(sdist)]

    @cached_property
    def static_libraries(self) -> list[Path]:
        projects = [self.checkout / "build" / name for name in ("rdma-core", "libzmq")]
        return [self._wheel(project, arch) for project in projects for arch in ARCHES]

    def runtime_wheels(self) -> list[Path]:
        free_threaded = [self.free_threaded, self.free_threaded_aarch64]
        return [self.x86_64, self.aarch64, *free_threaded, self.abi3t]

    def everything(self) -> list[Path]:
        return [self.sdist, *self.runtime_wheels(), *self.toolchain, *self.static_libraries]
