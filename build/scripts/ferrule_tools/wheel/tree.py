"""The tree that a build sees: what `pip wheel` would, less caches and earlier builds.

Builds work on a copy, so the original is never written to. Whatever is left out of the copy and
could matter is named in `Tree.left_out`.
"""

import os
import re
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from ferrule_tools.cache import cache_root, digest
from ferrule_tools.errors import UsageError
from ferrule_tools.options import Options
from ferrule_tools.wheel.git_state import Repository, git, listed_files, top_of
from ferrule_tools.wheel.loss import Loss
from ferrule_tools.wheel.snapshot import (
    EDITABLE_RECORD,
    Snapshot,
    fingerprint,
    is_build_folder,
    is_inner_link,
    is_own_output,
    is_tool_folder,
)

# The most that one ignored file or folder may hold. Beyond it are data sets and node_modules.
MAX_IGNORED_BYTES = 256 << 20
MAX_IGNORED_FILES = 10_000

# make would link these, from this machine's compiler, in place of compiling their sources.
_OBJECTS = (".o", ".lo")
_VERSIONED_NAME = re.compile(r"[\w.+-]+-v?\d[\w.+-]*", re.ASCII)
_DAY = 24 * 3600


@dataclass(frozen=True)
class Tree(Snapshot):
    """A snapshot with all else that a build can ask about its surroundings.

    Attributes:
        name: For the copy's folder. Outside git, a name such as `demo-1.2` can be the version.
        empty: Folders with nothing in them.
        ages: The order of the files' times, where it tells whether generated files are stale.
        repositories: The git repositories in the tree, inner ones first.
        left_out: What was not copied, though a project might ship it.
    """

    name: str
    empty: tuple[str, ...]
    ages: dict[str, int]
    repositories: tuple[Repository, ...]
    left_out: tuple[Loss, ...]

    @property
    def date(self) -> int | None:
        """The start of today, if there are uncommitted changes: their version holds the date."""
        dirty = any(repository.changes for repository in self.repositories)
        return int(time.time()) // _DAY * _DAY if dirty else None

    @property
    def digest(self) -> str:
        """Changes with the files and with the git state."""
        return digest(self.files, self.name, self.date, [each.digest for each in self.repositories])

    def copy_to(self, destination: Path) -> None:
        """Makes `destination` hold exactly this tree.

        Raises:
            ToolError: git cannot read one of the repositories.
        """
        super().copy_to(destination)
        for name in self.empty:
            (destination / name).mkdir(parents=True, exist_ok=True)
        # The times stay within moments of now, or cargo would take an edit for an old file.
        now, newest = time.time_ns(), max(self.ages.values(), default=0)
        for name, age in self.ages.items():
            moment = now - (newest - age) * 10_000
            os.utime(destination / name, ns=(moment, moment), follow_symlinks=False)
        for repository in self.repositories:
            repository.copy_to(destination / repository.top.relative_to(self.root))


def survey(project: Path, options: Options) -> Tree:
    """Finds the tree that a project's build sees.

    Args:
        project: The project's folder, resolved.
        options: Its `root`, `include`, `exclude` and `no_git` apply.

    Returns:
        The git repository around the project, or else the project's folder; or what `root` names.

    Raises:
        UsageError: `root` does not hold the project, or a pattern is malformed.
        ToolError: git cannot read a repository that it has found.
    """
    top = _repository_around(project)
    root = _root(project, top, options.root)
    # Where the root is only part of a repository, the copy keeps its place in it.
    outer = top if top and top != root and root.is_relative_to(top) else None
    walk = _Walk(project, outer if outer and not options.no_git else root, options)
    if outer:
        walk.learn(root)
    paths = list(walk.folder(root, in_git=bool(outer)))
    tops = [] if options.no_git else [*walk.tops, *([outer] if outer else [])]
    files = walk.fingerprints(paths)
    if walk.objects:
        reason = f"it is an object file that git ignores ({len(walk.objects)} in all)"
        walk.leave_out(walk.objects[0], reason)
    ignored = frozenset(walk.name(path) for path in walk.ignored) & files.keys()
    bare = not tops and not options.no_git and not (root / "PKG-INFO").exists()
    return Tree(
        root=walk.base,
        files=files,
        name=root.name if bare and _VERSIONED_NAME.fullmatch(root.name) else "source",
        empty=tuple(map(walk.name, walk.empty)),
        ages=_ages(walk.base, files, ignored if top else None),
        repositories=tuple(map(Repository.read, sorted(tops, reverse=True))),
        left_out=tuple(walk.left_out),
    )


