"""The linker of every build: GNU ld or lld, with a module's exports cut down to `PyInit_*`.

    linker.py SETTINGS.json ARGUMENTS...

FERRULE_EXPORTS names a folder. Its file `keep` lists globs of further symbols to export, and the
names that were hidden are added to its file `hidden`.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

_ENTRY_POINTS = ("PyInit_", "PyInitU_", "PyModExport_", "PyModExportU_")
# What templates of the standard library leave in the code that uses them, and what an old
# glibc's start files export.
_RUNTIME = re.compile(
    r"_Z(T[ISVTC]|GV|GR)?Z?N?[KRO]*(S[tsabiod]|9__gnu_cxx|10__cxxabiv1)|_Z(n[wa]|d[la])|__cxa_"
    r"|_(init|fini)$"
)
_STRIP_OPTIONS = {"-s", "-S", "--strip-all", "--strip-debug", "-strip-all", "-strip-debug"}
_USUAL_SECTIONS = re.compile(
    r"\.(text|plt|got|(ro|t)?data|t?bss|(pre)?init|fini|[cd]tors|eh_frame|gcc_except_table|sframe"
    r"|dyn|rel|hash|gnu|interp|note|comment|debug|symtab|strtab|shstrtab|tm_clone_table|stapsdt)"
)
# patchelf blanks a search path in place, so its length must not depend on where the cache is.
_SEARCH_PATH_LENGTH = 400


def _expand(words: list[str]) -> list[str]:
    expanded = []
    for word in words:
        if word.startswith("@") and os.path.isfile(word[1:]):
            expanded += _expand(shlex.split(Path(word[1:]).read_text()))
        else:
            expanded.append(word)
    return expanded


def _without(words: list[str], option: str) -> list[str]:
    """Drops each use of `option`, however it is spelt."""
    return _filtered(words, option, lambda value: False)


def _filtered(words: list[str], option: str, keep: Callable[[str], bool]) -> list[str]:
    kept = []
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if name not in (f"-{option}", f"--{option}"):
            kept.append(word)
            continue
        value = value if equals else next(remaining, "")
        if keep(value):
            kept.append(f"--{option}={value}")
    return kept


def _search_paths(words: list[str], shared: list[str]) -> list[str]:
    """Lets the build run what it links against libraries that are yet to be bundled."""
    named = {f"lib{word[2:]}" for word in words if word.startswith("-l")}
    named |= {Path(word).name.partition(".so")[0] for word in words if ".so" in word}
    used = [each for each in shared if any(Path(each, f"{n}.so").exists() for n in named)]
    return [f"-rpath-link={each}" for each in shared] + [
        f"-rpath={each.rjust(_SEARCH_PATH_LENGTH, '/')}" for each in used
    ]


def _portable(words: list[str], settings: dict[str, Any]) -> list[str]:
    """The words of a link, with the toolchain's own options."""
    unsearched = settings["unsearched"]
    words = _filtered(words, "rpath", lambda path: os.path.normpath(path) not in unsearched)
    words = [w for w in words if w[:2] != "-L" or os.path.normpath(w[2:]) not in unsearched]
    if {"-r", "--relocatable"} & set(words) or "-o" not in words:
        return words
    if settings["debug"]:
        words = [word for word in words if word not in _STRIP_OPTIONS]
    # Older releases of GNU ld, which most projects are written for, allow a version script's
    # unused names, and keep a section that only its `__start_` and `__stop_` symbols refer to.
    first = ["--undefined-version", "-znostart-stop-gc", "-znoexecstack"]
    last = [
        *settings["last"],
        *_search_paths(words, settings["shared"]),
        f"--exclude-libs={':'.join(settings['archives'])}",
        f"--build-id={'sha1' if settings['debug'] else 'none'}",
    ]
    if settings["last"]:
        last.append("-lc")
    return [*first, *words, *last]


def _link(linker: list[str], words: list[str]) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".rsp") as response:
        response.write("\n".join('"' + re.sub(r'(["\\])', r"\\\1", word) + '"' for word in words))
        response.flush()
        if status := subprocess.call([*linker, f"@{response.name}"]):
            sys.exit(status)


def _has_named_sections(readelf: str, binary: str) -> bool:
    """Code may find a section of its own by name, though nothing refers to what is in it."""
    listing = subprocess.check_output([readelf, "-SW", binary], text=True, errors="replace")
    names = re.findall(r"(?m)^ *\[ *[1-9]\d*\] (\S+)", listing)
    return not all(map(_USUAL_SECTIONS.match, names))


def _version_script(exports: list[str], keep: list[str]) -> tuple[str, list[str]]:
    """The script that hides what should not be exported, and the names that it hides."""
    is_module = any(name.startswith(_ENTRY_POINTS) for name in exports)
    hidden = [
        name
        for name in exports
        if (not name.startswith(_ENTRY_POINTS) if is_module else _RUNTIME.match(name))
        and not any(fnmatchcase(name, glob) for glob in keep)
    ]
    visible = "".join(f'"{name}";\n' for name in sorted(set(exports) - set(hidden)))
    return f"{{ {'global:' * bool(visible)}\n{visible}local: *; }};\n", hidden


def main() -> None:
    settings = json.loads(Path(sys.argv[1]).read_text())
    words = _portable(_expand(sys.argv[2:]), settings)
    _link(settings["linker"], words)
    if "-o" not in words or not {"-shared", "--shared"} & set(words):
        return
    output = words[len(words) - words[::-1].index("-o")]
    if not os.path.isfile(output) or "FERRULE_EXPORTS" not in os.environ:
        return
    command = [settings["nm"], "-Dj", "--defined-only", output]
    exports = subprocess.check_output(command, text=True).split()
    if any("@" in name for name in exports):
        return  # Its symbols have versions: the project has chosen them itself.
    folder = Path(os.environ["FERRULE_EXPORTS"])
    text, hidden = _version_script(exports, (folder / "keep").read_text().split())
    unused = [] if _has_named_sections(settings["readelf"], output) else ["--gc-sections"]
    with tempfile.NamedTemporaryFile("w", suffix=".map") as script:
        script.write(text)
        script.flush()
        if hidden:
            words = [*_without(words, "version-script"), f"--version-script={script.name}"]
        if hidden or (unused and "--gc-sections" not in words):
            _link(settings["linker"], [*unused, *words])
    with (folder / "hidden").open("a") as record:
        record.write("".join(f"{name}\n" for name in hidden))


if __name__ == "__main__":
    main()
