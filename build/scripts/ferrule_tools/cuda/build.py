"""Adds nvcc to a job, and checks that its wheel holds the kernels that were asked for."""

import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from ferrule_tools import pins
from ferrule_tools.cache import cache_root
from ferrule_tools.conda import installed_packages
from ferrule_tools.cuda.toolkit import Toolkit, cuda_release, install_toolkit, parse_arches
from ferrule_tools.errors import ToolError, UsageError
from ferrule_tools.progress import StepError, say, step
from ferrule_tools.toolchain.gcc import gcc_releases
from ferrule_tools.toolchain.python import install_python
from ferrule_tools.toolchain.setup import GIB
from ferrule_tools.wheel.finish import binaries, extract
from ferrule_tools.wheel.workspace import Job

# One for each generation from Turing on. Code for 80 also runs on 86 and 89, and so on.
_DEFAULT_ARCHES = ("75", "80", "90", "100", "120")
_LISTING = re.compile(r"^Fatbin (elf|ptx) code|^arch = sm_(\w+)|^ *Function \S+:", re.MULTILINE)


@dataclass(frozen=True)
class Cuda:
    """What a build's kernels are compiled with, and for."""

    toolkit: Toolkit
    arches: list[str]
    arches_given: bool
    gcc_release: str


def choose_cuda(job: Job, text: str) -> Cuda:
    """Installs the release that `text` names.

    Raises:
        UsageError: It is unknown, or does not fit the job's compiler, CPU or GPUs.
    """
    release, options = cuda_release(text), job.options
    given = parse_arches(options.cuda_arch) if options.cuda_arch is not None else None
    newest = pins.cuda()[release]["gcc"]
    fitting = [each for each in gcc_releases(job.target.arch) if int(each) <= newest]
    if job.setup.compiler != "gcc":
        raise UsageError(
            f"CUDA {release} does not fit clang: it needs GCC {newest} or older, and libstdc++.",
            "Use `--compiler gcc`.",
        )
    if not fitting:
        raise UsageError(
            f"CUDA {release} needs GCC {newest} or older, and {job.target.arch} has none so old.",
            "Choose a later CUDA.",
        )
    if job.target.is_cross:
        raise UsageError(
            f"CUDA {release} cannot be cross-compiled for {job.target.arch}.",
            "Build on a machine with that CPU. It needs no GPU.",
        )
    toolkit = install_toolkit(release)
    known = re.findall(r"sm_(\d+)", toolkit.ask_nvcc("--list-gpu-code"))
    if unknown := [arch for arch in given or () if arch.rstrip("af") not in known]:
        raise UsageError(
            f"CUDA {release} cannot compile for sm_{unknown[0]}.",
            f"It has these for --cuda-arch: {', '.join(known)}.",
        )
    arches = given or [arch for arch in _DEFAULT_ARCHES if arch in known]
    return Cuda(toolkit, arches, given is not None, fitting[-1])


def with_cuda(job: Job, cuda: Cuda) -> Job:
    toolkit, home = cuda.toolkit, str(cuda.toolkit.home)
    variables = {
        **dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDAToolkit_ROOT"), home),
        **dict.fromkeys(("CUDACXX", "NVCC"), f"{home}/bin/nvcc"),
        "CUDA_BIN_PATH": home,
        "CUDAARCHS": ";".join(cuda.arches),
        "FERRULE_CUDA_ARCHES": " ".join(cuda.arches),
        "FERRULE_CUDA_PYTHON": str(install_python(job.series) / "bin/python"),
        "FERRULE_CUDA_VERSION": toolkit.release,
    }
    if cuda.arches_given:
        variables["FERRULE_CUDA_ARCHES_GIVEN"] = "1"
    if "--frandom-seed" in toolkit.ask_nvcc("--help"):
        variables["FERRULE_CUDA_SEED"] = "1"
    programs = {path.name: path for path in sorted((toolkit.home / "bin").iterdir())}
    setup = replace(
        job.setup,
        gcc_release=cuda.gcc_release,
        provided=(*job.setup.provided, *toolkit.shared_libraries()),
        programs={**job.setup.programs, **programs},
        variables={**job.setup.variables, **variables},
        # Last in every link: some projects leave the runtime out, and count on torch's copy.
        link_last=(*job.setup.link_last, str(toolkit.static_runtime)),
        memory_per_compile=max(job.setup.memory_per_compile, 4 * GIB),
    )
    # The static runtime, and the templates of Thrust, CUB and libcu++.
    linked = [
        package
        for package in installed_packages(toolkit.packages)
        if package.name.startswith(("cuda-cudart-static_", "cuda-cccl_"))
    ]
    return replace(job, setup=setup, linked=(*job.linked, *linked))


def check_kernels(wheel: Path, cuda: Cuda, name: str) -> None:
    """Raises `ToolError` unless the wheel of the project `name` has a kernel for each GPU."""
    with (
        step("look for the kernels") as current,
        tempfile.TemporaryDirectory(dir=cache_root(), prefix="kernels-") as folder,
    ):
        extract(wheel, tree := Path(folder))
        found: set[str] = set()
        cuobjdump = cuda.toolkit.home / "bin/cuobjdump"
        for path in [*binaries(tree), *tree.rglob("*.fatbin"), *tree.rglob("*.a")]:
            try:
                listing = current.run([cuobjdump, "--dump-resource-usage", path])
                found |= _arches_with_kernels(listing)
            except StepError as error:
                if "does not contain device code" not in error.output:
                    raise
        for path in tree.rglob("*.cubin"):
            listing = current.run([cuobjdump, "--dump-elf", path])
            found.update(re.findall(r"\bsm=(\d+[af]?)", listing)[:1])
    if not found:
        raise ToolError(
            f"{name} was built with --cuda, and its wheel holds no kernel.",
            "Turn on the project's own switch for CUDA, with --env K=V or -C KEY=VALUE. If it has "
            "no kernels, leave --cuda out.",
        )
    held = ", ".join(f"sm_{arch}" for arch in parse_arches(",".join(found)))
    plain = {arch.rstrip("af") for arch in found}
    if cuda.arches_given and (missing := [a for a in cuda.arches if a not in found | plain]):
        raise ToolError(
            f"{name} has no kernel for sm_{missing[0]}, only for {held}.",
            "The project compiles its kernels for newer GPUs alone. Take that out of --cuda-arch.",
        )
    say(f"  the wheel has kernels for {held}")


def _arches_with_kernels(listing: str) -> set[str]:
    """nvcc writes a fat binary even for a file that has no kernel."""
    found, arch = set(), None
    for match in _LISTING.finditer(listing):
        if match[1] or match[2]:
            arch = match[2]
        elif arch:
            found.add(arch)
    return found
