"""Turns `--python` into a target: by asking it, or by reading the files of one that cannot run."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from ferrule_tools.audit.policy import Version
from ferrule_tools.elf import ElfError, open_elf
from ferrule_tools.errors import UsageError
from ferrule_tools.inject.interpreter import CannotRunError, describe
from ferrule_tools.inject.target import Target

_LIBRARY = re.compile(r"(?:lib)?(python|pypy)(\d)\.(\d+)(t?)")
_LIBC_FOLDERS = ("lib64", "lib/*-linux-*", "usr/lib64", "usr/lib/*-linux-*", "lib", "usr/lib")
_PREFIXES_IN_AN_IMAGE = ("opt/conda", "opt/venv", "usr/local", "usr")
_HOST = Path("/")


def find_target(python: str | None, folder: Path | None, *, ambient: bool = False) -> Target:
    """Works out what is being injected into.

    Args:
        python: An interpreter or its prefix. It may be None for a frozen app.
        folder: Where to install, in place of that Python's own packages.
        ambient: Whether this process's PYTHONPATH and the like count as the target's.

    Returns:
        The target.

    Raises:
        UsageError: They name no Python, or do not fit together.
    """
    if folder is not None and os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"--target {folder} is not a folder.", "Name a folder; it may be new.")
    if python is not None:
        target = _named(python, ambient)
    elif not (folder and (app := _frozen_app(folder))):
        raise UsageError(
            "--python is missing.",
            "Name the interpreter, or its prefix. Only a frozen app's folder, which holds its own "
            "libpython, needs none.",
        )
    else:
        target = app
    if target.frozen and folder is None:
        raise UsageError(f"{python} is a frozen app.", f"Add --target {target.site}.")
    return target.into(folder) if folder else target


def _on_path(python: str) -> str | None:
    """A folder here outranks a command, as ./env does /usr/bin/env. ./python may be mere source."""
    here = Path(os.path.abspath(python))
    is_source = python.startswith(("python", "pypy")) and not _interpreter_in(here, _HOST)
    return None if "/" in python or (here.is_dir() and not is_source) else shutil.which(python)


def _named(python: str, ambient: bool) -> Target:
    on_path = _on_path(python)
    path = Path(os.path.abspath(on_path or python))
    if not os.path.lexists(path):
        raise UsageError(f"There is no {python}.", "Name an interpreter, or its prefix.")
    # A Python in an image may well start here, but on this machine's glibc, or even as this
    # machine's Python through an absolute link. Its answers would then be wrong.
    root = _image_root(path.resolve() if path.is_dir() else path.parent.resolve())
    if not path.is_dir():
        if root == _HOST:
            return describe(path, python, ambient=ambient)
        return _read(path.parent.parent.resolve(), root, python, path.name)
    if app := _frozen_app(path / "_internal") or _frozen_app(path):
        return app
    path = path.resolve()
    if root == _HOST and (executable := _interpreter_in(path, root)):
        with suppress(CannotRunError):
            return describe(executable, python, ambient=ambient)
    if path == root and not _interpreter_in(path, root):
        return _read(_only_prefix(root), root, python)
    # /bin of an image is usually a link to /usr/bin.
    return _read(path if path != root or _libraries(path) else _only_prefix(root), root, python)


def _only_prefix(root: Path) -> Path:
    found = [root / name for name in _PREFIXES_IN_AN_IMAGE if _interpreter_in(root / name, root)]
    if len(found) != 1:
        fix = f"Name one: {', '.join(map(str, found))}." if found else "Name its Python's prefix."
        raise UsageError(f"The image {root} has {len(found)} Pythons in the usual places.", fix)
    return found[0]


def _read(prefix: Path, root: Path, name: str, command: str = "python3") -> Target:
    if prefix == root and (root / "lib").is_symlink():
        prefix = root / "usr"
    executable = _interpreter_in(prefix, root, command)
    libraries = _libraries(prefix)
    if executable and len(libraries) > 1:
        wanted = _LIBRARY.match(_follow(executable, root).name)
        libraries = [folder for folder in libraries if wanted and folder.name == wanted[0]]
    if not executable or len(libraries) != 1:
        raise UsageError(
            f"{name} is not the prefix of one Python that can be read.",
            "A prefix holds bin/python3 and lib/python3.X. A venv needs its base Python too.",
        )
    library = libraries[0]
    inside = _HOST / executable.relative_to(root)
    site, wide = library / "site-packages", prefix / "lib64" / library.name / "site-packages"
    data, others = prefix, []
    if prefix == root / "usr" and not site.is_dir() and (prefix / "lib/python3").is_dir():
        # Debian keeps /usr for its own packages.
        data, others = prefix / "local", [prefix / "lib/python3/dist-packages"]
        site = wide = data / "lib" / library.name / "dist-packages"
    scheme = {
        "purelib": site,
        "platlib": wide if _follow(wide, root).is_dir() else site,
        "scripts": data / "bin",
        "data": data,
        "headers": data / "include/site" / library.name,
    }
    scheme = {key: _follow(path, root) for key, path in scheme.items()}
    settings = _venv_settings(prefix)
    if settings.get("include-system-site-packages") == "true" and "home" in settings:
        base = _follow(root / settings["home"].lstrip("/"), root).parent
        others += [
            base / "lib" / library.name / "site-packages",
            base / "lib/python3/dist-packages",
        ]
    stdlibs = (library, prefix / "lib64" / library.name)
    return _from_files(
        name,
        library.name,
        _follow(executable, root),
        root,
        patch=_patch_level(prefix, library.name),
        scheme=scheme,
        search=tuple(dict.fromkeys([scheme["purelib"], scheme["platlib"], *others])),
        shebang=str(inside),
        managed=not settings and any((lib / "EXTERNALLY-MANAGED").exists() for lib in stdlibs),
    )


def _frozen_app(folder: Path) -> Target | None:
    libraries = [path for path in folder.glob("libpython*.so*") if _LIBRARY.match(path.name)]
    if not libraries or not (folder / "base_library.zip").exists():
        return None
    root = _image_root(folder.resolve())
    return _from_files(str(folder), libraries[0].name, libraries[0], root).into(folder)


def _from_files(
    name: str,
    library: str,
    binary: Path,
    root: Path,
    *,
    patch: int = 0,
    scheme: dict[str, Path] | None = None,
    search: tuple[Path, ...] = (),
    shebang: str = "/usr/bin/python3",
    managed: bool = False,
) -> Target:
    match = _LIBRARY.match(library)
    assert match is not None
    kind, major, minor, threads = match.groups()
    try:
        with open_elf(binary) as elf:
            cpu, musl = elf.cpu, any("musl" in lib or lib == "libc.so" for lib in elf.needed)
    except (ElfError, OSError) as error:
        raise UsageError(
            f"{binary} neither runs nor can be read as a Linux program: {error}.",
            "Unpack the whole environment, or the whole image.",
        ) from None
    return Target(
        name=name,
        version=(int(major), int(minor), patch),
        implementation="cpython" if kind == "python" else "pypy",
        abi=f"cp{major}{minor}{threads}" if kind == "python" else f"pypy{major}{minor}_pp73",
        cpu=cpu,
        musl=musl,
        libc=None if musl or root == _HOST else _glibc_release(root),
        scheme=scheme or {},
        search=search,
        shebang=shebang,
        executable=None,
        externally_managed=managed,
    )


def _libraries(prefix: Path) -> list[Path]:
    # conda adds lib/python3.1 as a link, for tools that cut the version short.
    folders = [path for path in prefix.glob("lib/py*") if path.is_dir() and not path.is_symlink()]
    return sorted(path for path in folders if _LIBRARY.fullmatch(path.name))


def _interpreter_in(prefix: Path, root: Path, first: str = "python3") -> Path | None:
    candidates = [prefix / "bin" / name for name in (first, "python", "pypy3")]
    candidates += sorted(p for p in prefix.glob("bin/python3.*") if _LIBRARY.fullmatch(p.name))
    return next((path for path in candidates if _follow(path, root).is_file()), None)


def _venv_settings(prefix: Path) -> dict[str, str]:
    with suppress(OSError):
        lines = (prefix / "pyvenv.cfg").read_text(errors="replace").splitlines()
        return {key.strip(): value.strip() for key, _, value in (x.partition("=") for x in lines)}
    return {}


def _patch_level(prefix: Path, library: str) -> int:
    for file in (prefix / "pyvenv.cfg", prefix / "include" / library / "patchlevel.h"):
        with suppress(OSError):
            if match := re.search(rb'(?i)version\w*[ \t="]+\d\.\d+\.(\d+)', file.read_bytes()):
                return int(match[1])
    return 0


def _image_root(folder: Path) -> Path:
    """The nearest folder at or above this one that has a C library of its own."""
    for root in (folder, *folder.parents):
        if root.name != "usr" and root != _HOST and _c_libraries(root):
            return root
    return _HOST


def _c_libraries(root: Path) -> list[Path]:
    patterns = [f"{folder}/libc.so.6" for folder in _LIBC_FOLDERS] + ["lib/ld-musl-*"]
    found = [_follow(path, root) for pattern in patterns for path in root.glob(pattern)]
    return [path for path in found if path.is_file()]


def _glibc_release(root: Path) -> Version | None:
    for library in _c_libraries(root):
        if match := re.search(rb"release version (\d+)\.(\d+)", library.read_bytes()):
            return int(match[1]), int(match[2])
    return None


def _follow(path: Path, root: Path) -> Path:
    """Resolves links as a process inside the image would: absolute ones start at `root`."""
    done, rest = root, list(path.relative_to(root).parts)
    for _ in range(4096):  # links can loop
        if not rest:
            break
        part = rest.pop(0)
        if part == "..":
            done = done if done == root else done.parent
        elif (done / part).is_symlink():
            link = Path(os.readlink(done / part))
            rest[:0] = link.parts[link.is_absolute() :]
            done = root if link.is_absolute() else done
        else:
            done /= part
    return done
