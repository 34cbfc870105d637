"""`--torch`, `--cuda` and `--cuda-arch` as users write them, and builds that cannot be joined."""

import os
import runpy
import sys
import zipfile

import pytest
from fixture_wheels import make_wheel
from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from torch_kit import dist_info

from ferrule_tools.cuda.toolkit import WRAPPER, parse_arches
from ferrule_tools.errors import ToolError
from ferrule_tools.progress import Step
from ferrule_tools.pytorch.merge import Build, merge
from ferrule_tools.pytorch.releases import Served, find_releases, specifier
from ferrule_tools.pytorch.stand_ins import Tools


@given(
    st.dictionaries(st.integers(7, 20), st.integers(0, 2), min_size=1),
    st.booleans(),
    st.integers(0, 25),
    st.integers(0, 3),
)
def test_the_requirement_admits_exactly_what_the_builds_serve(patches, stable, minor, patch):
    last = max(patches)
    builds = [
        Served(Version(f"2.{m}.{p}"), stable and m == last) for m, p in sorted(patches.items())
    ]
    served = patch >= patches[minor] if minor in patches else stable and minor > last
    for suffix in ("", "+cu128", ".post100"):
        if suffix != ".post100" or not any(patches.values()):
            assert (f"2.{minor}.{patch}{suffix}" in SpecifierSet(specifier(builds))) == served


def test_lists_and_ranges_are_read_in_any_order():
    found = find_releases(" 2.14, 2.8 - 2.10,2.9,2.7.1", "x86_64", "3.12")
    assert [str(each.version) for each in found] == ["2.7.1", "2.8.0", "2.9.0", "2.10.0", "2.14.0"]


def test_gpus_are_read_as_torch_cmake_and_nvcc_write_them():
    assert parse_arches("12.0+PTX;sm_90a, 80 8.0") == ["80", "90a", "120"]


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/setup.py").write_text("from torch.utils.cpp_extension import CppExtension")
    return tmp_path / "project"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("--torch 2.99", "has no torch 2.99"),
        ("--torch 2.10-2.99", "has no torch 2.99"),
        ("--torch 2.10.7", "has no torch 2.10.7 for x86_64.\nIt has these: 2.10.0"),
        ("--torch 2.6,2.10", "Cannot build for torch 2.6"),
        ("--torch 2.14-2.10", "runs backwards"),
        ("--torch latest", "'latest', which is not a release"),
        ("--torch=", "'', which is not a release"),
        ("--torch 2.10,2.16 --python 3.10", "torch 2.16 has no wheel for Python 3.10"),
        ("--torch 2.10 --compiler clang", "clang cannot build for torch"),
        ("--torch 2.10 --glibc 2.17", "needs glibc 2.28"),
        ("--torch 2.10,2.14 --cuda 12.9", "torch 2.14 is built with CUDA 13.0"),
        ("--cuda 11.8", "Cannot build with CUDA '11.8'"),
        ("--cuda auto", "With --torch, `auto`"),
        ("--cuda 12.9 --compiler clang", "CUDA 12.9 does not fit clang"),
        ("--cuda 12.6 --arch aarch64", "CUDA 12.6 needs GCC 13 or older"),
        ("--cuda 12.9 --cuda-arch a100", "'a100', which is not a GPU architecture"),
        ("--cuda 12.9 --cuda-arch 80,35", "CUDA 12.9 cannot compile for sm_35"),
        ("--cuda-arch 80", "without --cuda"),
    ],
)
def test_bad_options_are_refused_before_anything_is_built(tools, project, options, says):
    said = tools("wheel", project, "-o", project / "dist", *options.split(), status=2).stderr
    assert says in said
    assert "> build" not in said
    assert not (project / "dist").exists()


@pytest.mark.slow
def test_a_torch_project_is_given_its_command(tools, project):
    (project / "kernel.cu").touch()
    said = tools("wheel", project, "-o", "my out", status=1).stderr
    assert f"ferrule-tools wheel {project} -o 'my out' --torch 2.10\n" in said
    assert "--cuda auto" in said


def gencodes(*numbers, ptx):
    code = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in numbers]
    return [*code, f"-gencode=arch=compute_{ptx},code=compute_{ptx}"]


@pytest.mark.parametrize(
    ("own", "given_by_user", "expected"),
    [
        ("", False, gencodes(80, 90, ptx=90)),
        ("-arch=native", False, gencodes(80, 90, ptx=90)),
        ("-arch sm_70", False, ["-arch", "sm_70"]),
        ("-gencode arch=compute_70,code=sm_70", True, gencodes(80, 90, ptx=90)),
        ("--generate-code=arch=compute_89,code=[sm_89]", True, gencodes(90, ptx=90)),
        ("-arch=sm_90a", True, ["-arch=sm_90a"]),
    ],
)
def test_the_gpus_that_nvcc_compiles_for(own, given_by_user, expected):
    nvcc = runpy.run_path(WRAPPER)
    kept, taken = nvcc["take"](["-Xptxas", "-arch", *own.split(), "a.cu"], nvcc["_TARGET"])
    assert kept == ["-Xptxas", "-arch", "a.cu"]
    assert nvcc["targets"](taken, ["80", "90"], given_by_user, False) == expected


@pytest.fixture
def joined(tmp_path):
    """Joins wheels for 2.9 and 2.10, each given as the arguments of `make_wheel`."""

    def join(*wheels):
        builds = []
        for release, (files, more) in zip(("2.9", "2.10"), wheels, strict=True):
            (folder := tmp_path / f"for-{release}").mkdir()
            served = Served(Version(f"{release}.0"), stable=False)
            builds.append(Build(make_wheel(folder, files, **more), None, served, None, {}))
        tools = Tools(Step("join"), {**os.environ, "SOURCE_DATE_EPOCH": "315532800"}, tmp_path)
        return merge(tools, builds, sys.executable, tmp_path)

    return join


@pytest.mark.parametrize(
    ("first", "second", "says"),
    [
        (({"p/a.json": "1"}, {}), ({"p/a.json": "2"}, {}), "p/a.json depends on the release"),
        (
            ({"p/a.py": ""}, {}),
            ({"p/a.py": "", "p/b.py": ""}, {}),
            "p/b.py is in the build for torch 2.10",
        ),
        (({}, {"requires": ["vision==1"]}), ({}, {"requires": ["vision==2"]}), "vision==2"),
        (({}, {"version": "1.0"}), ({}, {"version": "1.1"}), "Version: 1.1"),
        (
            ({"demo-1.0.data/scripts/run.py": "1"}, {}),
            ({"demo-1.0.data/scripts/run.py": "2"}, {}),
            "scripts/run.py depends on the release",
        ),
    ],
)
def test_what_cannot_be_chosen_at_load_is_refused_by_name(joined, first, second, says):
    with pytest.raises(ToolError) as raised:
        joined(first, second)
    assert says in str(raised.value)


def test_only_the_requirement_on_torch_itself_is_replaced(joined):
    others = ["torchvision", 'torch[opt]>=2; extra == "fast"']
    wheel = joined(
        *(
            (
                {f"demo-1.0+t{n}.data/scripts/run": "same"},
                {"version": f"1.0+t{n}", "requires": [f"Torch==2.{n}", *others]},
            )
            for n in (9, 10)
        )
    )
    lines = dist_info(wheel, "METADATA").decode().splitlines()
    requires = [line.partition(" ")[2] for line in lines if line.startswith("Requires-Dist")]
    assert requires == ["torch>=2.9,<2.11", *others]
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read("demo-1.0.data/scripts/run") == b"same"
