"""`ci/nox -s pin -- NAME VERSION`: moves a pinned source to a version, and rewrites its hash."""

import argparse
import re
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit

from ci.bootstrap import ROOT
from ferrule_tools import pins
from ferrule_tools.errors import ToolError, UsageError, without_traceback
from ferrule_tools.progress import say
from ferrule_tools.sources.archive import BadArchiveError, contents_hash, folders_hash
from ferrule_tools.sources.routes import UnreachableError, routes
from ferrule_tools.toolchain.programs import install_programs

PINS = "build/scripts/ferrule_tools/pins.toml"


def move_pin(checkout: Path, name: str, version: str) -> None:
    old = pins.source(name)
    if not re.fullmatch(r"\d[\w.+~-]*", version):
        raise UsageError(f"{version!r} is not a version.", f"Write it like {old.version}.")
    if old.zig:
        fields = {"contents": folders_hash(install_programs().zig.parent, old.zig)}
    else:
        fields = _from_archive(old, version)
    _edit(checkout / PINS, ["sources", name], version=version, **fields)
    if (project := checkout / "build" / name / "pyproject.toml").exists():
        _edit(project, ["project"], version=version)
    say(f"{name} {old.version} -> {version}, contents {fields['contents']}")
    say(f"Check that its licence is still {old.license}.")


def _from_archive(old: pins.Source, version: str) -> dict[str, str]:
    new = replace(old, debian=old.debian.replace(f"_{old.version}.", f"_{version}."))
    failures = []
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, new.file_name)
        # Upstream is addressed by commit, which only the new archive can tell.
        for route in (r for r in routes(new, None) if r.location != old.upstream):
            try:
                route.download(route.location, archive)
                contents = contents_hash(archive)
            except (UnreachableError, BadArchiveError) as error:
                failures.append(f"  {route}: {error}")
                continue
            with tarfile.open(archive) as tar:
                commit = tar.pax_headers.get("comment", "")
            if not re.fullmatch(r"[0-9a-f]{40}", commit):
                failures.append(f"  {route}: it is not a git archive, so it names no commit")
                continue
            upstream = re.sub(r"[0-9a-f]{40}", commit, old.upstream)
            return {"contents": contents, "debian": new.debian, "upstream": upstream}
    raise ToolError(
        f"Could not get {old.name} {version}. Nothing was changed.",
        f"Save upstream's archive of that tag as {new.file_name}, and name its folder in "
        "FERRULE_SOURCES.",
        detail="\n".join(failures),
    )


def _edit(file: Path, keys: list[str], **values: str) -> None:
    document = tomlkit.parse(file.read_text())
    table: Any = document
    for key in keys:
        table = table[key]
    table.update(values)
    file.write_text(tomlkit.dumps(document))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="ci/nox -s pin --")
    parser.add_argument("name")
    parser.add_argument("version")
    args = parser.parse_args()
    with without_traceback():
        move_pin(ROOT, args.name, args.version)
