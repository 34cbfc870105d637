"""The `ferrule` command."""

from __future__ import annotations

import argparse
import importlib
import os
import sys

from ferrule import FerruleError, __version__

# Each module has `add_arguments(parser)` and `run(args) -> int`, and is imported only if chosen.
COMMANDS = {
    "check": ("ferrule._check", "move verified bytes over each backend, and report the paths"),
    "info": ("ferrule._info", "report what is linked in, and what this machine offers"),
    "ps": ("ferrule._commands.ps", "list your jobs on this host"),
    "status": ("ferrule._commands.status", "show what every proc and actor of a job is doing"),
    "logs": ("ferrule._commands.logs", "show the output of a job's procs"),
    "debug": ("ferrule._commands.debug", "attach to an actor that is waiting in breakpoint()"),
    "trace": ("ferrule._commands.trace", "write a running job's timeline so far"),
    "keygen": ("ferrule.alloc._launchers._keygen", "make a key file, for workers and for torchrun"),
    "worker": ("ferrule.alloc._launchers._worker", "offer this host to clients that hold the key"),
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="ferrule")
    parser.add_argument("--version", action="version", version=f"ferrule {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            module = importlib.import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except FerruleError as error:
        print(f"ferrule: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # As in `ferrule logs | head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
