"""conda-forge environments in the cache, made with py-rattler."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from ferrule_tools.cache import cached, digest
from ferrule_tools.errors import ToolError
from ferrule_tools.progress import StepError, step

SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
# How scripts/conda_install.py reports specs that nothing satisfies.
_UNSOLVABLE = "SolverError: "
_UNREACHABLE = "Check the network. FERRULE_CONDA_CHANNEL can name a mirror of conda-forge."


class NoSuchPackageError(ToolError):
    """conda-forge was reached, and has nothing that satisfies the specs."""


@dataclass(frozen=True)
class Package:
    """One package of an environment. `files` are relative to the prefix."""

    name: str
    version: str
    build: str
    license: str
    files: list[str]
    licence_texts: list[Path]

    @property
    def spdx(self) -> str:
        """Its licence. One that conda-forge states in free text becomes a `LicenseRef-`."""
        try:
            return canonicalize_license_expression(self.license)
        except InvalidLicenseExpression:
            return f"LicenseRef-{self.name.strip('_').replace('_', '-')}"

    @property
    def purl(self) -> str:
        return f"pkg:conda/{self.name}@{self.version}?build={self.build}&channel=conda-forge"


def installed_packages(prefix: Path) -> list[Package]:
    records = [json.loads(path.read_bytes()) for path in sorted(prefix.glob("conda-meta/*.json"))]
    return [
        Package(
            **{key: record.get(key) or "" for key in ("name", "version", "build", "license")},
            files=record.get("files", []),
            licence_texts=sorted(
                path
                for path in (prefix / ".licenses" / record["name"]).rglob("*")
                if path.is_file()
            ),
        )
        for record in records
    ]


def conda_environment(
    name: str,
    specs: Sequence[str],
    *,
    arch: str | None = None,
    without: Sequence[str] = (),
    keep_downloads: bool = True,
    glibc: str | None = None,
    companions: Sequence[str] = (),
    constraints: Sequence[str] = (),
) -> Path:
    """The prefix of an environment with `specs`. It is shared: install nothing more into it.

    Args:
        name: For progress messages, and the folder's name.
        specs: conda's match specs, such as "python=3.12".
        arch: The CPU of its packages; by default this machine's.
        without: Globs of dependencies to leave out.
        keep_downloads: If false, the packages are unpacked inside the prefix, so that evicting
            it frees them too.
        glibc: Only packages that declare that they run on this release are chosen.
        companions: Endings such as "-devel". Each package of `specs` brings the one of that
            ending, if there is one for the version that it would get anyway.
        constraints: Specs that hold for a package if it is installed, and do not bring it in.

    Raises:
        NoSuchPackageError: Nothing satisfies `specs`.
        ToolError: conda-forge cannot be reached.
    """

    def make(prefix: Path) -> None:
        # In a child: rattler's threads ignore Ctrl-C, and can crash an interpreter at exit.
        script = Path(__file__).parent / "scripts" / "conda_install.py"
        options = [f"--without={glob}" for glob in without]
        if arch:
            options.append(f"--subdir={SUBDIRS[arch]}")
        if glibc:
            options.append(f"--glibc={glibc}")
        options += [f"--companion={ending}" for ending in companions]
        options += [f"--constraint={spec}" for spec in constraints]
        packages = prefix.parent / "packages" if keep_downloads else prefix / ".packages"
        with step(f"install {name} from conda-forge") as install:
            try:
                install.run(
                    [sys.executable, script, prefix, packages, *options, *specs],
                    fix=_UNREACHABLE,
                )
            except StepError as error:
                if _UNSOLVABLE not in error.output:
                    raise
                raise NoSuchPackageError(
                    f"conda-forge has nothing that satisfies {', '.join(specs)}.",
                    "If FERRULE_CONDA_CHANNEL names a mirror, check that it is complete.",
                    detail=error.detail,
                ) from None

    inputs = [sorted(specs), arch, without, *filter(None, (glibc, companions, constraints))]
    return cached("conda", f"{name}-{digest(*inputs)}", make)
