"""conda-forge environments in the cache, made with py-rattler."""

import sys
from collections.abc import Sequence
from pathlib import Path

from ferrule_tools.cache import cached, digest
from ferrule_tools.progress import step

SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}


def conda_environment(
    name: str,
    specs: Sequence[str],
    *,
    arch: str | None = None,
    without: Sequence[str] = (),
    keep_downloads: bool = True,
) -> Path:
    """The prefix of an environment with `specs`. It is shared: install nothing more into it.

    `without` holds globs of dependencies to leave out. Without `keep_downloads` the packages are
    unpacked inside the prefix, so that evicting it frees them too.
    """

    def make(prefix: Path) -> None:
        # In a child: rattler's threads ignore Ctrl-C, and can crash an interpreter at exit.
        script = Path(__file__).parent / "scripts" / "conda_install.py"
        options = [f"--without={glob}" for glob in without]
        if arch:
            options.append(f"--subdir={SUBDIRS[arch]}")
        packages = prefix.parent / "packages" if keep_downloads else prefix / ".packages"
        with step(f"install {name} from conda-forge") as install:
            install.run(
                [sys.executable, script, prefix, packages, *options, *specs],
                fix="Check the network. FERRULE_CONDA_CHANNEL can name a mirror of conda-forge.",
            )

    return cached("conda", f"{name}-{digest(sorted(specs), arch, without)}", make)
