"""Runs every rule on one wheel."""

import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ferrule_tools.audit import abi, linking, loading, record, torch_rule
from ferrule_tools.audit.archive import Archive
from ferrule_tools.audit.gpu_code import in_order
from ferrule_tools.audit.policy import dotted, platforms
from ferrule_tools.audit.report import Finding, Report, Space
from ferrule_tools.audit.scan import Contents, scan
from ferrule_tools.audit.subject import Subject
from ferrule_tools.config import LOSS_RULES, Allow, suggest
from ferrule_tools.errors import UsageError

_BINARY_RULES: dict[str, Callable[[Subject], Iterable[Finding]]] = {
    "machine": loading.machine,
    "needed": linking.needed,
    "glibc": linking.glibc,
    "undefined": linking.undefined,
    "torch": torch_rule.torch,
    "abi3": abi.abi3,
    "rpath": linking.rpath,
    "execstack": loading.execstack,
    "page-size": loading.page_size,
    "exports": loading.exports,
    "static-tls": loading.static_tls,
    "build-paths": loading.build_paths,
}
RULES = ("record", *_BINARY_RULES)


def audit_wheel(
    path: str | os.PathLike[str],
    *,
    allow: Sequence[Allow] = (),
    strict: bool = False,
    never_loaded: Collection[str] = (),
) -> Report:
    """Finds what would stop a wheel from loading. It reads the wheel and runs none of it.

    Args:
        path: The wheel.
        allow: Findings to accept. They are listed in `Report.allowed`.
        strict: Whether warnings also make the report not `ok`.
        never_loaded: Members that are not examined as binaries.

    Returns:
        The findings, what the wheel needs of a machine, and where its size goes.

    Raises:
        UsageError: The wheel cannot be read, or `allow` names an unknown rule.

    Example:
        for finding in audit_wheel("dist/demo-1-py3-none-any.whl").findings:
            print(finding.file, finding.message)
    """
    check_allowances(allow)
    with Archive(path) as archive, tempfile.TemporaryDirectory(prefix="ferrule-audit-") as scratch:
        machines = platforms(archive.tags)
        if not machines:
            return _not_covered(archive, strict)
        contents = scan(archive, Path(scratch))
        contents.binaries = [each for each in contents.binaries if each.name not in never_loaded]
        contents.unreadable = {
            k: v for k, v in contents.unreadable.items() if k not in never_loaded
        }
        subjects = [Subject(contents, archive.tags, machine, strict) for machine in machines]
        found = list(record.check(archive, contents.digests))
        for subject in subjects:
            for rule in _BINARY_RULES.values():
                found.extend(rule(subject))
        torch = next(filter(None, map(torch_rule.torch_needs, subjects)), None)
    found = sorted(
        dict.fromkeys(found), key=lambda f: (f.severity, RULES.index(f.rule), f.file, f.message)
    )
    reasons = [(finding, _reason(finding, allow)) for finding in found]
    return Report(
        wheel=archive.name,
        strict=strict,
        findings=tuple(finding for finding, reason in reasons if reason is None),
        allowed=tuple((finding, reason) for finding, reason in reasons if reason is not None),
        libraries=tuple(sorted({name for subject in subjects for name in subject.outside})),
        glibc=_lowest_glibc(subjects),
        binaries=len(contents.binaries),
        size=sum(member.file_size for member in archive.members),
        compressed=sum(member.compress_size for member in archive.members),
        largest=_largest(archive, contents),
        torch=torch,
        gpu_architectures=tuple(
            in_order(name for code in contents.gpu_code.values() for name in code.architectures)
        ),
    )


def check_allowances(allow: Sequence[Allow]) -> None:
    """Checks `allow` entries before any work is done.

    Raises:
        UsageError: One names a rule that does not exist.
    """
    for entry in allow:
        if entry.rule not in (known := (*RULES, *LOSS_RULES)):
            fix = suggest(entry.rule, known, "rules")
            raise UsageError(f"`allow` names an unknown rule, {entry.rule!r}.", fix)


def _reason(finding: Finding, allow: Sequence[Allow]) -> str | None:
    for entry in allow if finding.allowable else ():
        if entry.rule == finding.rule and fnmatchcase(finding.file, entry.file):
            return entry.reason
    return None


def _not_covered(archive: Archive, strict: bool) -> Report:
    tags = ", ".join(sorted({tag.platform for tag in archive.tags}))
    finding = Finding(
        "machine",
        "warning",
        archive.name,
        f"is not covered: it is for {tags}, and only Linux wheels are audited",
        "Check it with delocate (macOS) or delvewheel (Windows).",
    )
    return Report(archive.name, strict, covered=False, findings=(finding,))


def _lowest_glibc(subjects: Sequence[Subject]) -> str | None:
    releases = [linking.lowest_glibc(subject) for subject in subjects]
    lowest = max(filter(None, releases), default=None)
    return dotted(lowest) if lowest else None


def _largest(archive: Archive, contents: Contents) -> tuple[Space, ...]:
    unloaded = {binary.name: binary.unloaded for binary in contents.binaries}
    members = sorted(archive.members, key=lambda member: -member.file_size)[:10]
    return tuple(
        Space(m.filename, m.file_size, m.compress_size, unloaded.get(m.filename, 0))
        for m in members
    )
