"""Makes wheels for tests: tiny ones compiled on the spot, and real ones from the index."""

import base64
import csv
import hashlib
import io
import os
import platform
import subprocess
import sys
import zipfile
from pathlib import Path

from ferrule_tools.cache import cache_root, cached, digest
from ferrule_tools.venvs import uv_environment

CPU = platform.machine()
TAG = f"cp310-abi3-manylinux_2_17_{CPU}"
MODULE = "demo/_native.abi3.so"

# An importable stable-ABI module that needs no Python.h. The struct is PyModuleDef.
EXTENSION = """
extern void *PyModuleDef_Init(void *);
static struct { long count; void *type, *init; long index; void *copy; const char *name, *doc;
                long size; void *rest[5]; } definition = {1, 0, 0, 0, 0, "_native"};
void *PyInit__native(void) { return PyModuleDef_Init(&definition); }
"""


def extension(body="", top=""):
    """The source of a module that, as it is imported, runs the C statements `body`."""
    return top + EXTENSION.replace("{ return PyMod", f"{{ {body}; return PyMod")


def compile_c(source, *flags, cpu=CPU, glibc="2.17", link=(), shared=True):
    """The bytes of a library, or a program. `link` holds the bytes of libraries to link against.

    `cpu` may be a whole zig target instead, such as "x86_64-linux-musl".
    """
    target = cpu if "-" in cpu else f"{cpu}-linux-gnu.{glibc}"
    kind = ["-shared", "-fPIC"] if shared else []

    def make(folder):
        (folder / "source.c").write_text(source)
        inputs = [f"input{number}.so" for number in range(len(link))]
        for name, library in zip(inputs, link, strict=True):
            (folder / name).write_bytes(library)
        command = [sys.executable, "-m", "ziglang", "cc", "-target", target, "-O1", "-s", *kind]
        command += ["source.c", "-Wl,--no-as-needed", *inputs, *flags, "-o", "output"]
        env = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": str(cache_root() / "zig")}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    key = digest(source, flags, target, kind, [hashlib.sha256(lib).hexdigest() for lib in link])
    return (cached("test-binaries", key, make) / "output").read_bytes()


def library(soname, source="int helper(void) { return 1; }", *flags, **options):
    return compile_c(source, f"-Wl,-soname,{soname}", *flags, **options)


def make_wheel(
    folder, files, *, name="demo", version="1.0", tag=TAG, requires=(), metadata="", spoil=None
):
    """Writes a well-formed wheel of `files`, a dict of text or bytes, and returns its path.

    `spoil` may edit the dict of all members after RECORD has been written.
    """
    info = f"{name}-{version}.dist-info"
    members = {
        **(given := {k: v.encode() if isinstance(v, str) else v for k, v in files.items()}),
        f"{info}/METADATA": (
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}"
            + "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
        ).encode(),
        f"{info}/WHEEL": (
            "Wheel-Version: 1.0\nGenerator: tests\n"
            f"Root-Is-Purelib: {str(tag.endswith('-any')).lower()}\nTag: {tag}\n"
        ).encode(),
    } | given
    record = io.StringIO()
    rows = [(path, _hash(data), len(data)) for path, data in members.items()]
    csv.writer(record, lineterminator="\n").writerows([*rows, (f"{info}/RECORD", "", "")])
    members[f"{info}/RECORD"] = record.getvalue().encode()
    if spoil:
        spoil(members)
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, f"{name}-{version}-{tag}.whl")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for member, data in members.items():
            archive.writestr(member, data)
    return path


def native_wheel(folder, module=None, files=(), **options):
    """A wheel of the package `demo`, with `module`, by default a sound one, as demo._native."""
    module = compile_c(EXTENSION) if module is None else module
    members = {"demo/__init__.py": "from demo import _native\n", MODULE: module, **dict(files)}
    return make_wheel(folder, members, **options)


def _hash(data):
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def published_wheel(requirement, *, python="3.11", platforms=()):
    """The wheel for a pinned requirement, by default for x86_64, kept in the user's cache."""
    glibcs = ["2014", *(f"_2_{minor}" for minor in (17, 24, 26, 27, 28, 34))]
    platforms = platforms or [f"manylinux{glibc}_x86_64" for glibc in glibcs]

    def make(folder):
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
        command += ["--only-binary=:all:", f"--python-version={python}", requirement]
        command += [f"--platform={name}" for name in platforms]
        subprocess.run(command, env=uv_environment(), check=True)

    key = f"{requirement.replace('==', '-')}-{digest(python, platforms)}"
    return next(cached("published-wheels", key, make).glob("*.whl"))
