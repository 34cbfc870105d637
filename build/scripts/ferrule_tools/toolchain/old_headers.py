"""Takes out of a new glibc's headers what an older glibc does not have.

zig has one set of headers for every glibc. A project that supplies its own `gettid`, or that asks
whether there is a `sys/random.h`, must see what the target's own headers would show it.
"""

import re
from collections.abc import Set
from pathlib import Path

from ferrule_tools.audit.policy import glibc_symbols
from ferrule_tools.toolchain.target import Target

# Each with the minor release of glibc that brought it.
_HEADERS = {
    "proc_service.h": 25,
    "sys/random.h": 25,
    "threads.h": 28,
    "sys/single_threaded.h": 32,
    "sys/platform/x86.h": 33,
    "sys/rseq.h": 35,
    "sys/pidfd.h": 36,
    "stdbit.h": 39,
}
# Flags of newer functions, by which projects tell that the function is there.
_MACROS = {"RWF_": 26, "MFD_": 27, "MLOCK_": 27, "PKEY_": 27, "RENAME_": 28, "CLOSE_RANGE_": 34}
_KERNEL_FOLDERS = ("linux", "asm", "asm-generic", "c++")
_DECLARATION = re.compile(r"(?m)^(?:__extension__ )?extern [\w\s*]+?\b([a-z]\w*) \([^;{}#]*;")


def prune_headers(include: Path, target: Target, linkable: Set[str]) -> None:
    """`linkable` holds the symbols of the target's libraries, static helpers included."""
    minor = target.glibc_release[1]
    newer = {n for n, since in glibc_symbols().items() if since > target.glibc_release} - linkable
    flags = "|".join(prefix for prefix, since in _MACROS.items() if since > minor)
    for name, since in _HEADERS.items():
        if since > minor:
            (include / name).unlink(missing_ok=True)
    for header in include.rglob("*.h"):
        if header.relative_to(include).parts[0] not in _KERNEL_FOLDERS:
            text = header.read_text("latin-1")
            text = _DECLARATION.sub(lambda found: "" if found[1] in newer else found[0], text)
            if flags:
                text = re.sub(rf"(?m)^# *define\s+((?:{flags})\w+)", r"# define __NEWER_\1", text)
            header.write_text(text, "latin-1")
