"""`nvcc.py NVCC ARGUMENTS...`: nvcc, with the toolchain's compiler, for the build's GPUs.

FERRULE_CUDA_ARCHES lists those GPUs. FERRULE_CUDA_ARCHES_GIVEN is set if the user named them, and
they then outrank the project's own.
"""

import hashlib
import os
import re
import shutil
import sys

_TARGET = {"-arch", "--gpu-architecture", "-code", "--gpu-code", "-gencode", "--generate-code"}
_HOST = {"-ccbin", "--compiler-bindir"}
_RUNTIME = {"-cudart", "--cudart"}
# Their value is another program's option, which may look like one of the above.
_PASSES_ON = re.compile(r"-X\w+|--\w+-options")
# Their output holds one GPU's code.
_ONE_TARGET = {"-ptx", "--ptx", "-cubin", "--cubin", "-optix-ir", "--optix-ir", "-E", "-M", "-MM"}


def take(words: list[str], options: set[str]) -> tuple[list[str], list[str]]:
    """The words without `options` and their values, and the words that were taken out."""
    kept: list[str] = []
    taken: list[str] = []
    remaining = iter(words)
    for word in remaining:
        name, equals, _ = word.partition("=")
        if name in options:
            taken += [word] if equals else [word, next(remaining, "")]
        else:
            kept += [word, next(remaining, "")] if _PASSES_ON.fullmatch(word) else [word]
    return kept, taken


def targets(own: list[str], arches: list[str], given: bool, single: bool) -> list[str]:
    """The options that say which GPUs to compile for. `own` are the project's."""
    named = re.findall(r"(?:sm|compute|lto)_(\d+)([af]?)", " ".join(own))
    if not given and own and "native" not in " ".join(own):
        return own
    # A file that the project compiles from some GPU on uses instructions that older ones lack,
    # and one for a target such as 90a uses those of that GPU alone.
    oldest = min((int(number) for number, _ in named), default=0)
    wanted = [arch for arch in arches if int(arch.rstrip("af")) >= oldest]
    special = any(suffix for _, suffix in named) and not any(a[-1] in "af" for a in arches)
    if named and (single or special or not wanted or "lto_" in " ".join(own)):
        return own
    if single:
        return [f"-arch=sm_{wanted[0]}"]
    options = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in wanted]
    # The driver compiles PTX for a GPU that is newer than all of these.
    newest = [arch for arch in wanted if arch.isdigit()][-1:]
    return options + [f"-gencode=arch=compute_{arch},code=compute_{arch}" for arch in newest]


def main() -> None:
    nvcc, *words = sys.argv[1:]
    words, _ = take(words, _HOST | _RUNTIME)
    words, own = take(words, _TARGET)
    arches = os.environ["FERRULE_CUDA_ARCHES"].split()
    given = "FERRULE_CUDA_ARCHES_GIVEN" in os.environ
    options = ["-ccbin", shutil.which("c++") or "c++", "-cudart=static"]
    options += targets(own, arches, given, bool(_ONE_TARGET.intersection(words)))
    if "FERRULE_CUDA_SEED" in os.environ and "-o" in words[:-1] and "-c" in words:
        # nvcc would otherwise put a random number in the names of a file's own symbols.
        output = os.path.relpath(words[words.index("-o") + 1])
        options.append(f"--frandom-seed=0x{hashlib.sha256(output.encode()).hexdigest()[:8]}")
    command = [*["ferrule-launch"] * ("-c" in words), nvcc, *options, *words]
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
