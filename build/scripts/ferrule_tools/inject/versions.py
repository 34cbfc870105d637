"""Searches for versions that agree, with resolvelib."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any

import resolvelib
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from ferrule_tools.errors import ToolError
from ferrule_tools.inject.package import Installed, Wheel

Package = Wheel | Installed
Fetch = Callable[[str, SpecifierSet], Wheel]
Needs = Callable[[Package, str], Iterable[tuple[str, Requirement]]]

# Each version that is tried is a download.
MOST_VERSIONS = 50
_MOST_ROUNDS = 10_000
_CONFLICT_FIX = "Nothing was changed. Choose versions that agree, or use a separate environment."


@dataclass(frozen=True)
class _Need:
    """A package, or one of its extras, that something asks for."""

    name: str
    extra: str = ""
    requirement: Requirement | None = None
    exactly: Package | None = None  # for a wheel that the user gave, and for an extra's package

    def admits(self, package: Package) -> bool:
        if self.requirement is None:
            return package is self.exactly
        return satisfies(package, self.requirement)


@dataclass(frozen=True)
class _Candidate:
    name: str
    extra: str
    package: Package


def choose_versions(
    roots: Sequence[Wheel],
    at_hand: Mapping[str, Package],
    replaceable: set[str],
    needs: Needs,
    fetch: Fetch,
) -> dict[str, Package]:
    """Chooses one version of everything that `roots` need.

    Args:
        roots: The wheels to install.
        at_hand: By name, the installed package or given wheel that meets a requirement.
        replaceable: Those of `at_hand` that may give way to a version from the index.
        needs: Gives a package's requirements, or those that one of its extras adds.
        fetch: Gives the index's newest wheel among some versions, or raises `ToolError`.

    Returns:
        The packages by name, with the roots first.

    Raises:
        ToolError: No versions agree, or a package cannot be fetched.
    """
    given = {**at_hand, **{wheel.name: wheel for wheel in roots}}
    provider = _Provider(given, replaceable - {wheel.name for wheel in roots}, needs, fetch)
    wanted = [_Need(wheel.name, exactly=wheel) for wheel in roots]
    try:
        found = resolvelib.Resolver(provider, resolvelib.BaseReporter()).resolve(
            wanted, _MOST_ROUNDS
        )
    except resolvelib.ResolutionImpossible as error:
        asked = [
            (cause.parent.package, cause.requirement) for cause in error.causes if cause.parent
        ]
        raise provider.explain(asked) from None
    except resolvelib.ResolutionTooDeep:
        raise ToolError(
            f"No versions that agree were found in {_MOST_ROUNDS:,} steps.",
            "Give inject the wheels of the dependencies that you want.",
        ) from None
    chosen = {candidate.name: candidate.package for candidate in found.mapping.values()}
    return {**{wheel.name: wheel for wheel in roots}, **chosen}


def satisfies(package: Package, requirement: Requirement) -> bool:
    """Whether the package's version is one that the requirement admits."""
    try:
        return requirement.specifier.contains(Version(package.version), prereleases=True)
    except InvalidVersion:
        return not requirement.specifier


def conflict(asker: Package, requirement: Requirement, found: Package) -> ToolError:
    """The error for a requirement that the only possible version does not meet."""
    where = f"the wheel is {found}"
    if isinstance(found, Installed):
        where = f"{found} is installed, in {found.info.parent}"
    return ToolError(f"Conflict: {_needs(asker, requirement)}, but {where}.", _CONFLICT_FIX)


def _needs(asker: Package, requirement: Requirement) -> str:
    return f"{asker} needs {requirement.name}{requirement.specifier}"


