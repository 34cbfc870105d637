"""Decides what to install and what to remove. What another tool installed is never changed."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from ferrule_tools.errors import ToolError, UsageError
from ferrule_tools.inject.package import Installed, Wheel, installed
from ferrule_tools.inject.target import Target

Package = Wheel | Installed
Fetch = Callable[[str, SpecifierSet], Wheel]

_ATTEMPTS = 25


@dataclass
class Plan:
    install: list[Wheel] = field(default_factory=list)
    requested: set[str] = field(default_factory=set)
    remove: list[Installed] = field(default_factory=list)  # replaced versions too
    keep: list[Installed] = field(default_factory=list)
    neighbours: list[Installed] = field(default_factory=list)  # all in the folders to be written
    # As in a receipt. Each passes them on to the next, so packages can leave in any order.
    empty_before: set[str] = field(default_factory=set)
    made: set[str] = field(default_factory=set)


class _ConflictError(ToolError):
    def __init__(self, asker: Package, requirement: Requirement, found: Package) -> None:
        where = f"the wheel is {found}"
        if isinstance(found, Installed):
            where = f"{found} is installed, in {found.info.parent}"
        super().__init__(
            f"Conflict: {asker} needs {requirement.name}{requirement.specifier}, but {where}.",
            "Nothing was changed. Choose versions that agree, or use a separate environment.",
        )
        self.asker, self.requirement, self.found = asker, requirement, found


class Resolver:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._present = installed(target)
        sites = (target.scheme["purelib"], target.scheme["platlib"])
        self._here = {n: p for n, p in self._present.items() if p.info.parent in sites}
        self._ours = {name: package for name, package in self._here.items() if package.receipt}

    def injection(self, wheels: Sequence[Wheel], fetch: Fetch) -> Plan:
        given = {wheel.name: wheel for wheel in wheels}
        for wheel in wheels:
            if wheel.digest != given[wheel.name].digest:
                raise UsageError(f"Two different wheels of {wheel.name} were given.", "Give one.")
        roots = self._roots(given)
        chosen = self._solve(roots, given, fetch)
        plan = self._plan()
        # What the user once asked for by name stays asked for.
        plan.requested = set(roots) | {n for n, p in self._ours.items() if p.requested}
        for name, package in chosen.items():
            if isinstance(package, Installed):
                plan.keep.append(package)
                continue
            old = self._here.get(name)
            if (
                old
                and old.is_same(package)
                and (old.requested or not old.receipt or name not in roots)
            ):
                plan.keep.append(old)
                continue
            if old and not old.receipt:
                raise ToolError(
                    f"Conflict: {old} is already installed, by {old.installer}, and differs from "
                    f"{package.path.name}.",
                    "Uninstall it with that tool, or put this one beside it with --target DIR.",
                )
            plan.install.append(package)
            plan.remove += [old] if old else []
        if plan.remove:
            plan.remove += self._orphans({**self._present, **chosen}, plan.requested)
        return plan

    def removal(self, name: str) -> Plan:
        name = canonicalize_name(name)
        if name not in self._ours:
            other = self._present.get(name)
            if other is None:
                raise ToolError(
                    f"{name} is not installed in {self._target.site}.",
                    "Check the name, and give the same --target as when it was injected.",
                )
            raise ToolError(
                f"{other} was installed by {other.installer}, in {other.info.parent}.",
                "Remove it with that tool: inject removes only what it put in this folder.",
            )
        rest = {key: package for key, package in self._present.items() if key != name}
        requested = {key for key, package in self._ours.items() if package.requested}
        orphans = self._orphans(rest, requested)
        for package in rest.values():
            if package not in orphans and name in dict(self._needs(package)):
                raise ToolError(f"{package} needs {name}.", f"Remove {package.name} first.")
        plan = self._plan()
        plan.remove = [self._ours[name], *orphans]
        return plan

    def _plan(self) -> Plan:
        receipts = [package.receipt for package in self._ours.values() if package.receipt]
        return Plan(
            neighbours=list(self._here.values()),
            empty_before={path for receipt in receipts for path in receipt.empty_before},
            made={path for receipt in receipts for path in receipt.made},
        )

    def _needs(self, package: Package, extra: str = "") -> Iterator[tuple[str, Requirement]]:
        """Its requirements in the target; or, given an extra, those that the extra adds."""
        for requirement in package.requirements:
            try:
                applies = self._applies(requirement, "")
                if extra:
                    applies = not applies and self._applies(requirement, extra)
            except (ValueError, KeyError) as error:
                if isinstance(package, Installed):
                    continue  # somebody else's package: not ours to judge
                raise ToolError(
                    f"Cannot tell whether {package} needs `{requirement}` here: {error}",
                    "Mend that marker in the wheel's metadata.",
                ) from None
            if applies:
                yield canonicalize_name(requirement.name), requirement

    def _applies(self, requirement: Requirement, extra: str) -> bool:
        marker = requirement.marker
        return marker is None or marker.evaluate({**self._target.markers, "extra": extra})

    def _reach(self, names: Iterable[str], packages: Mapping[str, Package]) -> set[str]:
        queue = [(name, "") for name in names]
        seen = set(queue)
        for name, extra in queue:
            for needed, requirement in self._needs(packages[name], extra):
                wanted = {(needed, more) for more in ("", *requirement.extras)} - seen
                if needed in packages:
                    queue += wanted
                    seen |= wanted
        return {name for name, _ in seen}

    def _roots(self, given: Mapping[str, Wheel]) -> dict[str, Wheel]:
        """The given wheels, less those that are there as another one's dependency."""
        roots = dict(given)
        for name in reversed(list(given)):
            if name in self._reach(set(roots) - {name}, given):
                del roots[name]
        return roots

    def _orphans(self, packages: Mapping[str, Package], requested: set[str]) -> list[Installed]:
        """Dependencies that we brought, and that nothing needs any more."""
        brought = {name for name in self._ours if name in packages} - requested
        if not brought:
            return []
        needed = self._reach(set(packages) - brought, packages)
        return [self._ours[name] for name in sorted(brought - needed)]

    def _solve(
        self, roots: Mapping[str, Wheel], given: Mapping[str, Wheel], fetch: Fetch
    ) -> dict[str, Package]:
        """Takes the newest of each, and after a conflict starts again with what that taught."""
        limits: dict[str, SpecifierSet] = defaultdict(SpecifierSet)
        first: _ConflictError | None = None
        for _ in range(_ATTEMPTS):
            try:
                return self._attempt(roots, given, lambda n, wanted: fetch(n, wanted & limits[n]))
            except _ConflictError as conflict:
                first, asker, found = first or conflict, conflict.asker, conflict.found
                if isinstance(found, Wheel) and found.from_index:
                    limits[found.name] &= conflict.requirement.specifier
                elif isinstance(asker, Wheel) and asker.from_index:
                    limits[asker.name] &= f"<{Version(asker.version).public}"
                else:
                    raise
            except ToolError:
                if first is None:
                    raise
                break  # no other version exists, so the conflict is the reason
        assert first is not None
        raise first

    def _attempt(
        self, roots: Mapping[str, Wheel], given: Mapping[str, Wheel], fetch: Fetch
    ) -> dict[str, Package]:
        chosen: dict[str, Package] = dict(roots)
        queue = deque((name, "") for name in roots)
        seen = set(queue)
        while queue:
            asker, extra = queue.popleft()
            for name, requirement in self._needs(chosen[asker], extra):
                if name not in chosen:
                    if self._is_bundled(name):
                        continue
                    chosen[name] = self._choose(name, requirement, given, fetch)
                if not _satisfies(chosen[name], requirement):
                    raise _ConflictError(chosen[asker], requirement, chosen[name])
                # An installed package's own dependencies are its installer's business.
                extras = {""} if isinstance(chosen[name], Wheel) else set()
                wanted = {(name, more) for more in extras | requirement.extras} - seen
                queue += sorted(wanted)
                seen |= wanted
        self._check_bystanders(chosen)
        return chosen

    def _is_bundled(self, name: str) -> bool:
        """Frozen apps carry packages without their metadata."""
        folder = self._target.site / name.replace("-", "_")
        return self._target.frozen and name not in self._present and folder.is_dir()

    def _choose(
        self, name: str, requirement: Requirement, given: Mapping[str, Wheel], fetch: Fetch
    ) -> Package:
        if name in given and (name in self._ours or name not in self._present):
            return given[name]
        if name in self._present:
            return self._present[name]
        if requirement.url:
            raise ToolError(
                f"{name} is required from {requirement.url}, and inject follows no URL.",
                "Download or build that wheel, and give it to inject too.",
            )
        return fetch(name, requirement.specifier)

    def _check_bystanders(self, chosen: Mapping[str, Package]) -> None:
        """A new version must not break an installed package that depends on it."""
        new = {name: package for name, package in chosen.items() if isinstance(package, Wheel)}
        replacing = any(name in self._present for name in new)
        if not replacing:
            return
        after = {**self._present, **chosen}
        requested = {name for name, package in self._ours.items() if package.requested}
        leaving = self._orphans(after, requested | set(new))
        for package in self._present.values():
            if package.name not in new and package not in leaving:
                for name, requirement in self._needs(package):
                    if name in new and not _satisfies(new[name], requirement):
                        raise _ConflictError(package, requirement, new[name])


def _satisfies(package: Package, requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(Version(package.version), prereleases=True)
    except InvalidVersion:
        return not requirement.specifier
