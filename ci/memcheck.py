"""`python -m ci.memcheck [PYTEST_ARGS]`: tests of the native code, under valgrind's memcheck.

A report counts if the extension module is on one of its stacks: CPython and the loader have
reports of their own. The tests' other processes run under valgrind too.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from ci.labs import require

_BUFFER = "tests/runtime/buffer"
TESTS = [
    f"{_BUFFER}/test_backend_transfers.py",
    f"{_BUFFER}/test_backend_invariants.py",
    f"{_BUFFER}/test_tcp_backend.py::test_the_owner_checks_every_request",
    f"{_BUFFER}/test_tcp_backend.py::test_a_severed_connection_is_not_a_lost_owner",
    f"{_BUFFER}/test_tcp_backend.py::test_a_cpp_exception_in_libzmq_becomes_a_python_exception",
]


def reports(log: str) -> list[str]:
    """Each error is parsed by itself, since a killed process leaves its log unfinished."""
    found = []
    for part in log.split("</error>")[:-1]:
        error = ElementTree.fromstring(f"<error>{part.rpartition('<error>')[2]}</error>")
        if any("ferrule/_native" in (obj.text or "") for obj in error.iter("obj")):
            lines = [error.findtext("what") or error.findtext("xwhat/text") or ""]
            lines += [f"  {f.findtext('fn') or f.findtext('obj')}" for f in error.iter("frame")]
            found.append("\n".join(lines))
    return found


def main(arguments: list[str]) -> int:
    environ = {
        "FERRULE_TEST_BACKENDS": "local,tcp,curve",
        "FERRULE_TEST_SCALE": "small",
        **os.environ,
        "PYTHONMALLOC": "malloc",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    with tempfile.TemporaryDirectory(prefix="memcheck-") as folder:
        command = [
            require("valgrind", "valgrind"),
            *("--trace-children=yes", "--child-silent-after-fork=yes", "--fair-sched=yes"),
            *("--leak-check=full", "--show-leak-kinds=definite", "--num-callers=16"),
            *("--xml=yes", f"--xml-file={folder}/%p.xml"),
            *(sys.executable, "-m", "pytest", "-q", "-p", "pytest_timeout", *(arguments or TESTS)),
        ]
        status = subprocess.run(command, env=environ).returncode
        logs = [path.read_text(errors="replace") for path in Path(folder).iterdir()]
    found = sorted({report for log in logs for report in reports(log)})
    print(*found, f"memcheck: {len(found)} reports from {len(logs)} processes", sep="\n\n")
    return int(bool(status or found or not logs))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
