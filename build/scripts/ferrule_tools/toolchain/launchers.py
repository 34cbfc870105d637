"""The scripts of the folder that is a build's whole PATH: compilers, linkers and what runs them."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from ferrule_tools.cache import cache_root, cached, digest
from ferrule_tools.toolchain.programs import Programs
from ferrule_tools.toolchain.setup import Compiler, Setup

FILES = Path(__file__).with_name("files")
SCRIPTS = {
    name: Path(__file__).parent.parent / "scripts" / Path(name).name
    for name in ("linker.py", "slot.py", "site/sitecustomize.py")
}
HERE = "@HERE@"


class Launchers:
    """Collects the folder's files. In their texts, `HERE` stands for the folder."""

    def __init__(self, programs: Programs, python: Path, source: Path, setup: Setup) -> None:
        self.programs, self.python, self.source, self.setup = programs, python, source, setup
        self.texts = {name: script.read_text() for name, script in SCRIPTS.items()}
        self._add_script("ferrule-launch", "launch.sh", ccache=programs.ccache, here=HERE)

    def add_command(self, name: str, command: Sequence[str | Path]) -> None:
        self.texts[name] = f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n'

    def _add_script(self, name: str, body: str, **settings: object) -> None:
        settings = {"python": self.python, **settings}
        head = "".join(f"{key}={shlex.quote(str(value))}\n" for key, value in settings.items())
        self.texts[name] = f"#!/bin/sh\n{head}{(FILES / body).read_text()}"

    def add_compiler(
        self,
        prefix: str,
        compiler: Compiler,
        *,
        options: Sequence[str] = (),
        libraries: Sequence[Path] = (),
        link_last: Sequence[str] = (),
    ) -> None:
        """Adds `compiler` under its names, each after `prefix`, with a linker of its own.

        `libraries` are prefixes, whose `include` and `lib` folders it searches.
        """
        self._add_linker(prefix, compiler, libraries, link_last)
        options = [
            *options,
            *(f"-isystem{each}/include" for each in libraries),
            *(f"-L{each}/lib" for each in libraries),
            f"-ffile-prefix-map={cache_root()}=ferrule",
            f"-ffile-prefix-map={self.source}=.",
        ]
        linker = f"-B{HERE}/{prefix}linker/"
        if self.setup.compiler == "clang":
            linker = f"--ld-path={HERE}/{prefix}ld.lld -Qunused-arguments"
            options.append("--end-no-unused-arguments")
        for language, command in compiler.commands.items():
            # ccache tells the kind of a compiler by its name, and its version by its text. So that
            # text leaves out this folder, which changes with every other tool.
            real = f"{prefix}real/{compiler.names[language][-1]}"
            self.add_command(real, [*command, *options])
            for name in compiler.names[language]:
                self._add_script(
                    prefix + name,
                    "compiler.sh",
                    here=HERE,
                    real=f"{HERE}/{real}",
                    linker=linker,
                    cache=cache_root(),
                    source=self.source,
                    debug="-g" if self.setup.debug else "-g0",
                )

    def _add_linker(
        self, prefix: str, compiler: Compiler, libraries: Sequence[Path], last: Sequence[str]
    ) -> None:
        archives = [*compiler.archives, *(Path(word).name for word in last if word.endswith(".a"))]
        archives += sorted(a.name for each in libraries for a in (each / "lib").glob("*.a"))
        shared = [each / "lib" for each in libraries] + [compiler.shared] * bool(compiler.shared)
        self.texts[f"{prefix}linker.json"] = json.dumps(
            {
                "linker": compiler.linker,
                "nm": self.programs.llvm("nm"),
                "readelf": self.programs.llvm("readelf"),
                "archives": archives,
                "shared": shared,
                "unsearched": [self.python / "lib", *compiler.unsearched],
                "last": list(last),
                "debug": self.setup.debug,
            },
            default=str,
        )
        command: list[str | Path] = [self.python / "bin/python", "-IS", f"{HERE}/linker.py"]
        names = ("ld", "ld.lld" if self.setup.compiler == "clang" else "linker/ld")
        for name in names:
            self.add_command(prefix + name, [*command, f"{HERE}/{prefix}linker.json"])

    def write(self, links: Mapping[str, Path]) -> Path:
        """Makes the folder, with a link to each program whose name no script has."""

        def make(folder: Path) -> None:
            for name, text in self.texts.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_text(text.replace(HERE, str(folder)))
                (folder / name).chmod(0o755)
            for name in links.keys() - self.texts.keys():
                (folder / name).symlink_to(links[name])

        return cached("paths", digest(self.texts, links), make)
