"""The audit on wheels from the index: the faults that they are known to have, and no others."""

import io
import zipfile

import pytest
from elftools.elf.elffile import ELFFile
from fixture_wheels import published_wheel

from ci.manual import block
from ferrule_tools.audit import audit_wheel, render

pytestmark = pytest.mark.slow

SOUND = [
    "numpy==2.2.6",
    "cryptography==46.0.3",
    "cffi==2.1.1",
    "grpcio==1.86.1",
    "h5py==3.16.0",
    "lxml==6.2.1",
    "matplotlib==3.11.2",
    "onnxruntime==1.32.0",
    "orjson==3.13.0",
    "pandas==3.1.2",
    "pillow==13.0.0",
    "psutil==7.2.2",
    "psycopg2-binary==2.9.13",
    "pydantic-core==2.50.5",
    "pyzmq==27.3.0",
    "ruff==0.17.8",
    "scikit-learn==1.9.1",
    "tokenizers==1.0.0",
    "uvloop==0.24.0",
]


def errors(report, rule):
    return [finding for finding in report.errors if finding.rule == rule]


def independently(wheel, finding):
    with zipfile.ZipFile(wheel) as archive:
        return ELFFile(io.BytesIO(archive.read(finding.file)))


@pytest.mark.parametrize("requirement", SOUND)
def test_a_sound_wheel_gives_no_error(requirement):
    report = audit_wheel(published_wheel(requirement))
    assert report.binaries and report.ok, render(report)


@pytest.mark.parametrize(
    "platform", ["manylinux2014_aarch64", "manylinux2014_i686", "musllinux_1_1_x86_64"]
)
def test_other_cpus_and_musl(platform):
    report = audit_wheel(published_wheel("pyzmq==26.4.0", platforms=[platform]))
    assert report.binaries and report.ok, render(report)


def test_torchmonarch():
    report = audit_wheel(published_wheel("torchmonarch==0.7.0"))
    assert {finding.rule for finding in report.errors} == {"needed", "glibc", "rpath"}
    assert report.glibc == "2.28"
    assert "statx@GLIBC_2.28" in errors(report, "glibc")[0].message
    assert ["libtorch.so" in finding.names for finding in errors(report, "needed")] == [True, True]
    assert "/opt/conda/envs/venv/lib" in errors(report, "rpath")[0].names
    assert len(render(report).splitlines()) <= 30


@pytest.mark.parametrize(
    ("version", "abi", "cuda", "loads", "fails"),
    [("0.23.0", "c++", 12, "2.8", "2.14"), ("0.29.2", "stable", 13, "2.14", "2.8")],
)
def test_torchvision(version, abi, cuda, loads, fails):
    wheel = published_wheel(f"torchvision=={version}", python="3.12")
    report = audit_wheel(wheel)
    assert (report.torch.abi, report.torch.cuda, report.torch.cuda_torch) == (abi, cuda, True)
    assert loads in report.torch.may_load and fails in report.torch.cannot_load
    assert {"sm_80", "sm_90"} <= set(report.gpu_architectures)
    assert not [finding for finding in report.findings if finding.rule in ("torch", "needed")]
    (finding,) = report.errors
    assert finding.rule == "rpath"
    assert search_path(independently(wheel, finding)).startswith("/__w/_temp/conda_environment")
    assert block("audit-torch.md", "may load on").shows(render(report)) == (abi == "c++")


def test_ctranslate2():
    wheel = published_wheel("ctranslate2==4.4.0")
    search, executable = audit_wheel(wheel).errors
    assert (executable.rule, search.rule) == ("execstack", "rpath")
    (stack,) = independently(wheel, executable).iter_segments("PT_GNU_STACK")
    assert stack["p_flags"] & 1
    # Relative to the working directory, where $ORIGIN was meant.
    assert search_path(independently(wheel, search)) == "ctranslate2.libs"


@pytest.mark.parametrize(
    ("requirement", "path"),
    [("scipy==1.17.1", "/opt/_internal/cpython"), ("shapely==2.2.0", "/usr/local/lib64")],
)
def test_one_module_keeps_its_builders_search_path(requirement, path):
    wheel = published_wheel(requirement)
    (finding,) = audit_wheel(wheel).errors
    assert finding.rule == "rpath"
    assert path in search_path(independently(wheel, finding))


def test_lightgbm_expects_the_machine_to_have_openmp():
    wheel = published_wheel("lightgbm==4.7.0")
    (finding,) = audit_wheel(wheel).errors
    assert (finding.rule, finding.names) == ("needed", ("libgomp.so.1",))
    tags = independently(wheel, finding).get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
    assert "libgomp.so.1" in [tag.needed for tag in tags]
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if "gomp" in name]


def search_path(file):
    tags = file.get_section_by_name(".dynamic").iter_tags()
    return "".join(getattr(tag, "rpath", "") + getattr(tag, "runpath", "") for tag in tags)
