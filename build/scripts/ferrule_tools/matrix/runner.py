"""Takes one wheel through every cell, and then through the mixed job."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ferrule_tools.cache import file_digest
from ferrule_tools.config import read_toml
from ferrule_tools.errors import ToolError, UsageError, from_os_error
from ferrule_tools.inject.package import Wheel
from ferrule_tools.matrix.cells import NONE, Cell
from ferrule_tools.matrix.environments import Environment, environment
from ferrule_tools.matrix.suite import Result, Suite
from ferrule_tools.progress import say


@dataclass(frozen=True)
class Matrix:
    wheel: str
    sha256: str
    results: list[Result]

    @property
    def ok(self) -> bool:
        return all(result.ok for result in self.results)


def run_matrix(
    wheel: Path,
    tests: Path,
    cells: Sequence[Cell],
    *,
    requirements: Sequence[str] = (),
    arguments: Sequence[str] = (),
    timeout: float = 1800,
    discard: bool = False,
    after_each: Callable[[Matrix], None] = lambda _: None,
) -> Matrix:
    """Every cell runs, whatever became of the others. `after_each` gets the results so far."""
    if not tests.exists():
        raise UsageError(f"There are no tests at {tests}.", "Check --tests.")
    suite = Suite(tests.absolute(), Wheel(wheel).modules, arguments, timeout)
    with_torch = sorted((c for c in cells if c.torch != NONE), key=lambda cell: cell.release)
    ends = (with_torch[0], with_torch[-1]) if len({c.torch for c in with_torch}) > 1 else ()
    with tempfile.TemporaryDirectory(prefix="ferrule-matrix-") as scratch, ExitStack() as for_mixed:
        # A copy, so that a build during the run cannot change what the later cells get.
        copy = Path(shutil.copy(wheel, scratch))
        matrix = Matrix(wheel.name, file_digest(copy), [])
        say(f"{matrix.wheel}\nsha256 {matrix.sha256}")
        wanted = [*_group(suite.tests), "--", copy, "pytest", *requirements]
        kept: dict[Cell, Environment] = {}
        for cell in cells:
            result = Result(str(cell), cell.origin)
            with ExitStack() as for_cell:
                try:
                    env = for_cell.enter_context(environment(cell, wanted, discard=discard))
                    result.torch, result.python = env.torch, env.python
                    suite.run(env, result)
                    if cell in ends:
                        kept[cell] = env
                        for_mixed.enter_context(for_cell.pop_all())
                except (ToolError, OSError) as error:
                    failure = from_os_error(error) if isinstance(error, OSError) else error
                    result.problem, result.log = failure.message, str(failure)
            _announce(result)
            matrix.results.append(result)
            after_each(matrix)
        if ends and any("mixed" in result.left_out for result in matrix.results):
            matrix.results.append(_mixed(suite, kept.get(ends[0]), kept.get(ends[1])))
            _announce(matrix.results[-1])
            after_each(matrix)
    return matrix


def _mixed(suite: Suite, oldest: Environment | None, newest: Environment | None) -> Result:
    if oldest is None or newest is None:
        return Result("mixed", problem="The oldest or the newest cell could not be made.")
    result = Result(
        "mixed",
        torch=f"{oldest.torch} with {newest.torch}",
        python=f"{oldest.python} with {newest.python}",
    )
    suite.run(oldest, result, {"MATRIX_NEWEST_PYTHON": str(newest.executable)})
    return result


def _group(tests: Path) -> list[str | Path]:
    """The `matrix` dependency group of the project that the tests belong to, if it has one."""
    for folder in (tests, *tests.parents):
        if (pyproject := folder / "pyproject.toml").is_file():
            listed = "matrix" in read_toml(pyproject).get("dependency-groups", {})
            return [f"--group={pyproject}:matrix"] if listed else []
    return []


def _announce(result: Result) -> None:
    left_out = ", ".join(f"{count} {marker}" for marker, count in sorted(result.left_out.items()))
    say(
        f"  {result.cell}: {result.passed} passed, {len(result.failures)} failed, "
        f"{result.skipped} skipped; left out: {left_out or 'none'}"
    )
    if not result.ok:
        say("\n".join(f"  | {line[:400]}" for line in result.log.splitlines()[-20:]))
