"""Gathers static libraries, with their headers, pkg-config files and licences, in one prefix."""

import email.parser
import json
import platform
import shutil
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

from ferrule_tools.cache import cached, digest, file_digest, remove_tree
from ferrule_tools.errors import ToolError, UsageError
from ferrule_tools.progress import step
from ferrule_tools.toolchain.target import Target
from ferrule_tools.venvs import uv

SBOM = "sboms/ferrule.cdx.json"


def unpack_wheel(wheel: Path) -> Path:
    """The wheel's files, in the cache. Raises `UsageError` if it is not a zip file."""

    def make(folder: Path) -> None:
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
        except zipfile.BadZipFile as error:
            raise UsageError(f"{wheel} is not a wheel: {error}.", "Get the file again.") from None

    return cached("static-wheels", file_digest(wheel)[:16], make)


def download(requirement: str, target: Target) -> Path:
    """The unpacked wheel. It is fetched once: pin the version to get the same one everywhere."""

    def make(folder: Path) -> None:
        with step(f"download {requirement}") as current:
            options = [f"--python={sys.executable}", f"--python-platform={_uv_platform(target)}"]
            options += ["--no-deps", "--only-binary=:all:", f"--target={folder}"]
            uv(current, ["pip", "install", *options, "--", requirement])

    return cached("static-wheels", digest(requirement, target, platform.machine()), make)


def _uv_platform(target: Target) -> str:
    known = max(minor for minor in (17, 28, *range(31, 41)) if f"2.{minor}" <= target.glibc)
    return f"{target.arch}-manylinux_2_{known}"


def merge(unpacked: Sequence[tuple[str, Path]]) -> Path:
    """A prefix with `include`, `lib`, `licenses` and `components.json`. Shared libraries are
    left out of it, so that `-lname` can only mean the archive."""

    def make(prefix: Path) -> None:
        for folder in ("include", "lib/pkgconfig", "licenses"):
            (prefix / folder).mkdir(parents=True)
        _check_names(unpacked)
        for name, root in unpacked:
            _add(name, root, prefix)
        infos = [info for _, root in unpacked for info in root.glob("*.dist-info")]
        listed = [component for info in infos for component in _components(info)]
        (prefix / "components.json").write_text(json.dumps(listed))

    code = file_digest(Path(__file__))
    return cached("static", digest([root.name for _, root in unpacked], code), make)


def _check_names(unpacked: Sequence[tuple[str, Path]]) -> None:
    """The prefix is flat, and `-lname` can mean only one archive."""
    seen: dict[str, tuple[str, Path]] = {}
    for name, root in unpacked:
        for file in sorted([*root.rglob("*.a"), *root.rglob("pkgconfig/*.pc")]):
            place = f"{file.relative_to(root)} in {name}"
            other_place, other = seen.setdefault(file.name, (place, file))
            if other != file and file_digest(other) != file_digest(file):
                raise ToolError(
                    f"`static` has two different files named {file.name}: {other_place}, and "
                    f"{place}.",
                    "A build can use only one. List one of them, or rename the other.",
                )


def _add(name: str, root: Path, prefix: Path) -> None:
    archives = sorted(root.rglob("*.a"))
    includes = [
        p for p in sorted(root.rglob("include")) if "include" not in p.relative_to(root).parts[:-1]
    ]
    if not archives and not includes:
        raise ToolError(
            f"{name}, listed in `static`, has no static archive and no include folder.",
            "List only projects and wheels that hold lib*.a files or their headers.",
        )
    for archive in archives:
        shutil.copyfile(archive, prefix / "lib" / archive.name)
    for description in sorted(root.rglob("pkgconfig/*.pc")):
        shutil.copyfile(description, prefix / "lib/pkgconfig" / description.name)
    for include in includes:
        shutil.copytree(include, prefix / "include", dirs_exist_ok=True)
    for info in root.glob("*.dist-info"):
        licenses = prefix / "licenses" / info.name.partition("-")[0]
        remove_tree(licenses)
        licenses.mkdir()
        if (info / "licenses").is_dir():
            shutil.copytree(info / "licenses", licenses, dirs_exist_ok=True)
        for file in licence_files(info):
            shutil.copyfile(file, licenses / file.name)


def licence_files(folder: Path) -> list[Path]:
    """The files directly in `folder` that are named as licences or notices."""
    prefixes = ("LICEN", "UNLICEN", "COPYING", "COPYRIGHT", "NOTICE")
    return sorted(
        p for p in folder.iterdir() if p.is_file() and p.name.upper().startswith(prefixes)
    )


def _components(info: Path) -> list[dict[str, str]]:
    """What a wheel says that it holds, or else the wheel itself."""
    if (info / SBOM).exists():
        return [
            {
                **{key: entry.get(key, "") for key in ("name", "version", "purl")},
                "license": "".join(each["expression"] for each in entry.get("licenses", [])),
            }
            for entry in json.loads((info / SBOM).read_text())["components"]
        ]
    fields = email.parser.BytesHeaderParser().parsebytes((info / "METADATA").read_bytes())
    name, version = fields["Name"], fields["Version"]
    stated = fields["License-Expression"] or f"LicenseRef-{name.replace('_', '-')}"
    return [
        {"name": name, "version": version, "license": stated, "purl": f"pkg:pypi/{name}@{version}"}
    ]