class _Provider(resolvelib.AbstractProvider[_Need, _Candidate, tuple[str, str]]):
    """An extra is a package of its own, which depends on exactly one version of its owner."""

    def __init__(
        self, at_hand: Mapping[str, Package], replaceable: set[str], needs: Needs, fetch: Fetch
    ) -> None:
        self._at_hand, self._replaceable = at_hand, replaceable
        self._needs, self._fetch = needs, fetch
        self._answers: dict[tuple[str, SpecifierSet], Wheel | ToolError] = {}
        self._fetched: dict[tuple[str, str], Wheel] = {}

    def identify(self, requirement_or_candidate: _Need | _Candidate) -> tuple[str, str]:
        return requirement_or_candidate.name, requirement_or_candidate.extra

    def get_preference(self, identifier: tuple[str, str], *_: Any, **__: Any) -> bool:
        """What is at hand goes first, so that its limits are known before any download."""
        return identifier[0] not in self._at_hand

    def is_satisfied_by(self, requirement: _Need, candidate: _Candidate) -> bool:
        return requirement.admits(candidate.package)

    def get_dependencies(self, candidate: _Candidate) -> Iterator[_Need]:
        if candidate.extra:
            yield _Need(candidate.name, exactly=candidate.package)
        elif isinstance(candidate.package, Installed):
            return  # its own dependencies are its installer's business
        for name, requirement in self._needs(candidate.package, candidate.extra):
            for extra in ("", *sorted(requirement.extras)):
                yield _Need(name, extra, requirement)

    def find_matches(
        self,
        identifier: tuple[str, str],
        requirements: Mapping[tuple[str, str], Iterator[_Need]],
        incompatibilities: Mapping[tuple[str, str], Iterator[_Candidate]],
    ) -> Callable[[], Iterator[_Candidate]]:
        name, extra = identifier
        wanted, ruled_out = list(requirements[identifier]), set(incompatibilities[identifier])
        if extra:
            wanted += [need for need in requirements.get((name, ""), ()) if need.requirement]

        def candidates() -> Iterator[_Candidate]:
            for package in self._versions(name, wanted):
                candidate = _Candidate(name, extra, package)
                if candidate not in ruled_out and all(need.admits(package) for need in wanted):
                    yield candidate

        return candidates

    def _versions(self, name: str, wanted: Sequence[_Need]) -> Iterator[Package]:
        """Best first. The index is asked for each one only when the last has been turned down."""
        if exact := [need.exactly for need in wanted if need.exactly]:
            yield exact[0]
            return
        if name in self._at_hand:
            yield self._at_hand[name]
            if name not in self._replaceable:
                return
        if url := next((r.url for need in wanted if (r := need.requirement) and r.url), None):
            raise ToolError(
                f"{name} is required from {url}, and inject follows no URL.",
                "Download or build that wheel, and give it to inject too.",
            )
        older = versions = _together(wanted)
        while isinstance(wheel := self._newest(name, older), Wheel):
            yield wheel
            older = versions & f"<{Version(wheel.version).public}"

    def _newest(self, name: str, versions: SpecifierSet) -> Wheel | ToolError:
        if (name, versions) not in self._answers:
            if sum(name == fetched for fetched, _ in self._fetched) >= MOST_VERSIONS:
                raise ToolError(
                    f"None of {MOST_VERSIONS} versions of {name} fits the other packages.",
                    f"Give inject the wheel of {name} that you want, to see its conflict.",
                )
            try:
                wheel = self._fetch(name, versions)
                self._answers[name, versions] = self._fetched.setdefault(
                    (name, wheel.version), wheel
                )
            except ToolError as error:
                self._answers[name, versions] = error
        return self._answers[name, versions]

    def explain(self, asked: Sequence[tuple[Package, _Need]]) -> ToolError:
        """Why the requirements that the search ended on cannot be met."""
        stated = [(asker, need, need.requirement) for asker, need in asked if need.requirement]
        for asker, need, requirement in stated:
            found = self._at_hand.get(need.name)
            if found and not satisfies(found, requirement):
                return conflict(asker, requirement, found)
        for _, need, requirement in stated:
            if isinstance(
                error := self._answers.get((need.name, requirement.specifier)), ToolError
            ):
                return error
        claims = dict.fromkeys(_needs(asker, requirement) for asker, _, requirement in stated)
        return ToolError(
            f"Conflict: {' and '.join(claims)}, and no version that was found fits.", _CONFLICT_FIX
        )


def _together(wanted: Iterable[_Need]) -> SpecifierSet:
    return reduce(and_, (r.specifier for need in wanted if (r := need.requirement)), SpecifierSet())
