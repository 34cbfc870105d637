"""Reads `--torch`, finds each release on the index, and writes the requirement that admits them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from packaging.version import Version

from ferrule_tools.errors import UsageError
from ferrule_tools.package_index import IndexWheel, torch_wheels

# Before it, PyPI's torch has the old std::string, and conda-forge's the new one.
OLDEST = Version("2.7")
# What those releases need.
GLIBC = "2.28"

_NUMBER = r"\d{1,3}\.\d{1,3}"
_FORMS = "Write it as 2.10, as a list such as 2.9,2.10, or as a range such as 2.7-2.16."


@dataclass(frozen=True)
class Served:
    """The versions of torch that one build works beside.

    Attributes:
        version: What it was compiled against. It serves that release's later patches too.
        stable: It uses only the stable ABI, and so also serves every later release.
    """

    version: Version
    stable: bool

    @property
    def release(self) -> str:
        return release_of(self.version)

    @property
    def oldest(self) -> str:
        return str(self.version.base_version if self.version.micro else self.release)

    def __str__(self) -> str:
        return self.oldest + " and later" * self.stable


def release_of(version: Version) -> str:
    return f"{version.major}.{version.minor}"


def parse_releases(text: str) -> list[tuple[Version, Version]]:
    """The first and last version of each item of the option.

    Raises:
        UsageError: The text is not a list of releases and ranges, or one of them is too old.
    """
    spans = []
    for item in text.split(","):
        match = re.fullmatch(
            rf"({_NUMBER}\.\d{{1,3}})|({_NUMBER})(?:\s*-\s*({_NUMBER}))?", item.strip(), re.ASCII
        )
        if not match:
            raise UsageError(f"--torch holds {item!r}, which is not a release of torch.", _FORMS)
        first = Version(match[1] or match[2])
        last = Version(match[3]) if match[3] else first
        if last < first:
            raise UsageError(f"--torch {item} runs backwards.", f"Write it as {last}-{first}.")
        if first < OLDEST:
            raise UsageError(
                f"Cannot build for torch {first}: before {OLDEST}, the builds of one release "
                "differ in their C++ ABI.",
                f"Name releases from {OLDEST} on.",
            )
        spans.append((first, last))
    return spans


def find_releases(text: str, arch: str, series: str) -> list[IndexWheel]:
    """The wheel to build against for each release in `text`, oldest first.

    A release's first patch is taken unless another is named: patches only add symbols.

    Raises:
        UsageError: A release is unknown, or has no wheel for that Python.
    """
    spans = parse_releases(text)
    known = {Version(name): each for name, each in torch_wheels(arch).items()}
    known = {release: each for release, each in known.items() if release >= OLDEST}
    chosen: dict[str, IndexWheel] = {}
    for first, last in spans:
        for end in (first, last):
            patches = known.get(Version(release_of(end)), [])
            if not _matching(end, patches):
                others = dict.fromkeys(wheel.version for wheel in patches) or known
                raise UsageError(
                    f"The package index has no torch {end} for {arch}.",
                    f"It has these: {', '.join(map(str, others))}.",
                )
        for wanted in [first] if first == last else [r for r in known if first <= r <= last]:
            wheel = _for_python(wanted, known[Version(release_of(wanted))], series)
            if wheel.version < chosen.setdefault(wheel.release, wheel).version:
                chosen[wheel.release] = wheel
    return sorted(chosen.values(), key=lambda wheel: wheel.version)


def _matching(wanted: Version, wheels: Sequence[IndexWheel]) -> list[IndexWheel]:
    return [w for w in wheels if w.version.release[: len(wanted.release)] == wanted.release]


def _for_python(wanted: Version, wheels: Sequence[IndexWheel], series: str) -> IndexWheel:
    wheels = _matching(wanted, wheels)
    if fitting := [wheel for wheel in wheels if series in wheel.pythons]:
        return min(fitting, key=lambda wheel: wheel.version)
    pythons = sorted({p for wheel in wheels for p in wheel.pythons}, key=lambda p: (len(p), p))
    raise UsageError(
        f"torch {wanted} has no wheel for Python {series}.",
        f"Leave that release out, or choose one of these with --python: {', '.join(pythons)}.",
    )


def specifier(builds: Sequence[Served]) -> str:
    """A version specifier that admits exactly what `builds`, oldest first, serve."""
    first, last = builds[0], builds[-1]
    clauses = [f">={first.oldest}"]
    for before, build in pairwise(builds):
        major, minor = build.version.major, build.version.minor
        if before.version.major != major:
            raise UsageError(
                f"No requirement admits just torch {before.release} and {build.release}.",
                "Build one wheel for each major version.",
            )
        clauses += [f"!={major}.{gap}.*" for gap in range(before.version.minor + 1, minor)]
        clauses += [f"!={build.release}.{patch}" for patch in range(build.version.micro)]
    if not last.stable:
        clauses.append(f"<{last.version.major}.{last.version.minor + 1}")
    return ",".join(clauses)
