"""The `torch` rule: the wheel loads on every torch that its requirement admits."""

from collections.abc import Iterator
from typing import NamedTuple

from packaging.version import Version

from ferrule_tools.audit import torch_abi
from ferrule_tools.audit.demangle import demangled
from ferrule_tools.audit.report import Finding, TorchNeeds, some
from ferrule_tools.audit.subject import Subject
from ferrule_tools.audit.torch_manifest import MANIFEST
from ferrule_tools.audit.torch_table import Build, release_of
from ferrule_tools.audit.torch_use import Part, TorchUse
from ferrule_tools.audit.torch_verdict import (
    Loads,
    admits_later,
    by_release,
    releases,
    requirement_for,
    spelled,
    versions,
)

_IMPORT_IT = "Install it beside its torch, and run `ferrule-tools doctor`, which needs no table."
_REBUILD = "Build it against a release of torch, with `ferrule-tools wheel --torch RELEASE`."


class Misfit(NamedTuple):
    needs: str
    has: str  # what the build of torch does instead
    fix: str = "Tell users which build of torch to install, or require only releases that fit."


def torch(subject: Subject) -> Iterator[Finding]:
    yield from _manifest(subject)
    if not (use := subject.torch):
        return
    if hopeless := list(_in_no_release(use)):
        yield from hopeless
    elif use.requirement is not None:
        if errors := list(_admits_too_much(use)):
            yield from errors
        else:
            yield from _unproven(use)
        yield from _other_builds(use)


def torch_needs(subject: Subject) -> TorchNeeds | None:
    """The summary for the report, or None if no file links torch."""
    if not (use := subject.torch):
        return None
    verdicts = by_release(use.verdicts)
    linked = torch_abi.cuda_major(name for binary in subject.binaries for name in binary.needed)
    compiled = (subject.contents.gpu_code[binary.name].cuda for binary in subject.binaries)
    return TorchNeeds(
        abi=use.abi,
        string_abi=use.string_abi,
        cuda=linked or max(filter(None, compiled), default=None),
        cuda_torch=use.needs_cuda_torch,
        cannot_load=tuple(release for release, loads in verdicts.items() if loads == Loads.NO),
        may_load=tuple(release for release, loads in verdicts.items() if loads == Loads.MAYBE),
        unknown=tuple(release for release, loads in verdicts.items() if loads == Loads.UNKNOWN),
        builds=tuple(use.builds),
        newest_known=releases()[-1],
    )


def _manifest(subject: Subject) -> Iterator[Finding]:
    contents = subject.contents
    if contents.manifest_fault:
        yield Finding(
            "torch",
            "warning",
            MANIFEST,
            f"cannot be read, so each build was judged by itself: {contents.manifest_fault}",
            "Upgrade ferrule-tools, or build the wheel again.",
        )
    present = contents.digests
    for choice in contents.choices:
        if absent := tuple(file for file in choice.files if file not in present):
            message = f"loads {some(absent)} beside torch {choice.release}, but the wheel lacks it"
            yield Finding("torch", "error", choice.selector, message, "Build it again.", absent)


def _in_no_release(use: TorchUse) -> Iterator[Finding]:
    for family in use.families:
        for part in family:
            unlisted = [name for name, export in part.imports.exports.items() if not export.builds]
            if names := tuple(filter(torch_abi.has_libcxx_types, unlisted)):
                why = "with libc++ types, where torch has libstdc++'s: it loads on no torch"
                fix = "Compile it with GCC, as `ferrule-tools wheel --torch RELEASE` does."
            else:
                # A build for a release past the table, or one of several, may well have others.
                tried = filter(part.serves, use.admitted)
                proven = {name for v in tried for name in part.imports.verdicts[v].missing}
                alone = part.choice is not None or len(family) == 1
                names = tuple(name for name in unlisted if name in proven and alone)
                why = f"which no torch from {releases()[0]} to {releases()[-1]} has"
                fix = f"{_REBUILD} If it is for an older or a newer one, require only that."
            if names:
                message = f"uses {_symbols(names)}, {why}"
                yield Finding("torch", "error", part.file, message, fix, names, allowable=False)


