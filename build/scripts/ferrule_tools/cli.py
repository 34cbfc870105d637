"""The `ferrule-tools` command."""

import argparse
import atexit
import gc
import importlib
import json
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from ferrule_tools.cache import own_list
from ferrule_tools.errors import ToolError, from_os_error
from ferrule_tools.text import plain

_COMMANDS = {
    "wheel": "build a project into a portable wheel",
    "release": "build and test an sdist and a wheel for each Python and CPU",
    "audit": "find what would stop wheels from loading",
    "doctor": "find why installed packages cannot load",
    "inject": "put wheels into another Python, or remove them",
    "matrix": "test a wheel on many versions of torch and Python",
    "run": "run a command in a project's build environment",
    "cache": "show the cache, prune it or set its limit",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command.

    Args:
        argv: Its arguments. The default is this process's.

    Returns:
        The exit status: 0 for success, 1 for a failure, 2 for bad usage, 130 for Ctrl-C.

    Raises:
        SystemExit: After `--help` or `--version`, and for arguments that cannot be parsed.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        # Imports make objects and no garbage. Looking through them, as they are made and again at
        # exit, would be a tenth of a short command's time.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    parser = argparse.ArgumentParser(
        prog="ferrule-tools", description="Linux wheels that load anywhere."
    )
    # Looked up only when asked for: importlib.metadata is slow to import.
    version = f"ferrule-tools {_version()}" if words and words[0].startswith("--v") else ""
    parser.add_argument("--version", action="version", version=version)
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        verb = verbs.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        # Only the chosen verb is imported: each has heavy dependencies of its own.
        if words[:1] == [name]:
            module = importlib.import_module(f"ferrule_tools.commands.{name}")
            verb.register("action", None, _Store)
            verb.add_argument("--json", action="store_true", help="print the result as JSON")
            module.add_arguments(verb)
            verb.set_defaults(run=module.run)
    args = parser.parse_args(words)
    if argv is None:
        # Steps run in process groups of their own, which only an exception in us cleans up.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
    try:
        status = _run(args)
        if args.verb != "cache" and own_list():
            from ferrule_tools.cache_upkeep import keep_within_limit

            keep_within_limit()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return status


class _Store(argparse.Action):
    """As argparse's own, but a second interpreter or CPU is refused, not preferred."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        before = getattr(namespace, self.dest)
        if self.dest in ("python", "arch") and before not in (self.default, values):
            parser.error(f"{option_string} is given twice, as {before} and {values}: give it once")
        setattr(namespace, self.dest, values)


def _version() -> str:
    from importlib import metadata

    from ferrule_tools.config import read_toml

    folder = Path(__file__).parent.parent
    if folder.parts[-2:] != ("build", "scripts"):
        return metadata.version("ferrule-tools")
    # In a checkout the toolchain runs without being installed.
    return str(read_toml(folder / "../../Cargo.toml")["workspace"]["package"]["version"])


def _run(args: argparse.Namespace) -> int:
    try:
        return int(args.run(args))
    except ToolError as error:
        return _report(error, args.json)
    except OSError as error:
        return _report(from_os_error(error), args.json)


def _report(error: ToolError, as_json: bool) -> int:
    print(f"error: {plain(str(error), lines=True)}", file=sys.stderr)
    if as_json:
        print(json.dumps({"ok": False, "error": error.message, "fix": error.fix}))
    return error.status