def delivered_to(out: Path, project: Path) -> tuple[str, ...]:
    """Patterns for `exclude`, so that one build's result in `out` is no input of the next."""
    relative = os.path.relpath(out.resolve(), project)
    folder = "" if relative == "." else "/" + re.sub(r"([][*?\\])", r"\\\1", relative)
    return tuple(f"{folder}/*{end}" for end in ("-manylinux*.whl", "-any.whl", ".debug"))


def _root(project: Path, top: Path | None, named: str | None) -> Path:
    # An sdist stands alone: the `root` that it carries described the repository that it came from.
    is_sdist = (project / "PKG-INFO").exists() and not top
    if not named or (is_sdist and (_is_cached(project) or not os.path.isabs(named))):
        return top or project
    root = (project / named).resolve()
    if not project.is_relative_to(root):
        raise UsageError(
            f"The root {root} does not hold the project, {project}.",
            "Name the project's folder or one above it.",
        )
    return root


def _is_cached(project: Path) -> bool:
    return cache_root() / "sdists" in project.parents


def _repository_around(project: Path) -> Path | None:
    """Not one that only happens to lie around an sdist, an ignored folder or a user's home."""
    top = top_of(project)
    if top is None or top == project:
        return top
    if (project / "PKG-INFO").exists() or git(project, "check-ignore", ".") is not None:
        return None
    return None if Path.home().resolve().is_relative_to(top) else top


