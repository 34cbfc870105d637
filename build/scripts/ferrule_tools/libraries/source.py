"""Libraries whose source a project pins: fetched, verified, and built as static archives."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from ferrule_tools import pins
from ferrule_tools.cache import cached, file_digest
from ferrule_tools.config import LibrarySource
from ferrule_tools.errors import ToolError
from ferrule_tools.progress import Command, Step, StepError, step
from ferrule_tools.sources.routes import UnreachableError, own_route
from ferrule_tools.toolchain.environment import assemble
from ferrule_tools.toolchain.parallel import slots_folder
from ferrule_tools.toolchain.setup import Setup
from ferrule_tools.toolchain.target import Target
from ferrule_tools.wheel import statics
from ferrule_tools.wheel.explain import explain_output

# A library may compile its prefix in, so that is the same on every machine.
_PREFIX = "/nonexistent"


def fetch(source: LibrarySource, project: Path) -> Path:
    """The archive, which has matched its hash. A `url` without a scheme is a path in `project`."""

    def make(folder: Path) -> None:
        route = own_route(source.url, project)
        with step(f"fetch {source.name} {source.version}"):
            try:
                route.download(route.location, folder / "archive")
            except UnreachableError as error:
                raise ToolError(
                    f"Could not get the source of {source.name} from {route}: {error}.",
                    "Check its `url`, or name a folder that holds the file in FERRULE_SOURCES.",
                ) from None
            if (found := file_digest(folder / "archive")) != source.sha256:
                raise ToolError(
                    f"{route} has the SHA-256 {found}, not the pinned {source.sha256}.",
                    "Nothing was compiled. If you trust that file, correct `sha256`.",
                )

    return cached("sources", f"{source.name}-{source.sha256[:16]}", make) / "archive"


def build(
    current: Step, source: Path, options: Sequence[str], target: Target, setup: Setup
) -> Path:
    """Builds the unpacked `source` by `configure` or CMake, and returns where it is installed."""
    scratch = source.with_name("scratch")
    scratch.mkdir()
    variables = assemble(
        target,
        pins.tools()["default-python"],
        source=source,
        project=source,
        static=statics.merge([]),
        with_rust=False,
        setup=setup,
    ).variables
    variables |= dict.fromkeys(("HOME", "TMPDIR", "DESTDIR"), str(scratch))
    variables["FERRULE_SLOTS"] = str(slots_folder(scratch))
    try:
        for command in _commands(source, options, variables["FERRULE_JOBS"]):
            current.run(command, env=variables, cwd=source)
    except StepError as error:
        error.fix = error.fix or explain_output(error.output)
        raise
    root = Path(f"{scratch}{_PREFIX}")
    for text in statics.licence_files(source) if root.is_dir() else []:
        shutil.copy(text, root)
    return root


def can_build(source: Path) -> bool:
    return any((source / name).is_file() for name in ("configure", "CMakeLists.txt"))


def _commands(source: Path, options: Sequence[str], jobs: str) -> list[Command]:
    configure = source / "configure"
    by_autoconf = configure.is_file() and b"GNU Autoconf" in configure.read_bytes()
    if (source / "CMakeLists.txt").is_file() and not by_autoconf:
        settings = [f"-DCMAKE_INSTALL_PREFIX={_PREFIX}", "-DCMAKE_INSTALL_LIBDIR=lib"]
        settings += ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=OFF", "-DBUILD_TESTING=OFF"]
        # CMake 4 refuses a project that was written for a release before 3.5.
        settings.append("-DCMAKE_POLICY_VERSION_MINIMUM=3.5")
        return [
            ["cmake", "-B", ".build", *settings, *options],
            ["cmake", "--build", ".build", "--target", "install"],
        ]
    static = ["--enable-static", "--disable-shared"] if by_autoconf else []
    return [
        ["sh", "./configure", f"--prefix={_PREFIX}", *static, *options],
        ["make", f"-j{jobs}"],
        ["make", "install"],
    ]
