"""Reads the fields of METADATA, PKG-INFO and WHEEL.

The standard `email` parser would also read the description, which can be megabytes, and takes
longer to import than a small wheel takes to audit.
"""

from collections import defaultdict
from collections.abc import Iterable

Headers = defaultdict[str, list[str]]  # by name in lower case


def read_headers(lines: Iterable[str]) -> Headers:
    """Lines must end at newlines only: licence texts hold form feeds."""
    fields: list[list[str]] = []
    for line in (line.rstrip("\n") for line in lines):
        if not line:
            break
        if line[0] in " \t" and fields:
            fields[-1].append(line)
        else:
            fields.append([line])
    headers: Headers = defaultdict(list)
    for field in fields:
        name, _, value = "".join(field).partition(":")
        headers[name.lower()].append(value.strip())
    return headers
