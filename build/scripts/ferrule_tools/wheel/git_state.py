"""Gives a copy of a project the git state of the original, which is only ever read."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ferrule_tools.cache import digest
from ferrule_tools.errors import ToolError

# git sets these for its hooks, and they would outrank the folder that is asked about.
_LOCATING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_OF_THE_WORKTREE = ("HEAD", "index", "sharedindex.*")
_OF_THE_REPOSITORY = ("config", "info", "packed-refs", "refs", "reftable", "shallow")
# A build's git has no HOME, so it reads none of the user's settings.
_AS_IN_A_BUILD = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_OPTIONAL_LOCKS": "1"}


def git(
    folder: Path, *arguments: str, feed: str = "", env: Mapping[str, str] | None = None
) -> str | None:
    """Asks git about the repository that holds `folder`.

    Args:
        folder: Where git runs.
        arguments: Its command line.
        feed: Its standard input.
        env: Variables on top of this process's.

    Returns:
        Its output, or None if it fails, or there is no git or no repository.
    """
    if not shutil.which("git"):
        return None
    own = {name: value for name, value in os.environ.items() if name not in _LOCATING}
    result = subprocess.run(
        ["git", "-C", folder, *arguments],
        input=os.fsencode(feed),
        capture_output=True,
        env={**own, "GIT_OPTIONAL_LOCKS": "0", **(env or {})},
    )
    return None if result.returncode else os.fsdecode(result.stdout).rstrip("\n")


def listed_files(folder: Path, *options: str) -> list[str]:
    """What `git ls-files` lists with `options`, relative to `folder`."""
    return [name for name in (git(folder, "ls-files", "-z", *options) or "").split("\0") if name]


def top_of(folder: Path) -> Path | None:
    """The top of the working tree that holds `folder`, if git can read one."""
    top = git(folder, "rev-parse", "--show-toplevel")
    return Path(top) if top else None


@dataclass(frozen=True)
class Repository:
    """A working tree's git state.

    Attributes:
        top: The working tree.
        changes: For each tracked file that differs from HEAD, git's two letters of status.
        digest: Of what a version can depend on: the commit, the branch, the tags and `changes`.
    """

    top: Path
    changes: Mapping[str, str]
    digest: str

    @classmethod
    def read(cls, top: Path) -> "Repository":
        """The state now of the working tree at `top`."""
        changes = _changes(top)
        questions = (
            ["rev-parse", "HEAD", "--symbolic-full-name", "HEAD", "--is-shallow-repository"],
            ["for-each-ref", "refs/tags"],
        )
        return cls(top, changes, digest([git(top, *each) for each in questions], changes))

    def copy_to(self, copy: Path) -> None:
        """Makes `copy`, which holds the files, a repository that gives git's same answers.

        It has its own references and index, and borrows the original's objects.

        Raises:
            ToolError: git cannot read the original or the copy.
        """
        own, common = (
            self.top / _required(self.top, "rev-parse", option)
            for option in ("--git-dir", "--git-common-dir")
        )
        store = copy / ".git"
        (store / "objects/info").mkdir(parents=True)
        store.chmod(0o700)  # Its settings can hold a token.
        (store / "objects/info/alternates").write_bytes(os.fsencode(common / "objects"))
        for folder, globs in ((common, _OF_THE_REPOSITORY), (own, _OF_THE_WORKTREE)):
            for path in (path for glob in globs for path in folder.glob(glob)):
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, store / path.name)
        config = ["config", f"--file={store / 'config'}"]
        git(Path("/"), *config, "--unset-all", "core.worktree")
        ignores = git(self.top, "config", "--path", "core.excludesFile") or _default_ignores()
        settings = {"core.bare": "false", "core.fsmonitor": "false", "core.excludesFile": ignores}
        for key, value in settings.items():
            _required(Path("/"), *config, "--replace-all", key, value)
        if own != common and (store / "reftable").is_dir():
            # Here a linked worktree's HEAD is in a table of its own, which was not copied.
            branch = git(self.top, "symbolic-ref", "HEAD")
            commit = ["update-ref", "--no-deref", "HEAD", git(self.top, "rev-parse", "HEAD") or ""]
            _required(copy, *(["symbolic-ref", "HEAD", branch] if branch else commit))
        # Files that were left out, followed links and the user's filters (LFS, line ends) would
        # otherwise count as edits, and make the version a dirty one.
        spurious = [
            name
            for name, status in _changes(copy, _AS_IN_A_BUILD).items()
            if status[1] != " " and self.changes.get(name, "  ")[1] == " "
        ]
        names = "".join(f"{name}\0" for name in spurious)
        _required(copy, "update-index", "--assume-unchanged", "-z", "--stdin", feed=names)


def _changes(top: Path, env: Mapping[str, str] | None = None) -> dict[str, str]:
    status = _required(top, "status", "--porcelain", "-z", "--no-renames", "-uno", env=env)
    return {entry[3:]: entry[:2] for entry in status.split("\0") if entry}


def _required(
    folder: Path, *arguments: str, feed: str = "", env: Mapping[str, str] | None = None
) -> str:
    answer = git(folder, *arguments, feed=feed, env=env)
    if answer is None:
        raise ToolError(
            f"`git {' '.join(arguments)}` fails in {folder}.",
            "Run it there to see why. If the build needs no git state, pass --no-git.",
        )
    return answer


def _default_ignores() -> str:
    return str(Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/ignore"))
