"""Spells C++ symbols as they were written."""

import re
from collections.abc import Sequence

from ferrule_tools.audit.report import some

_STRING = re.compile(
    r"(std::(?:__\w+::)?)basic_string(_view)?<char, std::(?:__\w+::)?char_traits<char>"
    r"(?:, std::(?:__\w+::)?allocator<char>)? >"
)
# A name can refer back to its own parts, and so grow exponentially with these letters.
_MOST_REFERENCES = 32


def demangled(name: str) -> str:
    """As `c++filt` would print it, with short names for strings. Anything else stays as it is."""
    if not name.startswith("_Z") or name.count("S") + name.count("T") > _MOST_REFERENCES:
        return name
    # On import it looks for the machine's C++ library, which takes a subprocess.
    import cxxfilt  # type: ignore[import-untyped]

    try:
        return _STRING.sub(r"\1string\2", cxxfilt.demangle(name))
    except cxxfilt.Error:
        return name


def some_symbols(names: Sequence[str], limit: int) -> str:
    """As `some`, with C++ functions by name alone. A name may end in `@VERSION`."""
    parts = (name.partition("@") for name in names[:limit])
    short = [
        re.sub(r"(?<=\S)\(.*", "()", demangled(name)) + at + version for name, at, version in parts
    ]
    return some([*short, *names[limit:]], limit)
