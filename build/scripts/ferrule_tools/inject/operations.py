"""Injecting and removing, from the checks to the commit."""

import errno
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from ferrule_tools.audit.report import some
from ferrule_tools.errors import ToolError, UsageError
from ferrule_tools.inject import index
from ferrule_tools.inject.changes import Changes, prepare
from ferrule_tools.inject.discovery import find_target
from ferrule_tools.inject.fit import check_wheel, check_writable, how_to_use
from ferrule_tools.inject.interpreter import try_import
from ferrule_tools.inject.journal import Journal, locked
from ferrule_tools.inject.loading import check_loading
from ferrule_tools.inject.package import Wheel
from ferrule_tools.inject.resolve import Plan, Resolver
from ferrule_tools.inject.target import Target

# Raises if what has been unpacked may not go into the target.
_Check = Callable[[Plan, Changes], None]


@dataclass
class Outcome:
    """What a run did, or with `dry_run` would do."""

    target: Target
    dry_run: bool
    plan: Plan = field(default_factory=Plan)
    imported: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        plan = self.plan
        groups = {"installed": plan.install, "removed": plan.remove, "kept": plan.keep}
        listed: dict[str, Any] = groups
        return {
            "ok": True,
            "python": str(self.target),
            "site": str(self.target.site),
            "dry_run": self.dry_run,
            "changed": bool(plan.install or plan.remove),
            **{k: [{"name": p.name, "version": p.version} for p in v] for k, v in listed.items()},
            "imported": self.imported,
            "notes": self.notes,
        }


def inject(
    paths: Sequence[Path],
    python: str | None,
    *,
    folder: Path | None = None,
    dry_run: bool = False,
    use_index: bool = True,
    allow: Sequence[str] = (),
) -> Outcome:
    """Installs wheels and the dependencies that they lack, all or nothing.

    Args:
        paths: The wheels.
        python: The target's interpreter or prefix. A frozen app needs only `folder`.
        folder: Where to install, instead of the target's site-packages.
        dry_run: Whether to check and report only.
        use_index: Whether a missing dependency may be downloaded.
        allow: Globs of members, of any wheel, that are never loaded and so need not fit the target.

    Returns:
        What was installed, replaced and kept, and what was imported as proof.

    Raises:
        ToolError: A wheel does not fit, versions conflict, or the import failed. Nothing changed.
        UsageError: A wheel or the target cannot be read, or a glob matches nothing.

    Example:
        >>> inject([Path("pkg-1.0-py3-none-any.whl")], "/opt/env/bin/python").imported
        ['pkg']
    """
    wheels = [Wheel(path) for path in paths]
    target = find_target(python, folder)
    never_loaded: set[str] = set()

    def check(wheel: Wheel) -> list[str]:
        named = {file for file in wheel.record if any(_matches(file, glob) for glob in allow)}
        never_loaded.update(named)
        return check_wheel(wheel, target, named)

    doubts = [doubt for wheel in wheels for doubt in check(wheel)]

    def fetch(name: str, versions: SpecifierSet) -> Wheel:
        if not use_index:
            raise ToolError(
                f"{name}{versions} is needed, and is neither installed nor among the wheels.",
                "Give its wheel too, or drop --no-index.",
            )
        return index.fetch(name, versions, target)

    def decide() -> Plan:
        plan = Resolver(target).injection(wheels, fetch)
        for wheel in plan.install:
            if wheel.from_index:
                doubts.extend(check(wheel))
        unused = [glob for glob in allow if not any(_matches(file, glob) for file in never_loaded)]
        if unused and plan.install:
            raise UsageError(
                f"--allow {unused[0]} matches no file of the wheels to install.",
                "Give a file's name or its path in the wheel, or a glob in quotes.",
            )
        return plan

    risks: list[str] = []

    def check_staged(plan: Plan, changes: Changes) -> None:
        risks.extend(check_loading(plan.install, target, changes.staged, never_loaded))

    outcome = _carry_out(target, decide, dry_run, check_staged)
    outcome.notes += risks
    if outcome.plan.install and target.executable is None:
        outcome.notes.append("The import was not tried: this Python cannot run here.")
        if target.libc is None and not target.musl:
            outcome.notes.append("Its glibc is unknown, so that was not checked either.")
    elif outcome.plan.install and not (outcome.imported or dry_run):
        outcome.notes.append("The import was not tried: there is no module to import.")
    elif outcome.imported and target.frozen:
        outcome.notes.append(f"The import was tried in {target.name}, not in the frozen app.")
    if outcome.plan.install:
        if never_loaded:
            outcome.notes.append(f"Not checked, by --allow: {some(sorted(never_loaded))}.")
        outcome.notes += [f"The audit warns that {doubt}." for doubt in doubts]
    if target.redirected and not target.frozen:
        outcome.notes.append(how_to_use(target))
    return outcome