def _ages(root: Path, files: dict[str, str], ignored: frozenset[str] | None) -> dict[str, int]:
    """Cython and make regenerate a file that is older than its source, so that order is kept.

    The order among files of one checkout is chance, and would set off automake: they get one age.
    Outside git, where `ignored` is None, files written in the same second do. Rust's files get
    none: a new time would make cargo compile them again.
    """
    times = {name: (root / name).lstat().st_mtime_ns for name in files}
    if ignored is None:
        times = {name: moment // 10**9 for name, moment in times.items()}
    marks = sorted({times[name] for name in (files if ignored is None else ignored)})
    ages = {name: bisect_left(marks, t) + bisect_right(marks, t) for name, t in times.items()}
    ages = {name: age for name, age in ages.items() if not name.endswith((".rs", "Cargo.toml"))}
    return ages if len(set(ages.values())) > 1 else {}


def _patterns(lines: tuple[str, ...], key: str) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise UsageError(f"`{key}`: {error}.", "Write it as a line of .gitignore.") from None


class _Walk:
    """One pass over the folders. `base` is the folder that the copy stands for."""

    def __init__(self, project: Path, base: Path, options: Options) -> None:
        self.project, self.base = project, base
        self.include = _patterns(options.include, "include")
        self.exclude = _patterns(options.exclude, "exclude")
        self.included_paths = [line.lstrip("/") for line in options.include]
        self.cache = cache_root()
        # An unpacked sdist holds only what its author packed.
        self.takes_all = _is_cached(project)
        self.project_and_above = {project, *project.parents}
        self.wants_git = not options.no_git
        record = project / EDITABLE_RECORD
        built = record.read_text("utf-8").splitlines() if record.exists() else []
        self.from_editable = {Path(os.path.normpath(project / name)) for name in built}
        # Files with the folders above them: those in git's index, and all that git does not ignore.
        self.tracked: set[Path] = set()
        self.unignored: set[Path] = set()
        self.ignored: list[Path] = []
        self.objects: list[Path] = []
        self.empty: list[Path] = []
        self.tops: list[Path] = []
        self.left_out: list[Loss] = []

    def name(self, path: Path) -> str:
        return str(path)[len(str(self.base)) :].lstrip("/") or "."

    def learn(self, folder: Path) -> None:
        """Asks git which files under `folder` it tracks, and which it does not ignore."""
        for known, options in (
            (self.tracked, ["--cached"]),
            (self.unignored, ["--cached", "--others", "--exclude-standard"]),
        ):
            for path in (folder / name for name in listed_files(folder, *options)):
                while path not in known and path != folder:
                    known.add(path)
                    path = path.parent

    def folder(
        self, folder: Path, *, in_git: bool, ignored: bool = False, above: tuple[Path, ...] = ()
    ) -> Iterator[Path]:
        """The files to copy. `above` holds the real folders that led here, to stop at a cycle."""
        above = (*above, folder.resolve())
        entries = sorted(folder.iterdir())
        if not entries:
            self.empty.append(folder)
        if folder / ".git" in entries:
            if top_of(folder) == above[-1]:
                self.tops.append(folder)
                self.learn(folder)
                in_git = True
            elif self.wants_git and folder in self.project_and_above:
                reason = "git is not installed, or cannot read it"
                self.leave_out(folder / ".git", reason, "`git status` there says why.")
        if folder / ".hg" in entries and self.wants_git and folder in self.project_and_above:
            fix = "If the version comes from it, pass that with --env. --no-git ends this."
            self.leave_out(folder / ".hg", "Mercurial's state is not copied", fix)
        for path in entries:
            if self._is_never_copied(path):
                continue
            is_ignored = ignored or (in_git and path not in self.unignored)
            if path not in self.tracked and not self._is_wanted(path, is_ignored, ignored):
                yield from self._included_within(path)
                continue
            if not os.path.isdir(path) or is_inner_link(path, self.base):
                if is_ignored:
                    self.ignored.append(path)
                yield path
            elif any(each.is_relative_to(path.resolve()) for each in above):
                self.leave_out(path, "it links to a folder above it", "Give --root that folder.")
            else:
                # git knows nothing of what lies behind a link.
                known = in_git and not path.is_symlink()
                yield from self.folder(path, in_git=known, ignored=is_ignored, above=above)

    def fingerprints(self, paths: list[Path]) -> dict[str, str]:
        """A link stays one if the copy has what it leads to. Otherwise it is followed."""
        present = {*paths, *self.empty}
        present |= {above for p in {path.parent for path in present} for above in (p, *p.parents)}
        found: dict[str, str] = {}
        for path in paths:
            link = is_inner_link(path, self.base)
            if link and os.path.exists(path) and path.resolve() not in present:
                if path.is_dir():
                    found |= self.fingerprints(list(self.folder(path, in_git=False)))
                    continue
                link = False
            found[self.name(path)] = fingerprint(path, as_link=link)
        return {name: mark for name, mark in sorted(found.items()) if mark}

    def _included_within(self, folder: Path) -> Iterator[Path]:
        """The files that `include` names by a path that leads into a folder that is left out."""
        prefix = f"{os.path.relpath(folder, self.project)}/"
        if any(line.startswith(prefix) for line in self.included_paths):
            files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
            yield from (file for file in files if self._matches(self.include, file))

    def _matches(self, patterns: GitIgnoreSpec, path: Path) -> bool:
        if not patterns.patterns:
            return False
        return patterns.match_file(os.path.relpath(path, self.project) + "/" * os.path.isdir(path))

    def _is_never_copied(self, path: Path) -> bool:
        if path in self.project_and_above:
            return False
        own = path == self.cache or path in self.from_editable or is_own_output(path, self.project)
        return own or path.name == ".git" or self._matches(self.exclude, path)

    def _is_wanted(self, path: Path, ignored: bool, parent_ignored: bool) -> bool:
        """Decides about a file or folder that git does not track."""
        if self.takes_all or path in self.project_and_above or self._matches(self.include, path):
            return True
        is_folder = os.path.isdir(path)
        if is_folder and is_tool_folder(path):
            return False
        if os.path.exists(path) and not os.access(path, os.R_OK | os.X_OK * is_folder):
            return self.leave_out(path, "it cannot be read", "Check its permissions.")
        if is_folder and is_build_folder(path):
            return self.leave_out(path, "it holds an earlier build")
        if ignored and path.suffix in _OBJECTS:
            self.objects.append(path)
            return False
        measured = ignored and not parent_ignored and not is_inner_link(path, self.base)
        if measured and _is_too_large(path):
            limits = f"{MAX_IGNORED_BYTES >> 20} MiB or {MAX_IGNORED_FILES:,} files"
            return self.leave_out(path, f"git ignores it, and it has over {limits}")
        return True

    def leave_out(self, path: Path, reason: str, fix: str = "") -> bool:
        """Names `path` in the result. Returns False, for a caller that asks whether to copy it."""
        name = os.path.relpath(path, self.project)
        fix = fix or "If the build needs it, name it with --include. Otherwise --exclude ends this."
        self.left_out.append(Loss("files", name, f"The build did not see {name}: {reason}.", fix))
        return False


def _is_too_large(path: Path) -> bool:
    size = 0
    for count, file in enumerate(_files_in(path), 1):
        size += file.stat().st_size if os.path.isfile(file) else 0
        if count > MAX_IGNORED_FILES or size > MAX_IGNORED_BYTES:
            return True
    return False


def _files_in(path: Path) -> Iterator[Path]:
    """As the copy would take them, links followed. Each folder counts too, so a cycle ends."""
    yield path
    for parent, folders, names in os.walk(path, followlinks=True):
        inner = (Path(parent, name) for name in folders)
        folders[:] = [f.name for f in inner if not is_tool_folder(f) and not is_build_folder(f)]
        yield from (Path(parent, name) for name in (*folders, *names))
