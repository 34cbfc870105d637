"""`python -m benchmarks [SUBJECT...] [--write]`.

A subject is a module or package `bench_<subject>` here, with `run() -> Iterable[Row]`.
Its docstring is the method: a title line, then text, printed above its table. The output has
each goal and whether it is met. `--write` keeps the figures, and rewrites the pages that show them.
"""

import argparse
import importlib
import os
import pkgutil
import platform
import re
import sys
from pathlib import Path

from benchmarks import page
from benchmarks.figures import Section, number, save, spread
from benchmarks.harness import Row

HEAD = """\
| Case | Ferrule | Beside it (Ferrule's figure over that one) | Goal | |
|---|---|---|---|---|"""


def _figure(figure: float) -> str:
    return number(figure) + (f" [{spread(figure)}]" if spread(figure) else "")


def line(row: Row) -> str:
    others = "; ".join(
        f"{name} {_figure(value)}" + (f" ({number(row.ferrule / value)}x)" if value else "")
        for name, value in row.others.items()
    )
    verdict = {True: "met", False: "**missed**", None: ""}[row.met]
    return f"| {row.case} | {_figure(row.ferrule)} {row.unit} | {others} | {row.goal} | {verdict} |"


def _hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model[1] if model else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores of {cpu}, Python {platform.python_version()}"


def _measure(subject: str) -> Section:
    module = importlib.import_module(f"benchmarks.bench_{subject}")
    title, _, method = (module.__doc__ or subject).strip().partition("\n")
    section = Section(subject, title.rstrip("."), method.strip(), _hardware(), [])
    print(f"## {section.title}\n\n{section.method}\n\nOn {section.hardware}.\n\n{HEAD}", flush=True)
    for row in module.run():
        section.rows.append(row)
        print(line(row), flush=True)
    return section


def main() -> None:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    subjects = [m.name.removeprefix("bench_") for m in modules if m.name.startswith("bench_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help=", ".join(subjects))
    parser.add_argument("--write", action="store_true", help="update the manual and the README")
    args = parser.parse_args()
    if unknown := sorted(set(args.subjects) - set(subjects)):
        parser.error(f"no benchmark of {', '.join(unknown)}; choose from {', '.join(subjects)}")
    for subject in args.subjects or subjects:
        section = _measure(subject)
        if args.write:
            save(section, page.ROOT / page.MEASURED)
        print()
    if args.write:
        try:
            page.write(page.ROOT)
        except page.PageError as error:
            sys.exit(f"The figures are kept. {error}")


if __name__ == "__main__":
    main()
