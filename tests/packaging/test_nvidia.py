"""What Ferrule declares of CUDA and NCCL, and how it loads them, against NVIDIA's own files."""

import json
import os
import re
import subprocess
import sys

import fixture_wheels
import pytest

from ci.nvidia import NCCL_VERSION, nccl_site, toolkit
from ferrule._native import _testing

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

DECLARED = _testing.nvidia_declarations()
C_NAMES = {
    "c_char": "char",
    "c_int": "int",
    "c_uint": "unsigned",
    "c_ulonglong": "unsigned long long",
    "c_void": "void",
    "usize": "size_t",
}


def c_type(rust):
    *pointers, name = rust.replace("*", " ").split()
    text = C_NAMES.get(name, name)
    for pointer in reversed(pointers):
        text += " const *" if pointer == "const" else " *"
    return text


def complaints(env, header, functions, values):
    """What the compiler finds untrue in these claims about the header."""
    claims = [f"({expression}) == {value}" for expression, value in values]
    for name, result, arguments in functions:
        signature = f"{c_type(result)}({', '.join(map(c_type, arguments))})"
        claims.append(f"std::is_same_v<decltype({name}), {signature}>")
    lines = [f"#include <{name}>" for name in (header, "cstddef", "type_traits")]
    lines += [f'static_assert({claim}, "{claim}");' for claim in claims]
    # The header renames a function whose ABI has changed, and dlsym must ask for the new name.
    lines += [f"#ifdef {name}\n#error {name} is renamed\n#endif" for name, _, _ in functions]
    includes = [f"-I{toolkit()}/include", f"-I{nccl_site()}/nvidia/nccl/include"]
    command = ["c++", "-std=c++17", "-fsyntax-only", *includes, "-xc++", "-"]
    done = subprocess.run(command, input="\n".join(lines), env=env, capture_output=True, text=True)
    found = re.findall("error: (.*)", done.stderr)
    assert bool(found) == bool(done.returncode), done.stderr
    return found


@pytest.mark.parametrize("header", ["cuda.h", "nccl.h"])
def test_every_signature_and_constant_is_as_in_the_header(build_environ, header):
    functions, values = DECLARED[header]["functions"], DECLARED[header]["values"]
    assert len(functions) > 10 and len(values) > 20
    assert complaints(build_environ, header, functions, values) == []


def test_that_check_finds_a_wrong_constant_signature_or_symbol(build_environ):
    functions = [("cuInit", "CUresult", ["c_int"]), ("cuEventDestroy", "CUresult", ["CUevent"])]
    values = [("CUDA_ERROR_NOT_READY", 601)]
    found = " ".join(complaints(build_environ, "cuda.h", functions, values))
    for fault in ("CUDA_ERROR_NOT_READY", "cuInit", "cuEventDestroy is renamed"):
        assert fault in found


def test_nothing_is_declared_outside_that_record(checkout):
    for file in (checkout / "crates/cuda-dl/src").glob("*.rs"):
        assert not re.search(r'extern "C" \{|\.function(::<.*>)?\("', file.read_text()), file


def run(code, *path, **variables):
    """Runs `code` with only loopback for NCCL, and gives what it prints as JSON."""
    search = os.pathsep.join([*map(str, path), *sys.path])
    env = {**os.environ, "PYTHONPATH": search, "NCCL_SOCKET_IFNAME": "lo"}
    env.update({name: str(value) for name, value in variables.items()})
    prelude = "import ctypes, json, sys; from ferrule import _info, _nvidia\n"
    *body, last = code.split("\n")
    program = prelude + "\n".join([*body, f"print(json.dumps({last}))"])
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


NCCL = "_info._section(_info._nccl)"


@pytest.fixture(scope="module")
def real_nccl():
    return nccl_site() / "nvidia/nccl/lib/libnccl.so.2"


@pytest.fixture
def decoy(tmp_path):
    """Another library under NCCL's name, in a folder that is laid out like pip's."""
    library = tmp_path / "nvidia/nccl/lib/libnccl.so.2"
    library.parent.mkdir(parents=True)
    library.write_bytes(fixture_wheels.library(library.name))
    return library


def test_nccl_is_found_in_its_pip_package_before_the_systems(real_nccl, decoy):
    found = run(NCCL, nccl_site(), LD_LIBRARY_PATH=decoy.parent)
    assert found == {"available": True, "version": NCCL_VERSION, "library": str(real_nccl)}


def test_the_setting_beats_the_pip_package(real_nccl, decoy, tmp_path):
    assert run(NCCL, tmp_path, FERRULE_NCCL_LIBRARY=real_nccl)["library"] == str(real_nccl)


def test_a_copy_that_is_loaded_beats_every_other(real_nccl, decoy, tmp_path):
    """torch's comes in as a dependency, so it is not global either."""
    code = f"ctypes.CDLL({str(real_nccl)!r}, ctypes.RTLD_LOCAL)\n"
    code += f"[{NCCL}['library'], {str(decoy)!r} in open('/proc/self/maps').read()]"
    elsewhere = {"LD_LIBRARY_PATH": decoy.parent, "FERRULE_NCCL_LIBRARY": decoy}
    assert run(code, tmp_path, **elsewhere) == [str(real_nccl), False]


def test_a_wrong_library_is_named(decoy, tmp_path):
    assert f"{decoy} has no ncclGetVersion" in run(NCCL, tmp_path)["reason"]
    decoy.write_text("cut short")
    assert f"NCCL cannot be loaded ({decoy}" in run(NCCL, FERRULE_NCCL_LIBRARY=decoy)["reason"]


def test_the_real_nccl_gives_a_rendezvous_and_its_own_errors():
    code = "_info._section(lambda: {'ids': [_nvidia.nccl().unique_id().hex() for _ in 'ab']})"
    first, second = run(code, nccl_site())["ids"]
    assert first != second and len(first) == 2 * 128
    reason = run(code, nccl_site(), NCCL_SOCKET_IFNAME="=no-such-link")["reason"]
    assert re.match("ncclGetUniqueId failed: .*no socket interface found", reason)


def test_nvidias_stub_has_every_function_and_its_refusal_is_explained(tmp_path):
    stub = toolkit() / "lib/stubs/libcuda.so"
    (tmp_path / "libcuda.so.1").symlink_to(stub)
    names = [name for name, _, _ in DECLARED["cuda.h"]["functions"]]
    code = f"[[n for n in {names} if not hasattr(ctypes.CDLL('libcuda.so.1'), n)], "
    code += "_info._section(_info.devices.cuda_report)['reason']]"
    missing, reason = run(code, LD_LIBRARY_PATH=tmp_path)
    assert missing == []
    assert reason.startswith(f"{tmp_path}/libcuda.so.1 is the CUDA toolkit's stub, not the driver")
