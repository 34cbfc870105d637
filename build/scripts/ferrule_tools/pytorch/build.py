"""Builds a project against each release of torch, joins the builds, and gates the wheel."""

import platform
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ferrule_tools.audit import Report
from ferrule_tools.audit.torch_abi import OPENMP, abi_of
from ferrule_tools.cache import cache_root, cached, digest, file_digest
from ferrule_tools.cuda.build import Cuda, check_kernels, choose_cuda, with_cuda
from ferrule_tools.cuda.toolkit import cuda_release
from ferrule_tools.errors import BuildError, ToolError, UsageError
from ferrule_tools.package_index import IndexWheel
from ferrule_tools.progress import say, step
from ferrule_tools.pytorch.gate import check_beside
from ferrule_tools.pytorch.install import (
    Torch,
    cuda_version,
    importable_torch,
    install_torch,
    torch_environment,
)
from ferrule_tools.pytorch.libraries import read_library
from ferrule_tools.pytorch.merge import Build, merge
from ferrule_tools.pytorch.recognise import may_be_stable
from ferrule_tools.pytorch.releases import GLIBC, Served, find_releases
from ferrule_tools.pytorch.stand_ins import FILES, Tools
from ferrule_tools.toolchain.environment import Toolchain, assemble
from ferrule_tools.toolchain.setup import GIB
from ferrule_tools.toolchain.target import Target
from ferrule_tools.wheel import debug_files, gate
from ferrule_tools.wheel.compile import compile_wheel
from ferrule_tools.wheel.explain import LIBTORCH
from ferrule_tools.wheel.finish import binaries, extract
from ferrule_tools.wheel.workspace import Job

_HOOK = FILES / "ferrule_build_hook.py"
# A setup.py that does not declare torch is run without isolation, and takes these for granted.
_TAKEN_FOR_GRANTED = ("packaging", "wheel")
_COMPILER_ERROR = re.compile(r"^.*[\d)]: (?:fatal )?error\b.*", re.MULTILINE)


def _compiler_errors(output: str) -> str:
    """The end of the log does not show them: `cpp_extension` follows them with a long traceback."""
    uncoloured = re.sub(r"\x1b\[[\d;]*[mK]", "", output)
    lines = list(dict.fromkeys(_COMPILER_ERROR.findall(uncoloured)))[:5]
    return "".join(f"  | {line[:400]}\n" for line in lines) + "  | ...\n" * bool(lines)


@contextmanager
def _naming(wheel: IndexWheel, finished: Sequence[Build] = ()) -> Iterator[None]:
    try:
        yield
    except ToolError as error:
        error.message = f"For torch {wheel.release}: {error.message}"
        if isinstance(error, BuildError):
            error.detail = _compiler_errors(error.output) + error.detail
        kept = ", ".join(build.served.release for build in finished)
        more = f"The finished builds, for torch {kept}, are kept for the next run." * bool(kept)
        error.fix = " ".join(filter(None, [error.fix * (error.fix != LIBTORCH), more]))
        raise


