"""Keeps verified source archives in the cache."""

from pathlib import Path

from ferrule_tools.cache import cached, evict
from ferrule_tools.errors import ToolError, UsageError
from ferrule_tools.pins import Source
from ferrule_tools.progress import say, step
from ferrule_tools.sources.archive import BadArchiveError, contents_hash
from ferrule_tools.sources.routes import UnreachableError, routes

# Where an sdist carries its source archives.
BUNDLED = "third-party"


def fetch(source: Source, bundled: Path | None = None) -> Path:
    """An archive whose contents have just been checked against the pin.

    Args:
        source: The pin.
        bundled: The folder of an sdist that may hold the archive.

    Returns:
        The archive, in the cache.

    Raises:
        ToolError: No route gives an archive that matches.
    """
    if source.zig:
        raise UsageError(
            f"{source.name} comes with the compiler, and has no archive.",
            "Take it out of `sources`: every build has it.",
        )

    def make(folder: Path) -> None:
        with step(f"fetch {source.name} {source.version}"):
            _download(source, bundled, folder / source.file_name)

    key = f"{source.name}-{source.contents[:16]}"
    archive = cached("sources", key, make) / source.file_name
    if fault := _fault(source, archive):
        say(f"  the cached archive of {source.name} {fault}; fetching it again")
        evict(archive.parent)
        cached("sources", key, make)
    return archive


def _fault(source: Source, archive: Path) -> str | None:
    try:
        found = contents_hash(archive)
    except FileNotFoundError:
        return "is missing"
    except BadArchiveError as error:
        return str(error)
    if found != source.contents:
        return f"has the contents hash {found}, not the pinned {source.contents}"
    return None


def _download(source: Source, bundled: Path | None, destination: Path) -> None:
    failures = []
    for route in routes(source, bundled):
        destination.unlink(missing_ok=True)
        try:
            route.download(route.location, destination)
        except UnreachableError as error:
            failures.append(f"  {route}: {error}")
            continue
        if fault := _fault(source, destination):
            failures.append(f"  {route}: the archive {fault}")
            continue
        say("\n".join([*failures, f"  verified {route}"]))
        return
    raise ToolError(
        f"Could not get the source of {source.name} {source.version}. Nothing was compiled.",
        f"Put {source.file_name} (Debian's, or {source.upstream} under that name) in a folder or "
        "on a mirror, and name that place in FERRULE_SOURCES.",
        detail="\n".join(failures),
    )
