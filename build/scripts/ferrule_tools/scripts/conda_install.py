"""Solves and installs one conda-forge environment."""

import argparse
import asyncio
import json
import os
import re
import shutil
import sys
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import rattler
from rattler.exceptions import SolverError


async def install(args: argparse.Namespace) -> None:
    subdir = rattler.Subdir(args.subdir) if args.subdir else rattler.Subdir.current()
    # Without __cuda and __archspec, so that the answer does not depend on the hardware.
    machine = {
        package.name.normalized: package
        for package in (found.into_generic() for found in rattler.VirtualPackage.detect())
        if package.name.normalized in ("__glibc", "__linux", "__unix")
    }
    if args.glibc:
        name, version = rattler.PackageName("__glibc"), rattler.Version(args.glibc)
        machine["__glibc"] = rattler.GenericVirtualPackage(name, version, rattler.BuildString("0"))
    gateway = rattler.Gateway(cache_dir=args.cache / "index")

    async def solve(specs: list[str]) -> list[rattler.RepoDataRecord]:
        return await rattler.solve(
            [os.environ.get("FERRULE_CONDA_CHANNEL") or "conda-forge"],
            specs,
            gateway=gateway,
            platforms=[subdir, "noarch"],
            virtual_packages=list(machine.values()),
            constraints=args.constraint,
        )

    records = await solve(args.specs)
    if args.companion:
        names = {re.split(r"[ =<>!~]", spec)[0] for spec in args.specs}
        chosen = {r.name.normalized: r.version for r in records if r.name.normalized in names}
        specs = [*args.specs, *(f"{name}=={version}" for name, version in chosen.items())]
        for companion in (name + ending for name in sorted(names) for ending in args.companion):
            with suppress(SolverError):
                records = await solve([*specs, companion])
                specs.append(companion)
    wanted = [r for r in records if not any(fnmatch(r.name.normalized, g) for g in args.without)]
    await rattler.install(
        wanted, args.prefix, cache_dir=args.cache, platform=subdir, show_progress=False
    )
    # A package's licence texts are in its metadata, which is not installed.
    for path in args.prefix.glob("conda-meta/*.json"):
        record = json.loads(path.read_bytes())
        texts = Path(record["extracted_package_dir"], "info/licenses")
        if texts.is_dir():
            shutil.copytree(texts, args.prefix / ".licenses" / record["name"])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("prefix", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("specs", nargs="+")
    parser.add_argument("--subdir")
    parser.add_argument("--glibc")
    for option in ("--without", "--companion", "--constraint"):
        parser.add_argument(option, action="append", default=[])
    status = 0
    try:
        asyncio.run(install(parser.parse_intermixed_args()))
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        status = 1
    # rattler's threads may still call into Python while the interpreter shuts down.
    os._exit(status)


if __name__ == "__main__":
    main()
