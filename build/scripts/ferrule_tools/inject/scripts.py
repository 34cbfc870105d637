"""Points a wheel's `#!python` scripts at the target's interpreter."""

import io
import os
import re
import shlex
from typing import BinaryIO

from installer.destinations import SchemeDictionaryDestination
from installer.records import RecordEntry
from installer.utils import Scheme

_PLACEHOLDER = b"#!python"
_CODING = re.compile(rb"[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)")
_LONGEST_SHEBANG = 127  # before Linux 5.1


class Destination(SchemeDictionaryDestination):
    """installer's own drops a script's options, and writes a path with spaces as it is."""

    def write_file(
        self, scheme: Scheme, path: "str | os.PathLike[str]", stream: BinaryIO, is_executable: bool
    ) -> RecordEntry:
        """Writes one member of the wheel, with a script's first line made to work."""
        if scheme == "scripts":
            stream = io.BytesIO(with_interpreter(stream.read(), self.interpreter))
        return self.write_to_fs(scheme, os.fspath(path), stream, is_executable)


def with_interpreter(script: bytes, interpreter: str) -> bytes:
    """Replaces a first line of `#!python [OPTIONS]`. Any other script is returned as it is.

    Raises:
        ValueError: The interpreter's path has a line break, which no script can hold.
    """
    if not script.startswith(_PLACEHOLDER):
        return script
    first, _, body = script.partition(b"\n")
    words = [interpreter, *map(os.fsdecode, first.split()[1:])]
    direct = b"#!" + os.fsencode(" ".join(words))
    # The kernel ends the path at the first space, and passes all the rest as one argument.
    if len(direct.split()) == len(words) <= 2 and len(direct) < _LONGEST_SHEBANG:
        return direct + b"\n" + body
    if re.search("[\r\n]", interpreter):
        raise ValueError("its scripts cannot name an interpreter whose path has a line break")
    # After a form feed, `#` starts a comment for Python and not for sh. The usual trick, a string
    # that sh runs, would replace the script's docstring and break its `__future__` imports.
    launch = os.fsencode(f'\f# 2>/dev/null; exec {shlex.join(words)} "$0" "$@"')
    if coding := _CODING.match(body):  # Python looks for this on the first two lines only
        launch += b" # coding: " + coding[1]
    return b"#!/bin/sh\n" + launch + b"\n" + body
