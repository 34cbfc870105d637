"""Errors that a user can act on: the subject, the cause and the next step."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ferrule_tools.text import plain


class ToolError(Exception):
    """The subject failed: a build, an audit, a test run or a target."""

    status = 1

    def __init__(self, message: str, fix: str = "", *, detail: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.detail = detail

    def __str__(self) -> str:
        return "\n".join(part for part in (self.message, self.detail, self.fix) if part)


class UsageError(ToolError):
    """Bad usage, or input that cannot be read."""

    status = 2


class BuildError(ToolError):
    """The project's own backend failed. `output` is all that it printed, and `probes` lists the
    calls of a compiler or of pkg-config that failed, whether or not it showed them."""

    def __init__(self, message: str, fix: str, *, detail: str, output: str, probes: str) -> None:
        super().__init__(message, fix, detail=detail)
        self.output = output
        self.probes = probes


DISK_FULL_FIX = "Free some space, or set XDG_CACHE_HOME to a folder on a larger disk."


def from_os_error(error: OSError) -> ToolError:
    """The same problem with a next step, which for a full disk is how to move the cache."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ToolError(f"The disk is full: {error}.", DISK_FULL_FIX)
    return ToolError(
        f"{error}.", "Check that path. To move the toolchain's own files, set XDG_CACHE_HOME."
    )


@contextmanager
def without_traceback() -> Iterator[None]:
    """Ends the program with the error's own words."""
    try:
        yield
    except (ToolError, OSError) as error:
        problem = from_os_error(error) if isinstance(error, OSError) else error
        sys.exit(f"error: {plain(str(problem), lines=True)}")