def _admits_too_much(use: TorchUse) -> Iterator[Finding]:
    for family in use.families:
        bad = [v for v in use.admitted if use.loads_on(family, v) == Loads.NO]
        if not bad:
            continue
        # The example comes from the newest version, which is the one that installers choose.
        offered = [part for part in family if part.serves(bad[-1])]
        names = min(
            (part.imports.verdicts[bad[-1]].missing for part in offered), key=len, default=()
        )
        reason = f"{bad[-1]} lacks {_symbols(names)}" if names else "it has no build for them"
        if len(offered) > 1:
            reason += f", and its {len(offered) - 1} other builds fail too"
        yield Finding(
            "torch",
            "error",
            family[0].choice.selector if family[0].choice else family[0].file,
            f"cannot load on torch {spelled(bad)}, which `{_stated(use)}` admits: {reason}",
            advice(use),
            names,
        )


def advice(use: TorchUse) -> str:
    """The requirement that the wheel should have."""
    right = requirement_for(use.verdicts, use.serves_later_releases, use.admitted)
    if right is None:
        return _REBUILD
    if use.abi == "c++" and "==" not in right and not use.builds:
        return f"Require `{right}`, or better only the release that it was built against."
    return f"Require `{right}`."


def _unproven(use: TorchUse) -> Iterator[Finding]:
    assert use.requirement is not None
    stated, file = f"`{_stated(use)}`", use.parts[0].file
    unknown = [version for version in use.admitted if use.verdicts[version] == Loads.UNKNOWN]
    if not use.admitted:
        message = (
            f"was not checked: {stated} admits no version in the audit's table, which runs from "
            f"{min(versions())} to {max(versions())}"
        )
        yield Finding("torch", "warning", file, message, _IMPORT_IT)
    elif len(unknown) == len(use.admitted):
        message = (
            f"was not checked: the table has no build of torch {spelled(unknown)} that fits it"
        )
        yield Finding("torch", "warning", file, message, _IMPORT_IT)
    elif not use.serves_later_releases:
        several = len(set(map(release_of, use.admitted))) > 1
        unbuilt = set(map(release_of, use.admitted)) - set(use.builds)
        if admits_later(use.requirement) or (several and unbuilt):
            yield Finding(
                "torch",
                "warning",
                file,
                f"uses the C++ ABI, which changes with each release, but {stated} admits more "
                "than it was built for: where it loads, it can still crash",
                "Require only the releases that it was built against, or build for more with "
                "`ferrule-tools wheel --torch`.",
            )


def _other_builds(use: TorchUse) -> Iterator[Finding]:
    """Versions on which it may load, though not on the build that `pip install torch` gives."""
    for family in use.families:
        reasons: dict[tuple[str, Misfit], list[Version]] = {}
        for version in use.admitted:
            parts = [
                p for p in use.meant_for(family, version) if p.loads_on(version) == Loads.MAYBE
            ]
            for build in versions()[version].values():
                if parts and build.source == "pypi" and build.arch == parts[0].imports.cpu:
                    misfits = [found for part in parts if (found := misfit(part, build))]
                    if len(misfits) == len(parts):
                        reasons.setdefault((parts[0].file, misfits[0]), []).append(version)
        for (file, reason), affected in reasons.items():
            message = f"needs {reason.needs}, but PyPI's torch {spelled(affected)} {reason.has}"
            yield Finding("torch", "warning", file, message, reason.fix)


def misfit(part: Part, build: Build) -> Misfit | None:
    """What a part needs that this build of torch does not give it."""
    if build not in part.imports.verdicts[build.version].builds:
        if part.imports.needs_cuda and not build.cuda:
            return Misfit("a CUDA build of torch", "is a CPU build")
        if part.imports.string_abi == "new" and not build.new_strings:
            return Misfit("the new string ABI", "has the old one")
        return Misfit("symbols that only other builds of torch have", "lacks them")
    if (major := torch_abi.cuda_major(part.libraries)) and major != build.cuda:
        brought = f"CUDA {build.cuda}" if build.cuda else "none"
        return Misfit(f"the libraries of CUDA {major}", f"brings {brought}")
    if torch_abi.OPENMP in part.libraries - build.libraries:
        return Misfit(
            torch_abi.OPENMP,
            "renames its own copy, so the machine has to have one",
            "Tell users to install it (Debian: libgomp1), or use `ferrule-tools wheel --torch`.",
        )
    return None


def _stated(use: TorchUse) -> str:
    return f"torch{use.requirement}"


def _symbols(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - 1:,} more" * (len(names) > 1)
    return some([demangled(min(names, key=len))]) + more
