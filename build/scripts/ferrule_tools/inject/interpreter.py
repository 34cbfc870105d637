"""Runs the target: to ask it about itself, and to try an import."""

import json
import os
import re
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ferrule_tools.elf import ElfError, open_elf
from ferrule_tools.errors import ToolError, UsageError
from ferrule_tools.inject.target import Target, normal_cpu

TIMEOUT = 300
_MARK = "ferrule-tools answer:"
_NAME = re.compile(r"(platform-)?(python|pypy|graalpy)")

# Both programs must parse on Python 2.7, so that an old target is refused for its age.
_DESCRIBE = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import json, os, platform, sysconfig
try:
    glibc = os.confstr("CS_GNU_LIBC_VERSION")
except (ValueError, OSError):
    glibc = None
try:
    import _manylinux as override
except ImportError:
    override = None
def disowns(minor):
    if hasattr(override, "manylinux_compatible"):
        answer = override.manylinux_compatible(2, minor, platform.machine())
        return answer is not None and not answer
    year = {5: "1", 12: "2010", 17: "2014"}.get(minor)
    return year and not getattr(override, "manylinux" + year + "_compatible", True)
newest = int(glibc.split(".")[1].split("-")[0]) if glibc and override else 0
paths = sysconfig.get_paths()
version = platform.python_version()
print("\\n" + sys.argv[1] + json.dumps({
    "version": list(sys.version_info[:3]),
    "implementation": platform.python_implementation().lower().replace("graalvm", "graalpy"),
    "abiflags": getattr(sys, "abiflags", "mu"),
    "soabi": sysconfig.get_config_var("SOABI") or "none",
    "bits": 64 if sys.maxsize > 2 ** 32 else 32,
    "glibc": glibc,
    "disowned": [minor for minor in range(5, newest + 1) if disowns(minor)],
    "paths": paths,
    "search": sys.path,
    "executable": sys.executable,
    "managed": sys.prefix == getattr(sys, "base_prefix", sys.prefix)
        and os.path.isfile(os.path.join(paths["stdlib"], "EXTERNALLY-MANAGED")),
    "markers": {
        "platform_machine": platform.machine(),
        "platform_release": platform.release(),
        "platform_version": platform.version(),
        "python_full_version": version + "local" if version.endswith("+") else version,
    },
}))
"""
_IMPORT = """
import sys
sys.path[:] = [entry for entry in (sys.argv[2], ) + tuple(sys.path) if entry]
mark, sites, names = sys.argv[1], sys.argv[3:5], sys.argv[5:]
del sys.argv[1:]
import os
for name in names:
    __import__(name)
    origin = os.path.realpath(getattr(sys.modules[name], "__file__", None) or sites[0] + "/x")
    if not any(origin.startswith(site + "/") for site in sites):
        sys.exit("%s hides the new %s: it comes first on sys.path" % (origin, name))
