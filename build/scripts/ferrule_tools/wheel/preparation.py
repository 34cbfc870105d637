"""What cibuildwheel's configuration asks for before a build: variables, then shell commands."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ferrule_tools.options import Settings
from ferrule_tools.progress import Step
from ferrule_tools.venvs import make_venv
from ferrule_tools.wheel import shell
from ferrule_tools.wheel.snapshot import Snapshot


@dataclass(frozen=True)
class Preparation:
    """Runs in the build's copy of the project, with the build's compilers.

    Attributes:
        assignments: For the shell, such as `CFLAGS="$CFLAGS -O3"`.
        commands: For the shell, in order, by their key in `[tool.cibuildwheel]`.
        checkout: The user's own files. The commands see those that the sdist lacks, such as their
            own scripts; the backend does not.
        origin: The folder that the sdist was made from, which holds the smoke test.
    """

    assignments: str = ""
    commands: Mapping[str, str] = field(default_factory=dict)
    checkout: Snapshot | None = None
    origin: Path | None = None

    @property
    def cache_key(self) -> list[object]:
        """All that may shape the wheel."""
        return [self.assignments, dict(self.commands), self.checkout and self.checkout.digest]

    def fill_in(self, settings: Settings, folder: Path) -> Settings:
        """The backend's settings, with `folder` for `{project}` and `{package}`."""

        def filled(text: str) -> str:
            return shell.fill_in(text, _places(folder), quoted=False)

        return {
            k: filled(v) if isinstance(v, str) else [*map(filled, v)] for k, v in settings.items()
        }

    def run(
        self, current: Step, folder: Path, scratch: Path, python: Path, variables: Mapping[str, str]
    ) -> dict[str, str]:
        """Evaluates the assignments, and runs the commands.

        Args:
            current: The step whose log gets their output.
            folder: The build's copy of the project.
            scratch: A folder that lasts as long as the build.
            python: The build's interpreter. The commands get a new environment of it, with pip.
            variables: The build's.

        Returns:
            The variables to add to the build's, as `--env` would give them.

        Raises:
            StepError: An assignment or a command failed.
        """
        if not (self.assignments or self.commands):
            return {}
        venv = scratch / "before-build"
        tools = make_venv(current, venv, python, ["pip"] if self.commands else []).parent
        start = {**variables, "PATH": shell.searched_first(tools, variables["PATH"])}
        with self._checkout_lent(folder):
            after = shell.assigned(current, self.assignments, start, folder)
            # The portable compilers stay ahead of any folder that an assignment puts first.
            env = {**after, "PATH": f"{start['PATH']}{os.pathsep}{after['PATH']}"}
            env["VIRTUAL_ENV"] = str(venv)
            for key, command in self.commands.items():
                filled = shell.fill_in(command, _places(folder), quoted=True)
                shell.run_hook(current, key, filled, env, folder, scratch)
        added = {name: value for name, value in after.items() if start.get(name) != value}
        for name, value in added.items():
            if name.endswith(("PATH", "FLAGS", "_ARGS")):  # the build adds these to its own
                added[name] = value.replace(start.get(name, ""), "", 1).strip(" :")
        # Programs that a command installed with pip stay on the PATH.
        added["PATH"] = os.pathsep.join(filter(None, [added.get("PATH"), str(tools)]))
        return added

    @contextmanager
    def _checkout_lent(self, folder: Path) -> Iterator[None]:
        lent: dict[Path, int] = {}
        for name in self.checkout.files if self.checkout else ():
            assert self.checkout
            source, path = self.checkout.root / name, folder / name
            if source.is_file() and not os.path.lexists(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                lent[path] = Path(shutil.copy2(source, path)).stat().st_mtime_ns
        yield
        for path, written in lent.items():
            with suppress(OSError):  # a command removed the file, or its folder is not empty
                if path.stat().st_mtime_ns == written:
                    path.unlink()
                    os.removedirs(path.parent)


def _places(folder: Path) -> dict[str, Path]:
    return {"project": folder, "package": folder}
