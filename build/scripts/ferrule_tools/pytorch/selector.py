"""Makes what stands at a file's own path and picks the build for the torch that is there."""

import json
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

from ferrule_tools.pytorch.releases import Served
from ferrule_tools.pytorch.stand_ins import FILES, Tools

ENTRY_POINTS = ("PyInit_", "PyInitU_", "PyModExport_", "PyModExportU_")


@dataclass(frozen=True)
class Choice:
    """One build of a file. Paths are as installed, from site-packages.

    Attributes:
        served: The versions of torch that it is for.
        path: The file.
        without_cuda: For a library that calls CUDA's libraries, what to load where they are absent.
        cuda_major: The CUDA that torch must have been built with, or 0 for any.
        needs: NVIDIA's libraries that it calls.
    """

    served: Served
    path: Path
    without_cuda: Path | None = None
    cuda_major: int = 0
    needs: Sequence[str] = ()


def _supported(choices: Sequence[Choice]) -> str:
    return ", ".join(str(choice.served) for choice in choices)


def _from(place: Path, path: Path) -> str:
    return os.path.relpath(path, place.parent)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def link_selector(
    tools: Tools,
    package: str,
    place: Path,
    choices: Sequence[Choice],
    functions: Collection[str],
    output: Path,
) -> None:
    """Links the library for `place`. It exports `functions`, which lead into the chosen build."""

    def row(choice: Choice) -> str:
        version, other = choice.served.version, choice.without_cuda
        fields = [
            *(version.major, version.minor, version.micro, int(choice.served.stable)),
            _literal(_from(place, choice.path)),
            _literal(_from(place, other)) if other else "NULL",
            choice.cuda_major,
            f"{{{', '.join([*map(_literal, choice.needs), 'NULL'])}}}",
        ]
        return f"{{{', '.join(map(str, fields))}}}"

    def each(names: Collection[str]) -> str:
        return " ".join(f"X({n}, {_literal(name)})" for n, name in enumerate(sorted(names)))

    entries = {name for name in functions if name.startswith(ENTRY_POINTS)}
    macros = {
        "PACKAGE": _literal(package),
        "SUPPORTED": _literal(_supported(choices)),
        "BUILDS": ", ".join(map(row, choices)),
        "ENTRY_POINTS(X)": each(entries),
        "FUNCTIONS(X)": each(set(functions) - entries),
    }
    header = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    (tools.scratch / "builds.h").write_text(header, "utf-8")
    (tools.scratch / "selector.c").write_bytes((FILES / "selector.c").read_bytes())
    flags = ["-shared", "-fPIC", "-Os", "-s", "selector.c", "-ldl"]
    tools.run([tools.variables["CC"], *flags, "-o", output])


def choosing_module(package: str, place: Path, choices: Sequence[Choice]) -> str:
    """The source for `place`, which runs the version of a Python file that fits the torch."""
    files = {choice.served.version.release[:2]: _from(place, choice.path) for choice in choices}
    refusal = f"{package} was built for torch {_supported(choices)}, and this is torch %s."
    return Template((FILES / "choose_module.py.in").read_text()).substitute(
        files=ascii(files), stable=choices[-1].served.stable, refusal=ascii(refusal)
    )
