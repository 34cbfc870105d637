"""Decides what to install and what to remove. What another tool installed is never changed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ferrule_tools.errors import ToolError, UsageError
from ferrule_tools.inject.package import Installed, Wheel, installed
from ferrule_tools.inject.target import Target
from ferrule_tools.inject.versions import Fetch, Package, choose_versions, conflict, satisfies


@dataclass
class Plan:
    """What one run changes."""

    install: list[Wheel] = field(default_factory=list)
    requested: set[str] = field(default_factory=set)
    remove: list[Installed] = field(default_factory=list)  # replaced versions too
    keep: list[Installed] = field(default_factory=list)
    neighbours: list[Installed] = field(default_factory=list)  # all in the folders to be written
    # As in a receipt. Each passes them on to the next, so packages can leave in any order.
    empty_before: set[str] = field(default_factory=set)
    made: set[str] = field(default_factory=set)


class Resolver:
    """Makes plans from what the target holds when this is created."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._present = installed(target)
        sites = (target.scheme["purelib"], target.scheme["platlib"])
        self._here = {n: p for n, p in self._present.items() if p.info.parent in sites}
        self._ours = {name: package for name, package in self._here.items() if package.receipt}

    def injection(self, wheels: Sequence[Wheel], fetch: Fetch) -> Plan:
        """The plan that installs `wheels`. Raises `ToolError` on a conflict."""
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
        """The plan that removes a package. Raises `ToolError` if it is not ours, or is needed."""
        name = canonicalize_name(name)
        if name not in self._ours:
            other = self._present.get(name)
            if other is None:
                fix = "Check the name, and give the same --target as when it was injected."
                if left := ", ".join(package.name for package in self.cleaning().remove):
                    fix += f" If pip uninstalled it, --clean removes what it left: {left}."
                raise ToolError(f"{name} is not installed in {self._target.site}.", fix)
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

    def cleaning(self) -> Plan:
        """The plan that removes each injected dependency that nothing needs any more."""
        plan = self._plan()
        requested = {name for name, package in self._ours.items() if package.requested}
        plan.remove = self._orphans(self._present, requested)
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
        # A given wheel replaces only what an injection installed.
        at_hand: dict[str, Package] = {**given, **self._present}
        at_hand |= {name: wheel for name, wheel in given.items() if name in self._ours}
        brought = {name for name, package in self._ours.items() if not package.requested}

        def needs(package: Package, extra: str) -> list[tuple[str, Requirement]]:
            every = self._needs(package, extra)
            return [(name, wanted) for name, wanted in every if not self._is_bundled(name)]

        chosen = choose_versions(list(roots.values()), at_hand, brought - set(given), needs, fetch)
        self._check_bystanders(chosen)
        return chosen

    def _is_bundled(self, name: str) -> bool:
        """Frozen apps carry packages without their metadata."""
        folder = self._target.site / name.replace("-", "_")
        return self._target.frozen and name not in self._present and folder.is_dir()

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
                    if name in new and not satisfies(new[name], requirement):
                        raise conflict(package, requirement, new[name])
