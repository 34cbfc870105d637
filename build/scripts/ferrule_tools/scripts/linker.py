"""The linker of every build: lld, with an extension module's exports cut down to `PyInit_*`.

    linker.py ZIG NM PYTHON_PREFIX ARGUMENTS...

FERRULE_EXPORTS names a folder. Its file `keep` lists globs of further symbols to export, and the
names that were hidden are added to its file `hidden`.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

_ENTRY_POINTS = ("PyInit_", "PyInitU_", "PyModExport_", "PyModExportU_")
# What templates of the standard library leave in the code that uses them.
_CXX_RUNTIME = re.compile(r"_Z(T[ISVTC]|GV|GR)?Z?N?[KRO]*(St|10__cxxabiv1)|_Z(n[wa]|d[la])|__cxa_")


def _expand(words: list[str]) -> list[str]:
    expanded = []
    for word in words:
        if word.startswith("@") and os.path.isfile(word[1:]):
            expanded += _expand(shlex.split(Path(word[1:]).read_text()))
        else:
            expanded.append(word)
    return expanded


def _without(words: list[str], option: str, prefix: str = "") -> list[str]:
    """Drops each use of `option`, however it is spelt, whose value starts with `prefix`."""
    kept = []
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if name not in (f"-{option}", f"--{option}"):
            kept.append(word)
            continue
        value = value if equals else next(remaining, "")
        if not value.startswith(prefix):
            kept.append(f"--{option}={value}")
    return kept


def _link(zig: str, words: list[str]) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".rsp") as response:
        response.write("\n".join('"' + re.sub(r'(["\\])', r"\\\1", word) + '"' for word in words))
        response.flush()
        if status := subprocess.call([zig, "ld.lld", f"@{response.name}"]):
            sys.exit(status)


def _version_script(exports: list[str], keep: list[str]) -> tuple[str, list[str]]:
    """The script that hides what should not be exported, and the names that it hides."""
    is_module = any(name.startswith(_ENTRY_POINTS) for name in exports)
    hidden = [
        name
        for name in exports
        if (not name.startswith(_ENTRY_POINTS) if is_module else _CXX_RUNTIME.match(name))
        and not any(fnmatchcase(name, glob) for glob in keep)
    ]
    visible = "".join(f'"{name}";\n' for name in sorted(set(exports) - set(hidden)))
    return f"{{ global:\n{visible}local: *; }};\n", hidden


def main() -> None:
    zig, nm, python_prefix, *arguments = sys.argv[1:]
    words = _without(_expand(arguments), "rpath", python_prefix)
    if not {"-r", "--relocatable"} & set(words):
        # GNU ld, which most projects are written for, allows a version script's unused names.
        words = ["--undefined-version", "--gc-sections", "-znoexecstack", *words, "--build-id=none"]
    _link(zig, words)
    if "-o" not in words or not {"-shared", "--shared"} & set(words):
        return
    output = words[len(words) - words[::-1].index("-o")]
    if not os.path.isfile(output) or "FERRULE_EXPORTS" not in os.environ:
        return
    exports = subprocess.check_output([nm, "-Dj", "--defined-only", output], text=True).split()
    if any("@" in name for name in exports):
        return  # Its symbols have versions: the project has chosen them itself.
    folder = Path(os.environ["FERRULE_EXPORTS"])
    text, hidden = _version_script(exports, (folder / "keep").read_text().split())
    if hidden:
        with tempfile.NamedTemporaryFile("w", suffix=".map") as script:
            script.write(text)
            script.flush()
            _link(zig, [*_without(words, "version-script"), f"--version-script={script.name}"])
        with (folder / "hidden").open("a") as record:
            record.write("".join(f"{name}\n" for name in hidden))


if __name__ == "__main__":
    main()
