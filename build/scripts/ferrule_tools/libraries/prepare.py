"""Makes a prefix of each library that a project asks for, once for each set of inputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ferrule_tools.cache import cached, digest, file_digest, remove_tree
from ferrule_tools.config import Config, LibrarySource
from ferrule_tools.errors import UsageError
from ferrule_tools.libraries import conda_forge, local, source
from ferrule_tools.libraries.prefix import LIBRARY, Origin
from ferrule_tools.progress import Step, step
from ferrule_tools.sources.archive import BadArchiveError, unpack
from ferrule_tools.toolchain.environment import toolchain_digest
from ferrule_tools.toolchain.setup import Setup
from ferrule_tools.toolchain.target import Target
from ferrule_tools.wheel.statics import licence_files


def library_prefixes(config: Config, folder: Path, target: Target, setup: Setup) -> list[Path]:
    """The prefixes of `library` and `library-source`. Each may use those before it.

    Args:
        config: The project's options.
        folder: The project's folder, where relative paths start.
        target: The machines that the wheel is for.
        setup: Its compiler builds the sources.

    Raises:
        UsageError: An entry names nothing, or something that is no library for the target.
        ToolError: A library would raise the wheel's glibc, or a source does not match or build.
    """
    entries = list(dict.fromkeys(config.library))
    paths = [folder / entry for entry in entries if "/" in entry or (folder / entry).is_file()]
    specs = sorted(entry for entry in entries if folder / entry not in paths)
    _check(specs, paths, target)
    archives = [source.fetch(pin, folder) for pin in config.library_source]
    maker = _Maker(target, setup)
    if specs:
        maker.add(", ".join(specs), specs, lambda s, p: conda_forge.fill(s, p, specs, target))
    for path in paths:
        maker.add_path(path)
    for pin, archive in zip(config.library_source, archives, strict=True):
        maker.add_archive(archive, pin)
    return maker.prefixes


def _check(specs: Sequence[str], paths: Sequence[Path], target: Target) -> None:
    for spec in specs:
        if not conda_forge.SPEC.fullmatch(spec):
            raise UsageError(
                f"{spec!r}, in `library`, is neither a conda-forge package nor a file.",
                "Write a package in lower case, as libpq or libpq=17, and a folder as ./NAME.",
            )
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path}, in `library`, does not exist.", "Check the path.")
        if path.is_dir():
            local.check_prefix(path, target)


class _Maker:
    def __init__(self, target: Target, setup: Setup) -> None:
        self.target, self.setup = target, setup
        self.prefixes: list[Path] = []

    def add(self, title: str, inputs: object, fill: Callable[[Step, Path], None]) -> None:
        def make(prefix: Path) -> None:
            with step(f"prepare {title}") as current:
                fill(current, prefix)

        code = sorted(map(file_digest, Path(__file__).parent.glob("*.py")))
        key = digest(inputs, self.target, self.prefixes, code)
        self.prefixes.append(cached("libraries", key, make))

    def add_path(self, path: Path) -> None:
        if path.is_file() and not LIBRARY.fullmatch(path.name):
            return self.add_archive(path, None)
        return self.add(
            path.name,
            local.contents_digest(path),
            lambda current, prefix: local.fill(current, prefix, path, self.target, self.prefixes),
        )

    def add_archive(self, archive: Path, pin: LibrarySource | None) -> None:
        """An archive of an installed prefix, or of a source."""
        name = pin.name if pin else archive.name

        def fill(current: Step, prefix: Path) -> None:
            work = prefix / "work"
            root = _unpack(archive, name, work / "source")
            if source.can_build(root):
                setup = replace(self.setup, prefixes=tuple(self.prefixes))
                root = source.build(current, root, pin.options if pin else (), self.target, setup)
            if not root.is_dir() or not local.is_prefix(root, self.target):
                raise UsageError(
                    f"{name} gives no include folder and no library.",
                    "Name an archive of an installed prefix, or of a source that `configure` or "
                    "CMake builds and installs.",
                )
            texts = list(map(str, licence_files(root)))
            origin = Origin(pin.name, pin.version, pin.license, texts=texts) if pin else None
            local.fill(current, prefix, root, self.target, self.prefixes, origin)
            # A compiled *-config program is run where it was installed.
            if not any(root.glob("bin/*config")):
                remove_tree(work)

        tools = [toolchain_digest(self.setup.compiler), self.setup]
        self.add(name, [file_digest(archive), pin, tools], fill)


def _unpack(archive: Path, name: str, folder: Path) -> Path:
    """The folder with its files, which is its one top folder if it has that."""
    try:
        unpack(archive, folder, keep_top=True)
    except BadArchiveError as error:
        raise UsageError(
            f"{name}, in `library`, {error}.", "Name a tar archive, a lib*.a file or a folder."
        ) from None
    top = list(folder.iterdir()) if folder.is_dir() else []
    is_wrapped = len(top) == 1 and top[0].is_dir() and top[0].name not in ("include", "lib")
    return top[0] if is_wrapped else folder
