"""`ferrule-tools doctor`."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence

from ferrule_tools.audit.report import Finding, counted
from ferrule_tools.doctor import Diagnosis, examine
from ferrule_tools.errors import UsageError
from ferrule_tools.inject.discovery import find_target
from ferrule_tools.inject.loading import as_python
from ferrule_tools.text import plain

_SHOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("packages", nargs="*", metavar="PACKAGE", help="examine only these")
    parser.add_argument(
        "--python", required=True, metavar="PY", help="the interpreter, or its prefix"
    )
    parser.add_argument("--all", action="store_true", help="list every file, optional ones too")


def run(args: argparse.Namespace) -> int:
    python = as_python(find_target(args.python, None))
    if python is None:
        raise UsageError(
            f"{args.python} cannot run here, so the libraries that it would find are unknown.",
            "Run the doctor on the machine, or in the container, that it belongs to.",
        )
    diagnoses = examine(python, args.packages)
    if args.json:
        print(json.dumps([diagnosis.to_json() for diagnosis in diagnoses], indent=2))
    else:
        lines = _lines(args.python, diagnoses, everything=args.all or bool(args.packages))
        encoding = sys.stdout.encoding or "utf-8"
        print("\n".join(map(plain, lines)).encode(encoding, "backslashreplace").decode(encoding))
    return int(not all(diagnosis.ok for diagnosis in diagnoses))


def _lines(name: str, diagnoses: Sequence[Diagnosis], everything: bool) -> Iterator[str]:
    for diagnosis in diagnoses:
        findings = diagnosis.findings if everything else diagnosis.findings[:_SHOWN]
        optional = diagnosis.optional if everything else ()
        if findings or optional:
            verdict = (
                "its native code cannot load"
                if not diagnosis.ok
                else "may crash"
                if findings
                else "loads"
            )
            yield f"{' '.join(filter(None, (diagnosis.package, diagnosis.version)))}: {verdict}"
            yield from _findings(findings, "", len(diagnosis.findings) - len(findings))
            yield from _findings(optional, "optional: ", 0)
    examined = counted(len(diagnoses), "package")
    failed = sum(not diagnosis.ok for diagnosis in diagnoses)
    summary = (f"{failed} cannot load, of" if failed else "ok,") + f" {examined} examined"
    if not everything and (spare := sum(len(diagnosis.optional) for diagnosis in diagnoses)):
        summary += f" (--all lists {counted(spare, 'optional file')} that would not load)"
    yield f"{name}: {summary}"


def _findings(findings: Sequence[Finding], label: str, more: int) -> Iterator[str]:
    for finding in findings:
        yield f"  {label}{finding.file} {finding.message}"
    if more:
        yield f"  and {counted(more, 'more file')} (--all lists them)"
    for fix in dict.fromkeys(finding.fix for finding in findings):
        yield f"  fix: {fix}"
