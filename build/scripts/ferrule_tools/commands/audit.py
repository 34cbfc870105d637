"""`ferrule-tools audit`."""

import argparse
import json
import sys
from pathlib import Path

from ferrule_tools.audit import audit_wheel, render, render_markdown
from ferrule_tools.audit.engine import check_allowances
from ferrule_tools.config import Config, load_config
from ferrule_tools.errors import UsageError
from ferrule_tools.text import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the wheels, and the options of the audit and its output."""
    parser.add_argument("wheels", nargs="+", type=Path, metavar="WHEEL")
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")
    parser.add_argument(
        "--config", type=Path, metavar="PYPROJECT", help="take `allow` from its [tool.ferrule]"
    )
    parser.add_argument("--all", action="store_true", help="list every file, not the first few")
    parser.add_argument("--markdown", action="store_true", help="print the result as Markdown")


def run(args: argparse.Namespace) -> int:
    """Prints each wheel's audit, and returns the exit status.

    Raises:
        UsageError: The options or the configuration are wrong.
    """
    if args.json and args.markdown:
        raise UsageError("--json and --markdown were both given.", "Choose one.")
    config = load_config(args.config) if args.config else Config()
    check_allowances(config.allow)
    if args.config and config == Config():
        print(plain(f"note: {args.config} sets nothing in [tool.ferrule]"), file=sys.stderr)
    show = render_markdown if args.markdown else render
    results, status = [], 0
    for path in args.wheels:
        try:
            report = audit_wheel(path, allow=config.allow, strict=args.strict or config.strict)
        except UsageError as error:  # the other wheels still get their reports
            print(f"error: {plain(error.message)}\n{error.fix}", file=sys.stderr)
            fault = {"error": error.message, "fix": error.fix}
            results.append({"wheel": path.name, "ok": False, "findings": [], **fault})
            status = error.status
            continue
        if not args.json:
            text = "\n" * bool(results) + show(report, everything=args.all)
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
        results.append(report.to_json())
        status = max(status, int(not report.ok))
    if args.json:
        print(json.dumps(results, indent=2))
    return status
