"""`python -m ci.memcheck [PYTHON_ARGS]`: runs Python under valgrind, by default on `workout`.

A report counts if the extension module is on one of its stacks: CPython and the loader have
reports of their own. Python's other processes run under valgrind too.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from ci.labs import require


def _is_harmless(what: str, functions: list[str]) -> bool:
    # pyo3 never frees the tables of a class.
    if "definitely lost" in what and "PyModule_ExecDef" in functions:
        return True
    # rustix passes a null signal mask and no size, which the kernel reads only with a mask.
    if what.startswith("Syscall param epoll_pwait(sigsetsize) contains uninitialised"):
        return True
    # `is_writable` has the kernel add 0 to an aligned word, which can be wider than the object.
    return what.startswith("Syscall param futex(futex2) points to unaddressable")


def reports(log: str) -> list[str]:
    """Each error is parsed by itself, since a killed process leaves its log unfinished."""
    found = []
    for part in log.split("</error>")[:-1]:
        error = ElementTree.fromstring(f"<error>{part.rpartition('<error>')[2]}</error>")
        what = error.findtext("what") or error.findtext("xwhat/text") or ""
        functions = [f.findtext("fn") or f.findtext("obj") or "?" for f in error.iter("frame")]
        ours = any("ferrule/_native" in (obj.text or "") for obj in error.iter("obj"))
        if ours and not _is_harmless(what, functions):
            found.append("\n  ".join([what, *functions]))
    return found


def main(arguments: list[str]) -> int:
    with tempfile.TemporaryDirectory(prefix="memcheck-") as folder:
        command = [
            require("valgrind", "valgrind"),
            *("--trace-children=yes", "--child-silent-after-fork=yes", "--fair-sched=yes"),
            *("--leak-check=full", "--show-leak-kinds=definite", "--num-callers=24"),
            *("--xml=yes", f"--xml-file={folder}/%p.xml"),
            *(sys.executable, *(arguments or ["-m", "ci.memcheck.workout"])),
        ]
        status = subprocess.run(command, env={**os.environ, "PYTHONMALLOC": "malloc"}).returncode
        logs = [path.read_text(errors="replace") for path in Path(folder).iterdir()]
    found = sorted({report for log in logs for report in reports(log)})
    print(*found, f"memcheck: {len(found)} reports from {len(logs)} processes", sep="\n\n")
    return int(bool(status or found or not logs))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
