"""`ferrule keygen`."""

from __future__ import annotations

import argparse
import os
import shlex

from ferrule._errors import FerruleValueError
from ferrule._keys import VARIABLE, new_key

_DEFAULT = "~/.config/ferrule/key"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", help=f"by default ${VARIABLE}, or else {_DEFAULT}")


def run(args: argparse.Namespace) -> int:
    path = os.path.abspath(os.path.expanduser(args.path or os.environ.get(VARIABLE) or _DEFAULT))
    if os.path.lexists(path):
        raise FerruleValueError(f"{path} exists, and is kept. Remove it first to replace the key.")
    try:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            print(new_key(), file=file)
    except OSError as error:
        raise FerruleValueError(f"Cannot write {path}: {error.strerror}.") from None
    print(f"export {VARIABLE}={shlex.quote(path)}")
    return 0
