"""Takes each wheel through its cells, and then through the mixed job."""

import shlex
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ferrule_tools.audit import audit_wheel
from ferrule_tools.cache import file_digest
from ferrule_tools.config import read_toml
from ferrule_tools.errors import ToolError, from_os_error
from ferrule_tools.inject.package import Wheel
from ferrule_tools.matrix.cells import NONE, Cell
from ferrule_tools.matrix.environments import Environment, environment
from ferrule_tools.matrix.layout import find_layout
from ferrule_tools.matrix.pairing import Pair, pair_up
from ferrule_tools.matrix.suite import Result, Suite
from ferrule_tools.progress import say


@dataclass(frozen=True)
class Matrix:
    """The results of a run."""

    wheels: dict[str, str]  # each file name, with its SHA-256
    results: list[Result]
    notes: Sequence[str] = ()  # the default cells that were left out, and why

    @property
    def wheel(self) -> str:
        """The first wheel's file name."""
        return next(iter(self.wheels))

    @property
    def sha256(self) -> str:
        """The first wheel's hash."""
        return self.wheels[self.wheel]

    @property
    def ok(self) -> bool:
        """Whether every cell passed."""
        return all(result.ok for result in self.results)


def run_matrix(
    wheel: Path | Sequence[Path],
    tests: Path,
    cells: Sequence[Cell],
    *,
    requirements: Sequence[str] = (),
    arguments: Sequence[str] = (),
    timeout: float = 1800,
    discard: bool = False,
    after_each: Callable[[Matrix], None] = lambda _: None,
    project: Path | None = None,
    chosen: bool = True,
) -> Matrix:
    """Runs a pytest suite in every cell, whatever became of the others.

    Args:
        wheel: A wheel, or several of one project. Each is paired with the cells that it fits.
        tests: The suite's folder or file.
        cells: As `cells.select` gives them.
        requirements: More packages for the tests.
        arguments: More arguments for pytest.
        timeout: The most seconds for one cell's tests.
        discard: Whether to keep no environment in the cache.
        after_each: Gets the results so far, after each cell.
        project: The folder to copy and run pytest in; by default the nearest project's.
        chosen: Whether the user named the cells. If not, one that no wheel fits is left out
            instead of failing.

    Returns:
        A result for each pair of wheel and cell, and for the mixed job.

    Raises:
        UsageError: There are no such tests, or a wheel is unreadable, is for another CPU, or
            fits no cell. Nothing has run.

    Example:
        >>> run_matrix(Path("dist/pkg-1.0-py3-none-any.whl"), Path("tests"), select("2.10")).ok
        True
    """
    layout = find_layout(tests, project)
    given = [Wheel(path) for path in dict.fromkeys([wheel] if isinstance(wheel, Path) else wheel)]
    pairs, notes = pair_up(given, cells, chosen=chosen)
    with_torch = sorted(
        (pair for pair in pairs if pair.wheel and pair.cell.torch != NONE),
        key=lambda pair: pair.cell.release,
    )
    mixes = len({pair.cell.torch for pair in with_torch}) > 1
    ends = (with_torch[0], with_torch[-1]) if mixes else ()
    with tempfile.TemporaryDirectory(prefix="ferrule-matrix-") as scratch, ExitStack() as for_mixed:
        # Copies, so that a build during the run cannot change what the later cells get.
        copies = {each: Path(shutil.copy(each.path, scratch)) for each in given}
        matrix = Matrix({copy.name: file_digest(copy) for copy in copies.values()}, [], notes)
        say("\n".join([*(f"{name}\nsha256 {sha}" for name, sha in matrix.wheels.items()), *notes]))
        group = _group(layout.tests)
        kept: dict[Pair, tuple[Suite, Environment]] = {}
        for pair in pairs:
            result = Result(pair.name, pair.cell.origin, problem=pair.problem)
            with ExitStack() as for_cell:
                try:
                    if pair.wheel:
                        result.wheel = pair.wheel.path.name
                        wanted = [*group, "--", copies[pair.wheel], "pytest", *requirements]
                        made = environment(pair.cell, wanted, discard=discard)
                        env = for_cell.enter_context(made)
                        result.torch, result.python = env.torch, env.python
                        suite = Suite(layout, pair.wheel, arguments, timeout)
                        suite.run(env, result)
                        if not result.ok:
                            result.fix = _torch_misfit(
                                copies[pair.wheel], pair.cell, pair.wheel.path
                            )
                        if pair in ends:
                            kept[pair] = suite, env
                            for_mixed.enter_context(for_cell.pop_all())
                except (ToolError, OSError) as error:
                    failure = from_os_error(error) if isinstance(error, OSError) else error
                    result.problem, result.log = failure.message, str(failure)
                    result.fix = failure.fix
            _announce(result)
            matrix.results.append(result)
            after_each(matrix)
        if ends and any("mixed" in result.left_out for result in matrix.results):
            matrix.results.append(_mixed([kept[end] for end in ends if end in kept]))
            _announce(matrix.results[-1])
            after_each(matrix)
    return matrix


def _torch_misfit(wheel: Path, cell: Cell, given: Path) -> str:
    """Why the audit expects the wheel to fail beside this cell's torch; or nothing."""
    if cell.torch == NONE or not (needs := audit_wheel(wheel).torch):
        return ""
    if cell.torch in needs.cannot_load:
        command = shlex.join(["ferrule-tools", "audit", str(given)])  # `wheel` is a passing copy
        return f"The wheel cannot load on torch {cell.torch}: `{command}` says why."
    if needs.cuda_torch and cell.source != "pypi":
        return f"The wheel needs a CUDA build of torch, and this is a CPU one. Use pypi-{cell}."
    return ""


def _mixed(ends: Sequence[tuple[Suite, Environment]]) -> Result:
    if len(ends) < 2:
        return Result("mixed", problem="The oldest or the newest cell could not be made.")
    (suite, oldest), (_, newest) = ends
    result = Result(
        "mixed",
        torch=f"{oldest.torch} with {newest.torch}",
        python=f"{oldest.python} with {newest.python}",
        wheel=suite.wheel.path.name,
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
