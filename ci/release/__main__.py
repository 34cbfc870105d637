"""`python -m ci.release [GATE...] [-- PYTEST_ARGS]`

Makes a release in `dist/`. With gates named, it runs only those and leaves `dist/` alone.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ci.bootstrap import ROOT
from ci.release import container, interpreters, preflight
from ci.release.artefacts import Artefacts
from ci.release.layout import staged
from ci.release.metadata import check_metadata
from ci.release.reproduce import rebuild_and_compare
from ferrule_tools.errors import ToolError, without_traceback
from ferrule_tools.progress import say
from ferrule_tools.toolchain.target import ARCHES

# The quickest come first.
GATES: dict[str, Callable[[Artefacts, Sequence[str]], None]] = {
    "metadata": lambda files, _: check_metadata(files.everything()),
    "x86_64": lambda files, extra: interpreters.run_natively(files.x86_64, extra),
    "free-threaded": lambda files, extra: interpreters.run_free_threaded(
        files.free_threaded, extra
    ),
    "abi3t": lambda files, extra: interpreters.run_abi3t(files.abi3t, extra),
    "no-avx": lambda files, extra: interpreters.run_without_avx(files.x86_64, extra),
    "free-threaded-aarch64": lambda files, extra: interpreters.run_free_threaded_on_aarch64(
        files.free_threaded_aarch64, extra
    ),
    "aarch64": lambda files, extra: interpreters.run_on_aarch64(files.aarch64, extra),
    "reproduce": lambda files, _: rebuild_and_compare(files.checkout, files.x86_64),
    "cibuildwheel": lambda files, _: container.rebuild_in_container(files.sdist, files.x86_64),
}


def run_gates(names: Iterable[str], files: Artefacts, extra: Sequence[str] = ()) -> None:
    """Runs every gate, even after one fails, so that one long run shows all that is wrong."""
    failures = {}
    for name in names:
        try:
            GATES[name](files, extra)
        except ToolError as error:
            say(f"the gate {name} failed:\n{error}")
            failures[name] = error.message
    if failures:
        raise ToolError(
            f"These gates failed: {', '.join(failures)}.",
            "Mend each, and try it alone with `ci/nox -s release -- GATE`.",
            detail="\n".join(f"  {name}: {message}" for name, message in failures.items()),
        )


def release(checkout: Path) -> None:
    preflight.check_tree(checkout)
    preflight.check_tag(checkout)
    container.podman()
    for arch in ARCHES:
        interpreters.emulator(arch)
    with staged(checkout / "dist") as stage:
        run_gates(GATES, Artefacts(checkout, stage))
        # An edit during the run would mean that the gates tested something else.
        preflight.check_tree(checkout)
    say((checkout / "dist" / preflight.SUMS).read_text())


def main(words: list[str]) -> None:
    cut = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(prog="ci/nox -s release --", description=__doc__)
    parser.add_argument("gates", nargs="*", metavar="GATE", help=", ".join(GATES))
    gates, extra = parser.parse_args(words[:cut]).gates, words[cut + 1 :]
    if unknown := sorted(set(gates) - GATES.keys()):
        parser.error(f"there is no gate {', '.join(unknown)}; choose from {', '.join(GATES)}")
    if extra and not gates:
        parser.error("a whole release runs every test; name a gate to pass arguments to pytest")
    if not gates:
        release(ROOT)
        return
    with tempfile.TemporaryDirectory(prefix="ferrule-release-") as scratch:
        run_gates(gates, Artefacts(ROOT, Path(scratch)), extra)


if __name__ == "__main__":
    with without_traceback():
        main(sys.argv[1:])
