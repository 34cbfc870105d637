"""`python -m ci.gpu WHEEL`: all that needs a GPU, against a built wheel, with a report.

It installs and downloads nothing. The Python that runs it needs a CUDA build of torch, cloudpickle,
pytest, pytest-timeout and hypothesis.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
#: Seconds for the whole run, which leaves time to write the report within eight minutes.
LIMIT = 465


@dataclass
class Step:
    title: str
    arguments: list[str]
    #: The most seconds that it may take, so that the steps after it still run.
    limit: float
    #: Why it failed, if it did.
    fault: str = ""
    seconds: float = 0
    output: str = ""

    def run(self, environ: dict[str, str], log: Path, deadline: float) -> None:
        start = time.monotonic()
        with log.open("wb") as file:
            process = subprocess.Popen(
                [sys.executable, *self.arguments],
                cwd=ROOT,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                if status := process.wait(min(self.limit, deadline - start)):
                    self.fault = f"exit status {status}"
            except subprocess.TimeoutExpired:
                self.fault = "out of time"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
        self.seconds, self.output = time.monotonic() - start, log.read_text(errors="replace")


def _steps(folder: Path, mebibytes: int) -> list[Step]:
    files = sorted(ROOT.glob("tests/runtime/**/test_*.py"))
    marked = [str(file) for file in files if "mark.gpu" in file.read_text()]
    pytest = ["-m", "pytest", "-m", "gpu", "-v", "--tb=short", "--timeout=120"]
    pytest += ["-p", "no:cacheprovider", f"--junitxml={folder / 'tests.xml'}"]
    return [
        Step("check", ["-m", "ferrule", "check", "--here", f"--size={mebibytes}MiB"], 90),
        Step("tests", [*pytest, *marked], 300),
        Step("benchmarks", ["-m", "benchmarks.gpu", str(mebibytes)], 120),
    ]


def _outcomes(junit: Path) -> Counter[str]:
    kinds = ("failure", "error", "skipped")
    cases = ElementTree.parse(junit).iter("testcase") if junit.exists() else ()
    return Counter(
        next((part.tag for part in case if part.tag in kinds), "passed") for case in cases
    )


def _report(wheel: Path, steps: list[Step], outcomes: Counter[str]) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items()))
    lines = [f"# GPU report for {wheel.name}\n", "| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {step.title} | {step.fault or 'ok'} | {step.seconds:.0f} |" for step in steps]
    lines.append(f"\nTests: {counts or 'none ran'}.")
    for step in steps:
        # Indented, since the output may hold a fence of its own.
        lines += [f"\n## {step.title}\n", *(f"    {line}" for line in step.output.splitlines())]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.gpu", description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path("dist/gpu"), metavar="FOLDER")
    parser.add_argument("--mebibytes", type=int, default=256, help="of each measured transfer")
    args = parser.parse_args()
    if not zipfile.is_zipfile(args.wheel):
        parser.error(f"{args.wheel} is not a wheel. Build one with `ci/nox -s wheel`.")
    deadline, folder = time.monotonic() + LIMIT, args.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tests.xml").unlink(missing_ok=True)
    _, tests, _ = steps = _steps(folder, args.mebibytes)
    with tempfile.TemporaryDirectory() as site, zipfile.ZipFile(args.wheel) as wheel:
        wheel.extractall(site)
        path = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        environ = {**os.environ, "PYTHONPATH": path, "NCCL_SOCKET_IFNAME": "lo"}
        for step in steps:
            step.run(environ, folder / f"{step.title}.log", deadline)
            print(f"{step.title}: {step.fault or 'ran'} after {step.seconds:.0f} s", flush=True)
    outcomes = _outcomes(folder / "tests.xml")
    if not (tests.fault or outcomes["passed"]):
        tests.fault = "every test was skipped"
    (folder / "report.md").write_text(_report(args.wheel, steps, outcomes))
    faults = [f"{step.title} ({step.fault})" for step in steps if step.fault]
    print(f"FAILED: {', '.join(faults)}." if faults else "ok.", "See", folder / "report.md")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
