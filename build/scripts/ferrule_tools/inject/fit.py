"""Whether a wheel can load in the target, and whether the target may be written."""

import os
import shlex
from collections.abc import Collection

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from ferrule_tools.audit import Finding, Report, audit_wheel
from ferrule_tools.audit.policy import dotted, glibc_symbols, platforms
from ferrule_tools.errors import ToolError
from ferrule_tools.inject.package import Wheel
from ferrule_tools.inject.target import Target

_ANOTHER = "Get a wheel built for this Python, or choose another Python."
_ALLOW = "If a file at fault is never loaded there, name it with --allow FILE."


def check_wheel(wheel: Wheel, target: Target, never_loaded: Collection[str] = ()) -> list[str]:
    """Checks that a wheel can load in the target.

    Args:
        wheel: The wheel.
        target: The Python that it is to go into.
        never_loaded: Members that need not be able to load. Their hashes are still checked.

    Returns:
        Doubts that only an import can settle.

    Raises:
        ToolError: It cannot load there, or its contents do not match its RECORD.
    """
    refusal = f"{wheel.path.name} cannot load in {target.name} ({target})"
    if reason := _wrong_python(wheel, target) or _wrong_platform(wheel, target):
        raise ToolError(f"{refusal}: {reason}.", _ANOTHER)
    report = audit_wheel(wheel.path, never_loaded=never_loaded)
    if faults := [finding for finding in report.errors if finding.rule == "record"]:
        raise _refused(f"{wheel.path.name} is not safe to install: its contents are wrong.", faults)
    too_new = bool(target.libc and report.glibc and _release(report) > target.libc)
    # An index's wheel is judged by this target alone: the user cannot mend its tag.
    lies = [finding for finding in report.errors if _breaks_tag(finding)]
    if lies and (too_new or not wheel.from_index):
        raise _refused(f"{wheel.path.name} does not honour its tag, so it is refused.", lies)
    if too_new:
        raise ToolError(f"{refusal}: it needs glibc {report.glibc}.", f"{_ANOTHER} {_ALLOW}")
    stacks = [finding for finding in report.errors if finding.rule == "execstack"]
    if stacks and not target.musl and (target.libc or ()) >= (2, 41):
        raise _refused(f"{refusal}.", stacks)
    doubts = [finding for finding in report.errors if finding.rule != "rpath"]
    return [f"{finding.file} {finding.message}" for finding in doubts[:3]]


def check_writable(target: Target) -> None:
    """Raises `ToolError` if the target is read-only or externally managed."""
    if target.externally_managed and not target.redirected:
        raise _needs_folder(target, "is externally managed: its packages belong to the system")
    for folder in {target.scheme["purelib"], target.scheme["platlib"]}:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        # The mode matters for root, whom `access` lets write anywhere on a writable disk.
        if not (os.access(existing, os.W_OK) and existing.stat().st_mode & 0o222):
            raise _needs_folder(target, f"cannot be written: {existing} is read-only")


def how_to_use(target: Target) -> str:
    """The sentence that tells the user how to import from a `--target` folder."""
    folder = shlex.quote(str(target.site))
    return f"To use it, set PYTHONPATH={folder}, or add that folder to sys.path."


def _needs_folder(target: Target, why: str) -> ToolError:
    return ToolError(
        f"{target.name} {why}.",
        "Give --target DIR, naming a folder that you can write. Then run that Python with "
        "PYTHONPATH=DIR, or call sys.path.insert(0, DIR) in it.",
    )


def _wrong_python(wheel: Wheel, target: Target) -> str | None:
    offered = {(tag.interpreter, tag.abi) for tag in wheel.tags}
    tags = ", ".join(sorted("-".join(pair) for pair in offered))
    native = all(interpreter.startswith("cp") for interpreter, _ in offered)
    if native and target.implementation != "cpython":
        return f"it is built for CPython ({tags})"
    try:
        if not SpecifierSet(wheel.requires_python).contains(dotted(target.version)):
            return f"it needs Python {wheel.requires_python}"
    except InvalidSpecifier:
        return f"its Requires-Python, {wheel.requires_python!r}, is malformed"
    if offered & target.pythons:
        return None
    if native and target.free_threaded and not any(abi.endswith("t") for _, abi in offered):
        return f"it is built for Pythons with the GIL ({tags}); this one needs {target.abi}"
    usable = "abi3t" if target.free_threaded else "abi3"
    stable = sorted(int(name[3:]) for name, abi in offered if abi == usable and name[3:].isdigit())
    return f"it needs Python 3.{stable[0]} or later" if stable else f"it is built for {tags}"


def _wrong_platform(wheel: Wheel, target: Target) -> str | None:
    offered = platforms(wheel.tags)
    if not offered:
        return "it is not for Linux"
    on_cpu = [platform for platform in offered if platform.cpu in (None, target.cpu)]
    if not on_cpu:
        return f"it is built for another CPU, {offered[0].cpu}"
    on_libc = [p for p in on_cpu if p.version is None or p.musl == target.musl]
    if not on_libc:
        return f"it is built for {'glibc, not musl' if target.musl else 'musl, not glibc'}"
    floor = min(platform.version or () for platform in on_libc)
    if target.libc and floor > target.libc:
        return f"it needs glibc {dotted(floor)} or later"
    if target.libc and target.disowned:
        admitted = {"any", *target.platforms(target.libc)}
        if admitted.isdisjoint(tag.platform for tag in wheel.tags):
            return f"this Python's `_manylinux` module turns down {on_libc[0].tag}"
    return None


def _breaks_tag(finding: Finding) -> bool:
    if finding.rule == "undefined":
        return finding.names[0] in glibc_symbols()
    return finding.rule in ("glibc", "machine", "abi3")


def _release(report: Report) -> tuple[int, ...]:
    return tuple(map(int, (report.glibc or "0").split(".")))[:2]


def _refused(message: str, findings: list[Finding]) -> ToolError:
    lines = [f"  {finding.file} {finding.message}" for finding in findings[:5]]
    if len(findings) > 5:
        lines.append(f"  and {len(findings) - 5} more, which `ferrule-tools audit` lists")
    fix = findings[0].fix if findings[0].rule == "record" else f"{findings[0].fix} {_ALLOW}"
    return ToolError(message, fix, detail="\n".join(lines))