class TorchBuilder:
    """Builds a job for the releases that its `torch` option names.

    Raises:
        UsageError: A release is unknown, or does not fit the Python, the compiler or the CUDA.
        ToolError: From a method: a release's build or gate failed. The message names the release.
    """

    def __init__(self, job: Job) -> None:
        if job.target.glibc < GLIBC:
            raise UsageError(
                f"torch itself needs glibc {GLIBC}, so --glibc {job.target.glibc} gains nothing.",
                "Leave --glibc out.",
            )
        if job.setup.compiler != "gcc":
            raise UsageError(
                "clang cannot build for torch: C++ exceptions would not pass from its libc++ to "
                "torch's libstdc++.",
                "Use `--compiler gcc`.",
            )
        setup = replace(
            job.setup,
            system_libstdcxx=True,
            provided=(*job.setup.provided, OPENMP, "libtorch*", "libc10*", "libshm.so"),
            memory_per_compile=max(job.setup.memory_per_compile, 3 * GIB),
        )
        self.job = replace(job, setup=setup)
        if job.options.cuda not in (None, "auto"):
            cuda_release(job.options.cuda or "")
        self.wheels = find_releases(job.options.torch or "", job.target.arch, job.series)
        self._cuda: dict[str, Cuda] = {}
        self._toolchain = self._assemble(job.target)
        if not may_be_stable(job.project):
            self._check_cuda_versions()

    def _assemble(self, target: Target) -> Toolchain:
        """For the small libraries that are made here, and not by the project."""
        job, nowhere = self.job, cache_root() / "none"
        setup = replace(job.setup, debug=False, prefixes=())
        return assemble(
            target,
            job.series,
            source=nowhere,
            project=nowhere,
            static=nowhere,
            with_rust=False,
            setup=setup,
        )

    def _cuda_for(self, wheel: IndexWheel) -> Cuda | None:
        if (named := self.job.options.cuda) is None:
            return None
        if (own := cuda_version(wheel)) is None:
            raise UsageError(
                f"The index's {wheel.filename} was built without CUDA.",
                "Use an index that has a CUDA build of torch, as PyPI does for x86_64.",
            )
        release = own if named == "auto" else named
        if release not in self._cuda:
            self._cuda[release] = choose_cuda(self.job, release)
        return self._cuda[release]

    def _check_cuda_versions(self) -> None:
        """For a project on the C++ ABI, which passes CUDA's own structures to torch."""
        for wheel in self.wheels:
            with _naming(wheel):
                cuda = self._cuda_for(wheel)
            own = cuda_version(wheel) if cuda else None
            if cuda and own and own.split(".")[0] != cuda.toolkit.release.split(".")[0]:
                raise UsageError(
                    f"torch {wheel.release} is built with CUDA {own}, and an extension on its C++ "
                    f"ABI cannot use CUDA {cuda.toolkit.release}.",
                    "Use `--cuda auto`, which takes each release's own CUDA.",
                )

    def _install(self, wheel: IndexWheel) -> tuple[Torch, Torch]:
        """The torch that runs the build, and the one that it links. They differ if it is cross."""
        job, tools = self.job, self._toolchain
        kernels = job.options.cuda is not None
        if not job.target.is_cross:
            torch = importable_torch(wheel, tools.variables, tools.python, kernels=kernels)
            return torch, torch
        (own,) = find_releases(wheel.version.base_version, platform.machine(), job.series)
        native = self._assemble(Target(glibc=job.target.glibc)).variables
        return (
            importable_torch(own, native, tools.python, kernels=False),
            install_torch(wheel, tools.variables, kernels=False),
        )

    def job_for(self, wheel: IndexWheel) -> Job:
        """The job, with that release and its CUDA in the project's environment."""
        cuda = self._cuda_for(wheel)
        running, linked = self._install(wheel)
        job = with_cuda(self.job, cuda) if cuda else self.job
        variables = {**job.setup.variables, **_variables(running, linked, cuda)}

        def environment(python: Path, requirements: Sequence[str]) -> Path:
            return torch_environment(running, python, [*requirements, *_TAKEN_FOR_GRANTED], _HOOK)

        return replace(job, setup=replace(job.setup, variables=variables), environment=environment)

    def build_all(self) -> list[Build]:
        """Each release's build is cached on its own, so a failure costs only that release."""
        builds: list[Build] = []
        for wheel in self.wheels:
            with _naming(wheel, builds):
                builds.append(self._build(wheel))
            if builds[-1].served.stable:
                say(f"> it uses the stable ABI, so this build serves torch {builds[-1].served}")
                break
            self._check_cuda_versions()
        return builds

    def _build(self, wheel: IndexWheel) -> Build:
        say(f"> torch {wheel.version}")
        name, cuda = self.job.project.name, self._cuda_for(wheel)
        built, linked = compile_wheel(self.job_for(wheel)), self._install(wheel)[1]
        if cuda:
            check_kernels(built, cuda, name)
        served = Served(wheel.version, _is_stable(built, linked, name))
        nvidia: Mapping[str, Path] = cuda.toolkit.shared_libraries() if cuda else {}
        return Build(built, linked, served, cuda.toolkit.release if cuda else None, nvidia)

    def merge(self, builds: Sequence[Build]) -> Path:
        def make(out: Path) -> None:
            with (
                step(f"pack the builds of {self.job.project.name}") as current,
                tempfile.TemporaryDirectory(dir=out) as scratch,
            ):
                tools = Tools(current, self._toolchain.variables, Path(scratch))
                merge(tools, builds, self._toolchain.python, out)
            for build in builds:
                debug_files.gather(build.wheel, out)

        code = sorted(path for path in FILES.parent.rglob("*.*") if path.suffix != ".pyc")
        key = digest([build.wheel for build in builds], list(map(file_digest, code)))
        (wheel,) = cached("wheels", f"{self.job.project.name}-{key}", make).glob("*.whl")
        return wheel

    def check(self, merged: Path) -> Report:
        job, options = self.job, self.job.options
        without_test = replace(options, smoke_test=None)
        report = gate.check(merged, job.target, job.series, without_test, job.project.folder)
        if job.target.is_cross:
            say(f"> the wheel was not imported: this machine is not {job.target.arch}")
            return report
        smoke_test = job.project.origin / options.smoke_test if options.smoke_test else None
        for wheel in self.wheels:
            with _naming(wheel):
                check_beside(merged, self._install(wheel)[0], self._toolchain.python, smoke_test)
        return report


def _variables(running: Torch, linked: Torch, cuda: Cuda | None) -> dict[str, str]:
    variables = {
        "Torch_DIR": str(linked.package / "share/cmake/Torch"),
        # The build's environment is not in the wheel's cache key, so this stands for it there.
        "FERRULE_TORCH": digest(running.site, file_digest(_HOOK)),
    }
    if linked != running:
        variables["FERRULE_TARGET_TORCH"] = str(linked.package)
    if cuda:
        dotted = (f"{int(a.rstrip('af')) / 10}{a.lstrip('0123456789')}" for a in cuda.arches)
        # FORCE_CUDA is the switch that torchvision brought in, and most projects copied.
        variables |= {"TORCH_CUDA_ARCH_LIST": ";".join(dotted), "FORCE_CUDA": "1"}
    return variables


def _is_stable(wheel: Path, torch: Torch, name: str) -> bool:
    with tempfile.TemporaryDirectory(dir=cache_root(), prefix="abi-") as folder:
        extract(wheel, Path(folder))
        files = binaries(Path(folder))
        if not any(read_library(path, torch, {}).uses_torch for path in files):
            raise ToolError(
                f"{name} was built with --torch, and no library in its wheel uses torch.",
                "Turn on the project's own switch for its extension, with --env K=V or "
                "-C KEY=VALUE. If it has no extension of torch, leave --torch out.",
            )
        return all(abi_of(path) != "c++" for path in files)
