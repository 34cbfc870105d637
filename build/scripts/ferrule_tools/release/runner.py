"""Builds the sdist, takes it through every cell, and delivers what passed."""

import platform
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ferrule_tools.errors import BuildError, ToolError, UsageError, from_os_error
from ferrule_tools.inject.package import Wheel
from ferrule_tools.matrix.pairing import runs_on
from ferrule_tools.progress import say
from ferrule_tools.release.omissions import explain_omission, lost_through_sdist
from ferrule_tools.release.plan import Cell, Plan, Request, plan_release, read_requires_python
from ferrule_tools.release.testing import run_tests
from ferrule_tools.release.unsupported import Note
from ferrule_tools.wheel import debug_files
from ferrule_tools.wheel.pipeline import build, deliver
from ferrule_tools.wheel.project import load_project
from ferrule_tools.wheel.result import Built
from ferrule_tools.wheel.sdist import build_release_sdist
from ferrule_tools.wheel.variables import passed


@dataclass
class Outcome:
    """What became of one cell.

    Attributes:
        cell: The Python and CPU.
        built: Its wheel's build, which cells that one abi3 wheel serves have in common.
        reused: Whether an earlier cell built that wheel.
        tests: A few words on the tests that ran.
        error: Why the build or the tests failed.
        delivered: The wheel in the output folder. None if it failed in this cell or another.
        seconds: The time of its build and tests.
    """

    cell: Cell
    built: Built | None = None
    reused: bool = False
    tests: str = ""
    error: ToolError | None = None
    delivered: Path | None = None
    seconds: float = 0


@dataclass
class Release:
    """The result of a release. `files` holds the sdist and the wheels that were delivered."""

    outcomes: list[Outcome]
    notes: list[Note]
    sdist: Path | None = None
    files: list[Path] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether every cell's wheel was delivered."""
        return all(outcome.delivered for outcome in self.outcomes)


def release(request: Request, out: Path) -> Release:
    """Builds an sdist, and from it a tested wheel for each Python and CPU.

    Every cell runs, whatever became of the others. Nothing is written to `out` before the last
    one has ended, and then only the wheels that passed in each of their cells, with the sdist.

    Args:
        request: The project and the user's choices.
        out: The folder for the files.

    Returns:
        Each cell's outcome. A failed cell raises nothing: see `Release.ok`.

    Raises:
        UsageError: The request or the project's configuration is wrong.
        ToolError: The sdist could not be built.

    Example:
        release(Request(Path("."), pythons=["3.12"], arches=["x86_64"]), Path("dist")).ok
    """
    existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise UsageError(f"{existing} is not a folder.", "Give -o the folder for the release.")
    first = plan_release(request).cells[0]
    with tempfile.TemporaryDirectory(prefix="ferrule-release-") as name:
        stage, sdist = Path(name), request.project
        if sdist.is_dir():
            sdist = build_release_sdist(
                sdist, stage, replace(request.options, python=first.python, arch=platform.machine())
            )
        metadata = load_project(sdist).folder / "PKG-INFO"
        plan = plan_release(request, read_requires_python(metadata) if metadata.exists() else None)
        for note in plan.notes:
            say(f"note: {note}")
        result = Release([], plan.notes)
        for number, cell in enumerate(plan.cells, 1):
            say(f"\n== {cell} ({number} of {len(plan.cells)})")
            outcome, start = Outcome(cell), time.monotonic()
            try:
                _build(outcome, result.outcomes, request, sdist, stage / str(cell))
                _test(outcome, plan, request.timeout)
            except (ToolError, OSError) as error:
                outcome.error = from_os_error(error) if isinstance(error, OSError) else error
                if isinstance(error, BuildError):
                    said = error.output + error.probes
                    if fix := explain_omission(said, request.project, sdist, request.options):
                        error.fix = fix
                say(f"error: {outcome.error}")
            outcome.seconds = time.monotonic() - start
            result.outcomes.append(outcome)
        _deliver(result, sdist, out)
    return result


def _build(
    outcome: Outcome, earlier: Sequence[Outcome], request: Request, sdist: Path, folder: Path
) -> None:
    cell = outcome.cell
    for other in earlier:
        # A pure wheel is never reused: it may only mean that one Python gets no extension.
        wheel = other.built.wheel if other.built and other.cell.arch == cell.arch else None
        if wheel and not wheel.name.endswith("-any.whl") and runs_on(Wheel(wheel), cell.python):
            say(f"> {wheel.name} serves this Python too")
            outcome.built, outcome.reused = other.built, True
            return
    built = build(sdist, folder, cell.options, preparation=cell.preparation)
    if not runs_on(Wheel(built.wheel), cell.python):
        raise ToolError(
            f"The build gave {built.wheel.name}, which Python {cell.python} cannot install.",
            "Raise `requires-python`, or leave that Python out with `skip` or --python.",
        )
    # What the sdist lacks is the same for every cell, so only the first wheel is compared.
    if first := next((other.built for other in earlier if other.built), None):
        lost = tuple(loss for loss in first.losses if loss.rule == "sdist")
    else:
        lost = lost_through_sdist(request, cell, sdist, built.wheel)
    outcome.built = replace(built, losses=(*built.losses, *lost))


def _test(outcome: Outcome, plan: Plan, timeout: float) -> None:
    cell = outcome.cell
    assert outcome.built
    if cell.tests.skipped:
        outcome.tests = str(cell.tests)
        return
    outcome.tests = run_tests(
        cell.tests,
        plan.project,
        outcome.built.wheel,
        cell.python,
        cell.arch,
        variables=passed(plan.project.config.updated(cell.options)),
        timeout=timeout,
    )


def _deliver(result: Release, sdist: Path, out: Path) -> None:
    failed = {each.built.wheel.name for each in result.outcomes if each.built and each.error}
    delivered: dict[str, Path] = {}
    for outcome in result.outcomes:
        if outcome.built and (name := outcome.built.wheel.name) not in failed:
            if name not in delivered:
                delivered[name] = deliver(outcome.built.wheel, out)
                result.files.append(delivered[name])
                if (debug := debug_files.folder_of(outcome.built.wheel)).is_dir():
                    shutil.copytree(debug, debug_files.folder_of(out / name), dirs_exist_ok=True)
            outcome.delivered = delivered[name]
    if delivered:
        result.sdist = deliver(sdist, out)
        result.files.insert(0, result.sdist)
    present = [*out.glob("*.whl"), *out.glob("*.tar.gz")]
    if older := sorted(path.name for path in present if path not in result.files):
        message = f"also holds files that are not of this release: {', '.join(older)}."
        result.notes.append(Note(str(out), message, "Remove them before you upload the folder."))