def remove(
    name: str, python: str | None, *, folder: Path | None = None, dry_run: bool = False
) -> Outcome:
    """Takes out an injected package, and the dependencies that came with it alone.

    Args:
        name: The package.
        python: As for `inject`.
        folder: The same as when it was injected.
        dry_run: Whether to report only.

    Returns:
        What was removed.

    Raises:
        ToolError: No injection installed it there, or another package needs it.
    """
    target = find_target(python, folder)
    return _carry_out(target, lambda: Resolver(target).removal(name), dry_run)


def clean(python: str | None, *, folder: Path | None = None, dry_run: bool = False) -> Outcome:
    """Takes out injected dependencies that nothing needs, as `pip uninstall` leaves them.

    It also undoes a run that was cut short.

    Args:
        python: As for `inject`.
        folder: The same as when they were injected.
        dry_run: Whether to report only.

    Returns:
        What was removed.

    Raises:
        ToolError: The target cannot be written.
    """
    target = find_target(python, folder)
    outcome = _carry_out(target, lambda: Resolver(target).cleaning(), dry_run)
    if not outcome.plan.remove:
        outcome.notes.append("No injected package is left over.")
    return outcome


def _matches(file: str, glob: str) -> bool:
    return fnmatchcase(file, glob) or fnmatchcase(os.path.basename(file), glob)


def _carry_out(
    target: Target, decide: Callable[[], Plan], dry_run: bool, check: _Check = lambda *_: None
) -> Outcome:
    check_writable(target)
    outcome, journal = Outcome(target, dry_run), Journal(target)
    if dry_run:
        if journal.pending:
            raise ToolError(
                f"An injection into {target.site} is running, or was cut short.",
                "Run without --dry-run: that waits for it or undoes it, and then goes on.",
            )
        outcome.plan = decide()
        with tempfile.TemporaryDirectory(prefix="ferrule-inject-") as stage:
            check(outcome.plan, prepare(outcome.plan, target, Path(stage)))
        return outcome
    with locked(target.site) as made:
        if journal.pending:
            outcome.notes.append("An earlier run was cut short. Its changes were undone first.")
        journal.recover()
        outcome.plan = plan = decide()
        plan.made.update(os.path.relpath(folder, target.site) for folder in made)
        if plan.install or plan.remove:
            outcome.imported = _apply(plan, target, journal, check)
        for folder in (target.site, *target.site.parents):
            if plan.remove and os.path.relpath(folder, target.site) in plan.made:
                with suppress(OSError):  # it stays unless it is empty
                    folder.rmdir()
    return outcome


def _apply(plan: Plan, target: Target, journal: Journal, check: _Check) -> list[str]:
    """Returns the modules that were imported as proof."""
    # A dependency is proved through what needs it: it may not be importable by itself.
    wheels = [wheel for wheel in plan.install if wheel.name in plan.requested] or plan.install
    modules = [module for wheel in wheels for module in wheel.modules if target.executable]
    try:
        changes = prepare(plan, target, journal.stage)
        check(plan, changes)
        with journal.applied(changes):
            if modules and target.executable:
                try_import(target, target.executable, modules)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise ToolError(
            f"Cannot change {target.site}: {error}. It was left as it was.",
            f"{'Free some space there' if full else 'Check that path'}, or use --target DIR.",
        ) from None
    finally:
        journal.recover()
    return modules
