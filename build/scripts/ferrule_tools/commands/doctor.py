"""`ferrule-tools doctor`."""

import argparse
import json
import shutil
import sys
from collections.abc import Iterator, Sequence

from ferrule_tools.audit.report import Finding, alike, counted
from ferrule_tools.doctor import Diagnosis, examine
from ferrule_tools.errors import UsageError
from ferrule_tools.inject.discovery import find_target
from ferrule_tools.inject.loading import as_python
from ferrule_tools.text import plain

_SHOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("packages", nargs="*", metavar="PACKAGE", help="examine only these")
    parser.add_argument(
        "--python",
        metavar="PY",
        help="the interpreter, or its prefix; default: python3",
    )
    parser.add_argument("--all", action="store_true", help="list optional files too")


def run(args: argparse.Namespace) -> int:
    name = args.python or shutil.which("python3") or "python3"
    try:
        python = as_python(find_target(name, None, ambient=True))
    except UsageError as error:  # its advice is about inject's options
        raise UsageError(error.message, "Name an interpreter, or its prefix.") from None
    if python is None:
        raise UsageError(
            f"{name} cannot run here, so the libraries that it would find are unknown.",
            "Run the doctor on the machine, or in the container, that it belongs to.",
        )
    diagnoses = examine(python, args.packages, dependencies=True)
    if args.json:
        print(json.dumps([diagnosis.to_json() for diagnosis in diagnoses], indent=2))
    else:
        lines = _lines(name, diagnoses, everything=args.all or bool(args.packages))
        encoding = sys.stdout.encoding or "utf-8"
        print("\n".join(map(plain, lines)).encode(encoding, "backslashreplace").decode(encoding))
    return int(not all(diagnosis.ok for diagnosis in diagnoses))


def _lines(name: str, diagnoses: Sequence[Diagnosis], everything: bool) -> Iterator[str]:
    for diagnosis in diagnoses:
        optional = diagnosis.optional if everything else ()
        if diagnosis.findings or optional:
            verdict = "may crash" if diagnosis.findings else "loads"
            package = " ".join(filter(None, (diagnosis.package, diagnosis.version)))
            yield f"{package}: {verdict if diagnosis.ok else 'its native code cannot load'}"
            yield from _findings(diagnosis.findings, "", everything)
            yield from _findings(optional, "optional: ", everything)
        yield from (f"note: {shadow}" for shadow in diagnosis.shadows)
    failed = sum(not diagnosis.ok for diagnosis in diagnoses)
    summary = f"{failed} cannot load, of" if failed else "ok,"
    summary += f" {counted(len(diagnoses), 'package')} examined"
    if risky := sum(diagnosis.ok and bool(diagnosis.findings) for diagnosis in diagnoses):
        summary += f"; {risky} may crash"
    if not everything and (spare := sum(len(diagnosis.optional) for diagnosis in diagnoses)):
        summary += f" (--all lists {counted(spare, 'optional file')} that would not load)"
    yield f"{name}: {summary}"


def _findings(findings: Sequence[Finding], label: str, everything: bool) -> Iterator[str]:
    files: dict[str, list[str]] = {}  # those with the same complaint share a line
    for finding in findings:
        files.setdefault(finding.message, []).append(finding.file)
    shown = list(files.items())[: None if everything else _SHOWN]
    for message, names in shown:
        yield f"  {label}{alike(names, _SHOWN)} {message}"
    if more := len(findings) - sum(len(names) for _, names in shown):
        yield f"  and {counted(more, 'more file')} (--all lists them)"
    for fix in dict.fromkeys(fix for finding in findings for fix in finding.fix.split("\n")):
        yield f"  fix: {fix}"
