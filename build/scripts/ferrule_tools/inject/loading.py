"""The doctor's check, on wheels that are unpacked but not yet in place."""

from collections.abc import Collection, Sequence
from pathlib import Path

from ferrule_tools.doctor import Python, examine
from ferrule_tools.errors import ToolError
from ferrule_tools.inject.package import Wheel
from ferrule_tools.inject.target import Target


def as_python(target: Target) -> Python | None:
    """The target as the doctor takes it. None if it does not run on this machine's libraries."""
    if target.executable is None or target.frozen:
        return None
    # `shebang` is sys.executable: the interpreter itself, where `executable` may be a wrapper.
    search = target.search
    sites = (search.index(site) for site in target.scheme.values() if site in search)
    ahead = search[: min(sites, default=0)]
    return Python(Path(target.shebang), target.abi, search, target.markers, target.libc, ahead)


def check_loading(
    wheels: Sequence[Wheel], target: Target, staged: Path, never_loaded: Collection[str]
) -> list[str]:
    """Checks the wheels against the target's own torch and libraries.

    Args:
        wheels: Those to be installed.
        target: The Python that they go into.
        staged: The folder that they were unpacked into, which mirrors the root.
        never_loaded: Members that need not be able to load.

    Returns:
        Notes on files that load but may crash.

    Raises:
        ToolError: One cannot load there.
    """
    native = [wheel.name for wheel in wheels if any(".so" in file for file in wheel.record)]
    if not (native and (python := as_python(target))):
        return []
    diagnoses = examine(python, native, stage=staged, never_loaded=never_loaded)
    for diagnosis in diagnoses:
        if not diagnosis.ok:
            raise ToolError(
                f"{diagnosis.package} {diagnosis.version} cannot load in {target.name}, "
                "so nothing was installed.",
                f"{diagnosis.findings[0].fix} If a file at fault is never loaded there, name it "
                "with --allow FILE.",
                detail="\n".join(f"  {f.file} {f.message}" for f in diagnosis.findings[:5]),
            )
    return [f"{f.file} {f.message}." for diagnosis in diagnoses for f in diagnosis.findings]
