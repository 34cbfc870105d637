"""What a finished wheel must pass before it is delivered. It looks only at the file."""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import parse_wheel_filename

from ferrule_tools.audit import Finding, Report, audit_wheel, render
from ferrule_tools.cache import cache_root
from ferrule_tools.config import Config
from ferrule_tools.elf import open_elf
from ferrule_tools.errors import ToolError
from ferrule_tools.progress import Step, say, step
from ferrule_tools.toolchain.python import install_python
from ferrule_tools.toolchain.target import Target
from ferrule_tools.venvs import make_venv
from ferrule_tools.wheel.explain import explain_cxx
from ferrule_tools.wheel.finish import binaries, extract

_SYSTEM = re.compile(
    r"(linux-vdso|ld-linux[\w-]*|lib(c|m|dl|pthread|resolv|rt|util|gcc_s))\.so\.\d"
)
_FROM_TORCH = {"libc10.so", "libshm.so", "libtorch.so", "libtorch_cpu.so", "libtorch_python.so"}
_SMOKE_TIMEOUT = 300


def check(wheel: Path, target: Target, series: str, config: Config, folder: Path) -> Report:
    """Runs every check. An `allow` entry waives its own finding in each, and nothing more.

    Args:
        wheel: The finished wheel.
        target: The machines that it is for.
        series: The Python that it was built for, such as "3.12".
        config: The project's `[tool.ferrule]`.
        folder: The project's folder, which holds the smoke test.

    Returns:
        The wheel's audit.

    Raises:
        ToolError: A check failed.
    """
    with tempfile.TemporaryDirectory(dir=cache_root(), prefix="gate-") as name:
        scratch = Path(name)
        with step("check the wheel") as current:
            check_tag(wheel, target, series, config)
            report = check_audit(wheel, config)
            waived = [finding for finding, _ in report.allowed]
            if report.binaries > len(_files(waived, "machine")):
                check_auditwheel(current, wheel, target, scratch, waived, torch=bool(config.torch))
            if report.binaries and config.strict and not (target.is_cross or config.torch):
                check_ldd(current, wheel, scratch, waived)
        if config.smoke_test and target.is_cross:
            say(f"> the smoke test was not run: this machine is not {target.arch}")
        elif config.smoke_test:
            python = install_python(series) / "bin/python"
            check_smoke_test(wheel, python, folder / config.smoke_test, scratch)
    return report


def check_tag(wheel: Path, target: Target, series: str, config: Config) -> None:
    """Raises `ToolError` if the wheel is not tagged for the stable ABI that `config` names."""
    if config.abi3t_series(series):
        oldest, abi = config.abi3t, "abi3t"
    elif config.abi3 and not series.endswith("t"):
        oldest, abi = config.abi3, "abi3"
    else:  # a free-threaded Python cannot load abi3, and gets a wheel of its own
        return
    wanted = f"{oldest}-{abi}-{target.policy}"
    if wanted not in map(str, parse_wheel_filename(wheel.name)[3]):
        raise ToolError(
            f"{wheel.name} is not tagged {wanted}.",
            f"Make the backend build for that stable ABI, or change `{abi}` in [tool.ferrule].",
        )


def check_audit(wheel: Path, config: Config) -> Report:
    """Prints and returns the wheel's audit. Raises `ToolError` if it is not ok."""
    report = audit_wheel(wheel, allow=config.allow, strict=config.strict)
    if not report.ok:
        reason = explain_cxx(name for finding in report.errors for name in finding.names)
        raise ToolError(
            f"{wheel.name} fails the audit, so it was not delivered.",
            reason
            or "Mend each finding, or list it under `allow` in [tool.ferrule] with a reason.",
            detail=render(report),
        )
    say(render(report))
    return report


def _files(waived: Sequence[Finding], rule: str) -> set[str]:
    return {finding.file for finding in waived if finding.rule == rule}


def _libraries(waived: Sequence[Finding]) -> set[str]:
    return {name for finding in waived if finding.rule == "needed" for name in finding.names}


