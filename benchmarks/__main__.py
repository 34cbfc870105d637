"""`python -m benchmarks [SUBJECT...] [--write]`.

A subject is a module or package `bench_<subject>` here, with `run() -> Iterable[Row]`.
Its docstring is the method: a title line, then text, printed above its table.
"""

import argparse
import importlib
import os
import pkgutil
import platform
import re
from pathlib import Path

from benchmarks import chart
from benchmarks.harness import Row

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
HEAD = """\
| Case | Ferrule | Beside it (Ferrule's figure over that one) | Goal | |
|---|---|---|---|---|"""


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def line(row: Row) -> str:
    others = "; ".join(
        f"{name} {_number(value)}" + (f" ({_number(row.ferrule / value)}x)" if value else "")
        for name, value in row.others.items()
    )
    verdict = {True: "met", False: "**missed**", None: ""}[row.met]
    return f"| {row.case} | {_number(row.ferrule)} {row.unit} | {others} | {row.goal} | {verdict} |"


def _hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model[1] if model else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores of {cpu}, Python {platform.python_version()}"


def _measure(subject: str) -> str:
    module = importlib.import_module(f"benchmarks.bench_{subject}")
    title, _, method = (module.__doc__ or subject).strip().partition("\n")
    lines = [
        f"## {title.rstrip('.')}\n\n{method.strip()}\n",
        f"`ci/nox -s bench -- {subject}`, on {_hardware()}.\n",
        HEAD,
    ]
    print(*lines, sep="\n", flush=True)
    for row in module.run():
        lines.append(line(row))
        print(lines[-1], flush=True)
    return "\n".join(lines)


def _write(subject: str, section: str) -> None:
    start, end = f"<!-- {subject} -->", f"<!-- /{subject} -->"
    before, _, rest = PAGE.read_text().partition(start)
    after = rest.partition(end)[2] or "\n"
    PAGE.write_text(f"{before.rstrip()}\n\n{start}\n{section}\n{end}{after}")
    PAGE.with_suffix(".svg").write_text(chart.draw(PAGE.read_text()))


def main() -> None:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    subjects = [m.name.removeprefix("bench_") for m in modules if m.name.startswith("bench_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help=", ".join(subjects))
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    args = parser.parse_args()
    if unknown := sorted(set(args.subjects) - set(subjects)):
        parser.error(f"no benchmark of {', '.join(unknown)}; choose from {', '.join(subjects)}")
    for subject in args.subjects or subjects:
        section = _measure(subject)
        if args.write:
            _write(subject, section)
        print()


if __name__ == "__main__":
    main()