print("\\n" + mark)
"""


class CannotRunError(ToolError):
    """The interpreter does not start on this machine."""


def describe(executable: Path, name: str, *, ambient: bool = False) -> Target:
    """Runs the interpreter `executable` to learn about it. `name` is what the user called it.

    With `ambient` it obeys PYTHONPATH and the like, as it would if the user started it here.

    Raises:
        CannotRunError: It does not run on this machine.
    """
    _check_is_python(executable)
    try:
        status, output = _run(executable, _DESCRIBE, [], [] if ambient else ["-E"])
    except OSError as error:
        status, output = 1, str(error)
    _, found, answer = output.partition(_MARK)
    if status or not found:
        raise CannotRunError(
            f"{executable} does not run here as a Python.",
            "Check it. If it is made for another machine, give --python its prefix instead.",
            detail=_tail(output),
        )
    facts = json.loads(answer.partition("\n")[0])
    version, paths = tuple(facts["version"]), facts["paths"]
    scheme = {key: Path(paths[key]).resolve() for key in ("purelib", "platlib", "scripts", "data")}
    scheme["headers"] = scheme["data"] / "include" / "site" / f"python{version[0]}.{version[1]}"
    sites = (scheme["purelib"], scheme["platlib"])
    glibc = re.search(r"(\d+)\.(\d+)", facts["glibc"] or "")
    abi = f"cp{version[0]}{version[1]}{facts['abiflags']}"
    if facts["implementation"] != "cpython":
        abi = "_".join(facts["soabi"].split("-")[: 2 if facts["implementation"] == "pypy" else 3])
    search = [*(Path(entry).resolve() for entry in facts["search"]), *sites]
    return Target(
        name=name,
        version=version,
        implementation=facts["implementation"],
        abi=abi,
        cpu=normal_cpu(facts["markers"]["platform_machine"], facts["bits"]),
        musl=not glibc,
        libc=(int(glibc[1]), int(glibc[2])) if glibc else None,
        scheme=scheme,
        search=tuple(dict.fromkeys(search)),
        shebang=facts["executable"] or str(executable),
        executable=executable,
        externally_managed=facts["managed"],
        disowned=frozenset(facts["disowned"]),
        reported_markers=facts["markers"],
    )


def try_import(target: Target, executable: Path, modules: Sequence[str]) -> None:
    """Imports `modules` in a new process of the target's interpreter, `executable`.

    Raises:
        ToolError: An import failed, or crashed the interpreter.
    """
    first = str(target.site) if target.redirected else ""
    sites = [str(target.scheme["purelib"]), str(target.scheme["platlib"])]
    # -E: our PYTHONPATH is not the target's.
    flags = ["-E", "-S"] if target.frozen else ["-E"]
    status, output = _run(executable, _IMPORT, [first, *sites, *modules], flags)
    if status or _MARK not in output:
        how = f"crashed it ({signal.strsignal(-status)})" if status < 0 else "failed"
        raise ToolError(
            f"Importing {', '.join(modules)} in {target.name} {how}, so nothing was installed.",
            "`ferrule-tools audit` may tell why. Inject any missing wheel along with this one.",
            detail=_tail(output),
        )


def _check_is_python(executable: Path) -> None:
    """A program that merely embeds Python would start its real work if it were run."""
    if _NAME.match(executable.name) or _NAME.match(executable.resolve().name):
        return
    embedded = "of the same version"
    with suppress(ElfError, OSError), open_elf(executable) as elf:
        # Python's own main is that one call. A host with a static libpython exports it too.
        used = {(s.name, s.defined) for s in elf.symbols() if s.name.startswith(("Py", "_Py"))}
        if used == {("Py_BytesMain", False)}:
            return
        for library in elf.needed:
            if match := re.match(r"lib(python\d\.\d+t?)", library):
                embedded = f"({match[1]})"
    raise UsageError(
        f"{executable} does not look like a Python interpreter, so it was not started.",
        f"If it embeds Python, name an interpreter {embedded}, with --target DIR for a folder on "
        "the program's sys.path. For a frozen app, give only --target, with its _internal folder. "
        "A wrapper script's name must start with `python`.",
    )


def _run(
    executable: Path, program: str, arguments: Sequence[str], flags: Sequence[str]
) -> tuple[int, str]:
    # -B: looking must not write bytecode.
    command = [str(executable), "-B", *flags, "-c", program, _MARK, *arguments]
    # A file, not a pipe: an import may start a process that keeps its output open.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        # `wait` with a timeout polls, at intervals that soon exceed the life of this process.
        waiter = threading.Thread(target=process.wait, daemon=True)
        try:
            waiter.start()
            waiter.join(TIMEOUT)
        finally:
            if (status := process.returncode) is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if status is None:
            raise ToolError(
                f"{executable} did not finish in {TIMEOUT} s, so nothing was installed.",
                "Run it by hand to see what it waits for.",
            )
        output.seek(max(0, output.seek(0, os.SEEK_END) - (1 << 20)))
        return status, output.read().decode(errors="replace")


def _tail(output: str) -> str:
    return "\n".join(f"  | {line[:400]}" for line in output.strip().splitlines()[-15:])