def check_auditwheel(
    current: Step,
    wheel: Path,
    target: Target,
    scratch: Path,
    waived: Sequence[Finding] = (),
    *,
    torch: bool = False,
) -> None:
    """A second opinion, from the tool that PyPI's users go by.

    Raises:
        ToolError: It would graft a library, or needs a newer tag, and that is not `waived`.
    """
    command: list[str | Path] = [sys.executable, "-m", "auditwheel", "show", "--json", wheel]
    if libraries := _libraries(waived) | (_FROM_TORCH if torch else set()):
        # It would otherwise find this machine's copy of a waived library, and judge that too.
        command.append(f"--ldpaths={scratch}")
    output = current.run(command, env={**os.environ, "TMPDIR": str(scratch)})
    verdict = json.loads(output[output.index("{\n") :])
    # `external_libs` is for the oldest policy. A later one has more, such as glibc's libmvec.
    upgrade = verdict["policy_upgrades"].get(target.policy, {})
    outside = upgrade.get("libs_to_eliminate", verdict["external_libs"])
    if grafted := [name for name in outside if name not in libraries]:
        raise ToolError(
            f"auditwheel would copy {', '.join(grafted)} into {wheel.name}.",
            "Link each statically, through `static` in [tool.ferrule].",
        )
    # An outside library makes the overall tag plain linux, whatever the symbols need.
    tag = verdict["sym_tag" if libraries and not verdict["unsupported_isa"] else "overall_tag"]
    needed = re.fullmatch(rf"manylinux_2_(\d+)_{target.arch}", tag)
    too_new = not needed or int(needed[1]) > int(target.glibc.partition(".")[2])
    if too_new and (verdict["unsupported_isa"] or not _files(waived, "glibc")):
        raise ToolError(
            f"auditwheel finds {wheel.name} to be {tag}, not {target.policy}.",
            "Look for a prebuilt binary in the project, or build with a newer --glibc.",
        )
    say(f"auditwheel: {tag}, nothing to graft")


def check_ldd(current: Step, wheel: Path, scratch: Path, waived: Sequence[Finding] = ()) -> None:
    """manylinux also allows libstdc++, zlib, X11 and more; a strict wheel uses none of them.

    Raises:
        ToolError: A binary needs another library, or has a needless search path, and that is not
            `waived`.
    """
    tree = scratch / "tree"
    extract(wheel, tree)
    own = {binary.name for binary in binaries(tree)}
    for binary in binaries(tree):
        its = [finding for finding in waived if finding.file == str(binary.relative_to(tree))]
        if _files(its, "machine"):
            continue
        with open_elf(binary) as elf:
            direct = set(elf.needed)
            has_use = direct & (own | _libraries(its)) or _files(its, "rpath")
            if (elf.rpath or elf.runpath) and not has_use:
                raise ToolError(
                    f"{binary.name} has a search path, but needs no library of the wheel.",
                    "Link it without -rpath.",
                )
        listing = current.run(["ldd", binary], env={"PATH": os.environ.get("PATH", os.defpath)})
        say(f"ldd {binary.relative_to(tree)}\n{listing.rstrip()}")
        names = (Path(line.split()[0]).name for line in listing.splitlines() if ".so" in line)
        if _libraries(waived):
            # ldd also lists what a waived library needs in its turn.
            names = (name for name in sorted(direct - _libraries(its)))
        if others := [name for name in names if name not in own and not _SYSTEM.fullmatch(name)]:
            raise ToolError(
                f"{binary.name} needs {', '.join(others)}, beyond glibc and libgcc_s.",
                "Link each statically, or load it with dlopen when it is first used.",
            )


def check_smoke_test(wheel: Path, python: Path, script: Path, scratch: Path) -> None:
    """Runs `script` in a new environment in `scratch`, with the wheel installed for `python`.

    Raises:
        ToolError: The script is missing, fails or takes too long.
    """
    if not script.is_file():
        raise ToolError(
            f"The smoke test {script} is missing.", "Mend `smoke-test` in [tool.ferrule]."
        )
    with step("run the smoke test in a fresh environment") as current:
        interpreter = make_venv(current, scratch / "venv", python, [wheel])
        copy = shutil.copy(script, scratch)
        said = current.run(
            [interpreter, "-I", copy],
            env={"PATH": os.defpath, "HOME": str(scratch), "TMPDIR": str(scratch)},
            cwd=scratch,
            timeout=_SMOKE_TIMEOUT,
            fix="The wheel was not delivered.",
        )
        say(said.rstrip())
