"""What must hold before a release starts."""

import os
from pathlib import Path

from ferrule_tools.config import read_toml
from ferrule_tools.errors import ToolError
from ferrule_tools.progress import say
from ferrule_tools.wheel.snapshot import git

SUMS = "SHA256SUMS"


def version(checkout: Path) -> str:
    return str(read_toml(checkout / "Cargo.toml")["workspace"]["package"]["version"])


def check_tree(checkout: Path) -> None:
    changes = git(checkout, "status", "--porcelain")
    if changes is None:
        raise ToolError(f"{checkout} is not a git checkout.", "Release from a clone.")
    if changes:
        raise ToolError(
            "The tree has changes that are not committed, so no commit would match the release.",
            "Commit or stash them.",
            detail=changes,
        )


def check_tag(checkout: Path) -> None:
    wanted = f"v{version(checkout)}"
    tags = set((git(checkout, "tag", "--points-at", "HEAD", "--list", "v*") or "").split())
    if os.environ.get("GITHUB_REF_TYPE") == "tag":
        tags.add(os.environ["GITHUB_REF_NAME"])
    if others := sorted(tags - {wanted}):
        raise ToolError(
            f"This commit is tagged {', '.join(others)}, but Cargo.toml makes it {wanted}.",
            "Correct the version or the tag.",
        )
    if not tags and git(checkout, "tag", "--list", wanted):
        raise ToolError(
            f"The tag {wanted} is on another commit.", "Raise the version in Cargo.toml."
        )
    say(f"> releasing {wanted}" if tags else f"> rehearsing {wanted}: this commit has no tag")


def check_destination(dist: Path) -> None:
    """A release replaces the whole folder, so it may hold only what a build made."""
    others = sorted(
        path.name
        for path in dist.glob("*")
        if path.name != SUMS
        and not (path.name.startswith("ferrule") and path.name.endswith((".whl", ".tar.gz")))
    )
    if others:
        raise ToolError(
            f"{dist} holds files that no build made: {', '.join(others)}.",
            "Move them away. The folder is published as it stands.",
        )
