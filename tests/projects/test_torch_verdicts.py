"""The audit's and the doctor's verdicts on PyPI's torch extensions, beside real imports."""

import json
import re
import subprocess
import zipfile

import pytest
from fixture_wheels import published_wheel

from ci.manual import PAGES
from ferrule_tools.audit import audit_wheel, glibc_table, render
from ferrule_tools.audit.gpu_code import gpu_architectures
from ferrule_tools.conda import conda_environment
from ferrule_tools.matrix.cells import select
from ferrule_tools.matrix.environments import environment

pytestmark = pytest.mark.timeout(1800)

TORCHES = ["2.3", "2.4", "2.7", "2.8", "2.10", "2.13", "pypi-2.8"]
# Each wheel's package, and the libraries that it loads first, in order.
LOADED = {
    "torchvision==0.19.1": ("torchvision", ["_C.so"]),
    "torchvision==0.23.0": ("torchvision", ["_C.so"]),
    "torchvision==0.29.2": ("torchvision", ["_C_stable.so"]),
    "torchaudio==2.8.0": ("torchaudio", ["lib/libtorchaudio.so", "lib/_torchaudio.so"]),
    "torchaudio==2.11.0": ("torchaudio", ["lib/libtorchaudio.abi3.so"]),
    "torchtext==0.18.0": ("torchtext", ["lib/libtorchtext.so", "_torchtext.so"]),
    "torchrl==0.14.1": ("torchrl", ["_torchrl.cpython-312-x86_64-linux-gnu.so"]),
    "torchdtw==0.4.2": ("torchdtw", ["_C.abi3.so"]),
    "fbgemm-gpu-cpu==1.3.0": ("fbgemm_gpu", ["fbgemm_gpu_py.so"]),
    "xformers==0.0.35": ("xformers", ["_C.so"]),
}
# The rules that give an error. The manual says why each is right.
ERRORS = {
    "torchvision==0.19.1": {"glibc", "rpath"},
    "torchaudio==2.8.0": {"needed"},
    "torchaudio==2.11.0": {"needed", "rpath"},
    "torchtext==0.18.0": {"glibc", "torch"},
    "torchrl==0.14.1": {"torch", "rpath"},
    "torchdtw==0.4.2": set(),
    "fbgemm-gpu-cpu==1.3.0": {"needed", "glibc"},
    "xformers==0.0.32.post2": set(),
    "xformers==0.0.35": set(),
    "torchao==0.18.0": {"needed"},
    "torchcodec==0.17.0": {"needed"},
    "torch-c-dlpack-ext==0.1.5": {"torch"},
}
# Each trial runs in a child of a process that has imported torch, and prints its error or "".
TRIALS = """
import json, os, sys, torch, traceback
print(json.dumps([torch.version.cuda, torch._C._GLIBCXX_USE_CXX11_ABI]), flush=True)
for folder, code in json.loads(sys.argv[1]):
    if not os.fork():
        sys.path.insert(0, folder)
        out, error = os.dup(1), ""
        os.dup2(2, 1)
        try:
            exec(code)
        except BaseException:
            error = traceback.format_exc()
        os.write(out, json.dumps(error).encode() + b"\\n")
        os._exit(0)
    if os.wait()[1]:
        print('"crashed"', flush=True)
"""
FROM_THE_LOADER = re.compile(
    "undefined symbol|cannot open shared object file|version `.*' not found"
)


def wheel_of(requirement):
    platforms = [
        f"manylinux{glibc}_x86_64" for glibc in ("1", "2014", "_2_24", "_2_27", "_2_28", "_2_34")
    ]
    return published_wheel(requirement, python="3.12", platforms=platforms)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folders = {requirement: tmp_path_factory.mktemp("wheel") for requirement in LOADED}
    for requirement, folder in folders.items():
        with zipfile.ZipFile(wheel_of(requirement)) as wheel:
            wheel.extractall(folder)
    return folders


def predicted(needs, release, cuda, new_strings):
    """Why the audit's report says that the wheel, or a part of it, does not load on that build."""
    if release in needs.cannot_load:
        return "release"
    if needs.string_abi == ("old" if new_strings else "new"):
        return "strings"
    if needs.cuda_torch and str(needs.cuda) != (cuda or "").partition(".")[0]:
        return "CUDA"
    return None


def manuals_column(torch):
    section = PAGES["audit-results.md"].read_text().partition("## Checked against real imports")[2]
    head, _, *rows = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in section.partition("\n## ")[0].splitlines()
        if line.startswith("|")
    ]
    column = head.index(torch.replace("pypi-", "PyPI "))
    return {row[0].replace(" ", "=="): row[column] for row in rows}


@pytest.mark.parametrize("torch", TORCHES)
def test_the_verdicts_agree_with_real_imports(torch, unpacked, tools):
    trials = []
    for requirement, (package, files) in LOADED.items():
        folder = unpacked[requirement]
        loads = [f"torch.ops.load_library({str(folder / package / file)!r})" for file in files]
        trials += [(str(folder), "\n".join(loads)), (str(folder), f"import {package}")]
    seen = {}
    with environment(select(f"{torch}/3.12")[0], ["pillow", "requests", "tqdm"]) as env:
        command = [env.executable, "-c", TRIALS, json.dumps(trials)]
        output = subprocess.check_output(command, env=env.variables(), text=True)
        build, *errors = map(json.loads, output.splitlines())
        (site,) = env.executable.parents[1].glob("lib/*/site-packages")
        for requirement, loading, importing in zip(LOADED, errors[::2], errors[1::2], strict=True):
            assert not loading or FROM_THE_LOADER.search(loading), loading
            assert loading or not FROM_THE_LOADER.search(importing), importing
            needs = audit_wheel(wheel_of(requirement)).torch
            why = predicted(needs, torch.removeprefix("pypi-"), *build)
            assert loading or why != "release", f"{requirement} loads"
            assert why or not loading, loading
            (site / "wheel.pth").write_text(str(unpacked[requirement]))
            name = requirement.partition("==")[0]
            said = tools("doctor", "--python", env.executable, name, status=int(bool(loading)))
            print(said.stdout)
            seen[requirement] = why if loading else "**loads**"
    print("column", torch, json.dumps(seen))
    assert seen == manuals_column(torch)


@pytest.mark.parametrize("requirement", ERRORS)
def test_the_errors_of_published_wheels(requirement):
    report = audit_wheel(wheel_of(requirement))
    assert {finding.rule for finding in report.errors} == ERRORS[requirement], render(report)


@pytest.mark.parametrize(
    "requirement", ["torchvision==0.23.0", "torchvision==0.29.2", "xformers==0.0.35"]
)
def test_the_gpu_architectures_are_those_that_cuobjdump_lists(requirement, unpacked):
    package, (file,) = LOADED[requirement]
    path = unpacked[requirement] / package / file
    cuobjdump = conda_environment("cuobjdump", ["cuda-cuobjdump >=13"]) / "bin/cuobjdump"
    listing = subprocess.check_output([cuobjdump, "--list-elf", "--list-ptx", path], text=True)
    found = re.findall(r"\.sm_(\w+)\.(cubin|ptx)$", listing, re.MULTILINE)
    listed = {f"{'sm' if kind == 'cubin' else 'compute'}_{number}" for number, kind in found}
    assert listed and set(gpu_architectures(path)) == listed


def test_the_table_of_glibcs_libraries_is_what_its_script_writes():
    assert glibc_table.PLACES.read_text() == glibc_table.places()
