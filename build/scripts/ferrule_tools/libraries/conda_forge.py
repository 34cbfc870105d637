"""Libraries from conda-forge, in builds that are old enough for the wheel's glibc."""

import re
from collections.abc import Sequence
from pathlib import Path

from ferrule_tools.cache import remove_tree
from ferrule_tools.conda import NoSuchPackageError, Package, conda_environment, installed_packages
from ferrule_tools.errors import UsageError
from ferrule_tools.libraries.linkage import TooNewError, choose_linkage
from ferrule_tools.libraries.names import package_for
from ferrule_tools.libraries.prefix import LIBRARY, Origin, copy_installed, write_origins
from ferrule_tools.progress import Step, say
from ferrule_tools.toolchain.target import Target

SPEC = re.compile(r"([a-z0-9_][a-z0-9_.-]*)([ =<>!~][\w =<>!~.,*|+]*)?")

# conda-forge puts the headers or the archives of some libraries in packages with these endings.
_COMPANIONS = ("-devel", "-static")
# The compiler's runtime libraries come from the toolchain.
_NOT_INSTALLED = ("libgcc*", "libstdcxx*", "libgomp", "_openmp_mutex", "libgfortran*", "python")
_OLDER_BUILDS_TRIED = 3
# Where a library looks for its files on a user's machine, by where conda-forge keeps them.
_SYSTEM_PLACES = {b"/etc": b"/etc", b"/var": b"/var", b"/ssl": b"/etc/ssl"}


def fill(current: Step, prefix: Path, specs: Sequence[str], target: Target) -> None:
    """Makes `prefix` from the packages that `specs` name.

    Raises:
        UsageError: conda-forge has no such package for the target.
        TooNewError: Even older builds need a newer machine than the target.
    """
    names = [SPEC.sub(r"\1", spec) for spec in specs]
    constraints: list[str] = []
    root = _with_headers(specs, names, target, constraints)
    while True:
        try:
            return _fill_from(current, prefix, root, names, target)
        except TooNewError as error:
            if len(constraints) == _OLDER_BUILDS_TRIED:
                raise
            culprit = next(p for p in installed_packages(root) if error.file in _libraries(p))
            say(f"  {error.message} Looking for a build without {culprit.name} {culprit.version}.")
            # Some packages have a variant that does without the dependency altogether.
            for constraint in (f"{culprit.name}<0a0", f"{culprit.name}<{culprit.version}"):
                try:
                    root = _with_headers(specs, names, target, [*constraints, constraint])
                except UsageError:
                    continue
                constraints.append(constraint)
                break
            else:
                raise
        remove_tree(prefix)
        prefix.mkdir()


def _with_headers(
    specs: Sequence[str], names: Sequence[str], target: Target, constraints: Sequence[str]
) -> Path:
    """A package whose newest version has no `-devel` package yet gets an older version."""
    root = _install(specs, names, target, constraints)
    packages = installed_packages(root)
    with_headers = {p.name for p in packages if any("include/" in file for file in p.files)}
    # A package with no files of its own may only gather others.
    named = [each.name for each in packages if each.name in names and each.files]
    bare = [name for name in named if not with_headers & {name, f"{name}-devel"}]
    if not bare:
        return root
    try:
        return _install([*specs, *(f"{name}-devel" for name in bare)], names, target, constraints)
    except UsageError:
        other = package_for(bare[0])
        raise UsageError(
            f"conda-forge's {bare[0]} holds no header, so nothing can be built with it.",
            f"Ask for {other if other not in (None, bare[0]) else 'the package that has them'}.",
        ) from None


def _install(
    specs: Sequence[str], names: Sequence[str], target: Target, constraints: Sequence[str]
) -> Path:
    try:
        return conda_environment(
            "libraries",
            specs,
            arch=target.arch,
            without=_NOT_INSTALLED,
            glibc=target.glibc,
            companions=_COMPANIONS,
            constraints=constraints,
        )
    except NoSuchPackageError as error:
        known = {name: found for name in names if (found := package_for(name)) not in (None, name)}
        hints = "".join(f"{name} is in the package {found}. " for name, found in known.items())
        raise UsageError(
            f"conda-forge has no {', '.join(specs)} for {target.arch} and glibc {target.glibc}.",
            f"{hints}Check the name and the version, or raise --glibc. To name a folder, write "
            "its path with a slash.",
            detail=error.detail,
        ) from None


def _libraries(package: Package) -> list[str]:
    paths = map(Path, package.files)
    return [p.name for p in paths if p.parent == Path("lib") and LIBRARY.fullmatch(p.name)]


def _fill_from(current: Step, prefix: Path, root: Path, names: list[str], target: Target) -> None:
    packages = installed_packages(root)
    asked = {name + ending for name in names for ending in ("", *_COMPANIONS)}
    copy_installed(root, prefix, target)
    for file in (prefix / "lib").iterdir():
        if file.is_file() and not file.is_symlink():
            _forget_root(file, root)
    wanted = [file for each in packages if each.name in asked for file in _libraries(each)]
    archives = set(choose_linkage(current, prefix, wanted, target, ()))
    origins = (
        Origin(
            each.name,
            each.version,
            each.spdx,
            each.purl,
            list(map(str, each.licence_texts)),
            _libraries(each),
            compiled_in=each.name in names or bool(archives.intersection(_libraries(each))),
        )
        for each in packages
    )
    write_origins(prefix, origins)


def _forget_root(library: Path, root: Path) -> None:
    """conda writes the environment's path into a library's strings, such as the place of its
    settings. In a wheel that path would be a folder of the build machine."""
    old, data = bytes(root), library.read_bytes()

    def place(found: re.Match[bytes]) -> bytes:
        return _SYSTEM_PLACES.get(found[1] or b"", b"/nonexistent")

    def string(found: re.Match[bytes]) -> bytes:
        text = re.sub(re.escape(old) + b"(%b)?" % b"|".join(_SYSTEM_PLACES), place, found[0])
        return text.ljust(len(found[0]), b"\0")

    if old in data and b"\0" in data:
        library.write_bytes(re.sub(re.escape(old) + rb"[^\0]*", string, data))
