"""Runs the tests in one environment, and judges the run."""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ferrule_tools.inject.package import Wheel
from ferrule_tools.matrix.environments import PLUGIN, Environment
from ferrule_tools.matrix.layout import Layout
from ferrule_tools.progress import StepError, step

LEAVE_OUT = ("gpu", "lab", "slow")


@dataclass
class Result:
    """What became of one wheel's tests in one cell."""

    cell: str
    origin: str = ""
    torch: str | None = None
    python: str | None = None
    passed: int = 0
    failures: list[str] = field(default_factory=list)
    skips: dict[str, int] = field(default_factory=dict)  # by reason
    left_out: dict[str, int] = field(default_factory=dict)  # by marker
    seconds: float = 0
    problem: str = ""  # why it fails, apart from its tests
    junit: bytes = b""
    log: str = ""
    wheel: str = ""
    fix: str = ""  # what to do about its failure, where that is known

    @property
    def skipped(self) -> int:
        """The number of tests skipped, for any reason."""
        return sum(self.skips.values())

    @property
    def ok(self) -> bool:
        """Whether the suite ran and no test failed."""
        return not (self.problem or self.failures)


@dataclass(frozen=True)
class Suite:
    """A project's tests, and how to run them on one wheel."""

    layout: Layout
    wheel: Wheel  # its modules must not come from a source tree
    arguments: Sequence[str]
    timeout: float

    def run(self, env: Environment, result: Result, mixed: Mapping[str, str] | None = None) -> None:
        """Fills in `result`. With the variables of `mixed`, runs the tests so marked instead."""
        with tempfile.TemporaryDirectory(prefix="ferrule-matrix-") as scratch:
            summary, junit = Path(scratch, "summary.json"), Path(scratch, "junit.xml")
            orders = {
                "summary": str(summary),
                "leave_out": LEAVE_OUT,
                "mixed": bool(mixed),
                "modules": self.wheel.modules,
            }
            copy = self.layout.copy_to(Path(scratch, "project"))
            tests = copy.prepare_for(self.wheel)
            command: list[str | Path] = [env.executable, "-m", "pytest", *tests, "-q"]
            command += ["-p", PLUGIN, "-p", "no:cacheprovider", f"--junitxml={junit}"]
            # The end of the output is shown on a failure, and a list of skips would fill it.
            command += ["-rfE", "--continue-on-collection-errors"]
            command += [
                word.replace(str(self.layout.tests), str(copy.tests)) for word in self.arguments
            ]
            variables = {**env.variables(), **(mixed or {})}
            variables["FERRULE_MATRIX_ORDERS"] = json.dumps(orders)
            start, ending = time.monotonic(), ""
            with step(f"test on {result.cell}") as testing:
                try:
                    result.log = testing.run(
                        command, env=variables, cwd=copy.folder, timeout=self.timeout
                    )
                except StepError as error:
                    result.log, ending = error.output, error.message
            result.seconds = time.monotonic() - start
            if not summary.exists():
                result.problem = ending or "pytest ended without a result."
                return
            result.junit = junit.read_bytes() if junit.exists() else b""
            facts = json.loads(summary.read_text())
        result.passed = Counter(facts["outcomes"].values())["passed"]
        result.failures = [test for test, end in facts["outcomes"].items() if end == "failed"]
        result.skips, result.left_out = facts["skips"], facts["left_out"]
        result.problem = _problem(result, facts["strays"], ending)


def _problem(result: Result, strays: Sequence[str], ending: str) -> str:
    if strays:
        return f"The tests imported {strays[0]}, not the wheel. Keep the sources off sys.path."
    if "" in result.skips:
        return "A test was skipped with no reason. Name the feature that it lacks."
    if not (result.passed or result.failures):
        return "No test ran."
    return "" if result.failures else ending  # such as a crash at exit
