"""Makes libraries that define CUDA's symbols without CUDA, so that their users can be loaded."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ferrule_tools.progress import Command, Step

FILES = Path(__file__).parent / "files"


@dataclass(frozen=True)
class Tools:
    """Runs the toolchain's programs within one step."""

    step: Step
    variables: Mapping[str, str]
    scratch: Path

    def run(self, command: Command) -> str:
        return self.step.run(command, env=self.variables, cwd=self.scratch)


def link_stand_in(
    tools: Tools,
    symbols: Mapping[str, str | None],
    output: Path,
    *,
    quiet: bool,
    options: Sequence[str | Path] = (),
) -> None:
    """Links a library that defines `symbols`, each with its version if it has one.

    Args:
        tools: For the compiler.
        symbols: Calling one throws a C++ exception.
        output: The library.
        quiet: Nothing throws. NVIDIA's functions answer "no device", and torch's give zeroed
            memory: `import torch` asks a few of them for a place to store a callback.
        options: For the link.
    """
    lines = [(FILES / "stand_in.cpp").read_text()]
    for number, name in enumerate(sorted(symbols)):
        label = f"symbol{number}, {json.dumps(name)}"
        if name.startswith("_ZTI"):
            lines.append(f"TYPE({label}, {json.dumps(name.removeprefix('_ZTI'))})")
        elif name.startswith("_ZT"):
            lines.append(f"TABLE({label})")
        elif quiet and name.startswith("_Z"):
            lines.append(f"FUNCTION({label}, storage)")
        elif quiet:
            answer = "no_device_text" if name.endswith(("String", "ErrorName")) else "no_device"
            lines.append(f"FUNCTION({label}, {answer})")
        else:
            lines.append(f"FUNCTION({label}, unavailable)")
    (tools.scratch / "stand_in.cpp").write_text("\n".join(lines) + "\n")
    versions: dict[str, list[str]] = {}
    for name, version in sorted(symbols.items()):
        if version:
            versions.setdefault(version, []).append(name)
    if versions:
        nodes = (f"{node} {{ global: {'; '.join(names)}; }};\n" for node, names in versions.items())
        (tools.scratch / "stand_in.map").write_text("".join(nodes))
        options = [*options, "-Wl,--version-script=stand_in.map"]
    flags = ["-shared", "-fPIC", "-O1", "-s", "-w"]
    tools.run([tools.variables["CXX"], *flags, "stand_in.cpp", *options, "-o", output])
