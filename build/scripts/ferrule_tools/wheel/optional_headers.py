"""Makes `__has_include` leave a trace: the compiler says nothing when its answer is no."""

import re
from contextlib import suppress
from pathlib import Path

from ferrule_tools.libraries.names import package_for
from ferrule_tools.progress import Step, StepError
from ferrule_tools.wheel.snapshot import Snapshot
from ferrule_tools.wheel.workspace import Workspace

_SOURCE = re.compile(r"\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|hxx|inc|pyx|pxd|pxi)$")
_ASKED = re.compile(rb"""__has_include\s*\(\s*[<"]([\w./+-]+)[>"]\s*\)""")
_NOT_SHIPPED = re.compile(r"(^|/)(tests?|examples?|bench(marks?)?|docs?)/")


def probe_optional_headers(current: Step, space: Workspace) -> None:
    """Asks the build's compiler for each, so that a missing one is logged as a failed probe."""
    for header in _library_headers(space.job.project.snapshot):
        source = space.scratch / "optional_header.cc"
        source.write_text(f"#if !__has_include(<{header}>)\n#include <{header}>\n#endif\n")
        with suppress(StepError):
            space.run(current, ["sh", "-c", '$CXX $CPPFLAGS $CFLAGS $CXXFLAGS -E "$0"', source])


def _library_headers(snapshot: Snapshot) -> list[str]:
    """Those that the sources ask for, and that belong to a known library or to this machine."""
    asked = {
        header.decode()
        for name in snapshot.files
        if _SOURCE.search(name) and not _NOT_SHIPPED.search(name)
        if (path := snapshot.root / name).is_file()
        for header in _ASKED.findall(path.read_bytes())
    }
    return sorted(
        header
        for header in asked
        if package_for(header) or Path("/usr/include", header).is_file()
        if not any(f"/{name}".endswith(f"/{header}") for name in snapshot.files)
    )
