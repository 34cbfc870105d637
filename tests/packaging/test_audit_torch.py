"""The audit's verdicts on torch, for extensions that import its real symbols."""

import json
import struct

import pytest
from fixture_wheels import CPU, MODULE, compile_c, extension, make_wheel, native_wheel
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from packaging.version import Version
from test_audit_rules import torch_module

from ci.manual import block
from ferrule_tools.audit import audit_wheel, render, torch_table
from ferrule_tools.audit.demangle import demangled
from ferrule_tools.audit.gpu_code import GpuCode, gpu_architectures
from ferrule_tools.audit.torch_abi import abi_of
from ferrule_tools.audit.torch_table.__main__ import check, regenerate
from ferrule_tools.audit.torch_table.survey import Library, Published
from ferrule_tools.audit.torch_verdict import Loads, releases, requirement_for, versions
from ferrule_tools.config import Allow
from ferrule_tools.errors import ToolError

STABLE_2_10 = "torch_library_impl"
CXX_2_10 = "_ZNK3c1010TensorImpl15decref_pyobjectEv"
CXX_UNTIL_2_12 = "_ZN3c104impl3cow23materialize_cow_storageERNS_11StorageImplE"
OLD_STRINGS = "_ZN3c106detail14torchCheckFailEPKcS2_jRKSs"
NEW_STRINGS = (
    "_ZN3c106detail14torchCheckFailEPKcS2_jRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
)
LIBCXX_STRINGS = (
    "_ZN3c106detail14torchCheckFailEPKcS2_jRKNSt3__112basic_stringIcNS3_11char_traitsIcEENS3_"
    "9allocatorIcEEEE"
)
ON_CUDA = "_ZN3c104cuda12device_countEv"
IN_PYTHON = "THPVariableClass"
INVENTED = "_ZN2at8inventedEv"


def between(first, last=None):
    known = releases()
    return known[known.index(first) : known.index(last or known[-1]) + 1]


@pytest.fixture
def audit(tmp_path):
    def run(symbols, requires, libraries=("libtorch.so",), cpu="x86_64", allow=()):
        module = torch_module(symbols, libraries, cpu=cpu)
        options = {"requires": requires, "tag": f"cp310-abi3-manylinux_2_28_{cpu}"}
        return audit_wheel(native_wheel(tmp_path, module, **options), allow=allow)

    return run


@pytest.mark.parametrize("cpu", ["x86_64", "aarch64"])
def test_a_stable_extension_serves_its_release_and_later_ones(audit, cpu):
    report = audit([STABLE_2_10], ["torch>=2.10"], cpu=cpu)
    assert report.findings == ()
    assert report.to_json()["needs"]["torch"] == {
        "abi": "stable",
        "string_abi": None,
        "cuda": None,
        "cuda_torch": False,
        "cannot_load": between("2.0", "2.9"),
        "may_load": between("2.10"),
        "unknown": [],
        "builds": [],
        "newest_known": releases()[-1],
    }
    assert f"unknown: releases after {releases()[-1]}" in render(report)
    assert "no proof" not in render(report)


def test_a_wheel_without_torch_needs_none(tmp_path):
    report = audit_wheel(native_wheel(tmp_path, requires=["torch"]))
    assert report.to_json()["needs"]["torch"] is None


def test_for_the_cxx_abi_resolving_is_no_proof(audit):
    report = audit([CXX_2_10, CXX_UNTIL_2_12], ["torch==2.10.*"])
    assert (report.findings, report.torch.abi) == ((), "c++")
    assert list(report.torch.may_load) == between("2.10", "2.12")
    assert "no proof" in render(report)
    (warning,) = audit([CXX_2_10], ["torch>=2.10"]).findings
    assert (warning.severity, "can still crash" in warning.message) == ("warning", True)


@pytest.mark.parametrize(
    ("symbols", "stated", "right"),
    [
        ([STABLE_2_10], "torch", "torch>=2.10"),
        ([STABLE_2_10], "Torch (>=2.9.1)", "torch>=2.10"),
        ([STABLE_2_10], "torch==2.9.1+cpu", "torch>=2.10"),
        ([CXX_2_10, CXX_UNTIL_2_12], "torch>=2.8", "torch>=2.10,<2.13"),
        ([CXX_2_10, CXX_UNTIL_2_12], "torch>=2.12", "torch==2.12.*"),
        ([OLD_STRINGS], "torch>=2.6", "torch==2.6.*"),
    ],
)
def test_a_requirement_that_admits_too_much_gets_the_right_one(audit, symbols, stated, right):
    (finding,) = audit(symbols, [stated]).errors
    assert finding.rule == "torch"
    assert set(finding.names) <= set(symbols)
    assert f"`{right}`" in finding.fix
    assert audit(symbols, [right]).ok


@pytest.mark.parametrize(
    "requires",
    [
        [],
        ["torchvision"],
        ['torch>=2.10; extra == "all"'],
        ['torch; platform_machine == "s390x"'],
        ["torch>>2", 'torch; os_name ~= "x"'],
    ],
)
def test_libtorch_is_missing_unless_torch_is_required(audit, requires):
    (finding,) = audit([STABLE_2_10], requires).findings
    assert (finding.rule, finding.names) == ("needed", ("libtorch.so",))
    assert "`torch>=2.10`" in finding.fix


def test_nvidias_libraries_come_with_torch_but_its_driver_does_not(audit):
    libraries = ["libtorch_cuda.so", "libcudart.so.12", "libcublas.so.12"]
    report = audit([STABLE_2_10, "cudaMalloc"], ["torch==2.10.0"], libraries)
    assert (report.findings, report.torch.cuda, report.torch.cuda_torch) == ((), 12, True)
    (warning,) = audit([STABLE_2_10], ["torch>=2.10"], libraries).findings
    assert "CUDA 12, but PyPI's torch 2.11 to" in warning.message
    (error,) = audit([STABLE_2_10], ["torch==2.10.0"], [*libraries, "libcuda.so.1"]).findings
    assert (error.rule, error.names) == ("needed", ("libcuda.so.1",))


def test_both_string_abis(audit):
    old = audit([OLD_STRINGS], ["torch==2.4.1"])
    assert (old.findings, list(old.torch.cannot_load)) == ((), between("2.7"))
    new = audit([NEW_STRINGS], ["torch==2.4.1"])
    (warning,) = new.findings
    assert (warning.severity, "has the old one" in warning.message) == ("warning", True)
    assert (old.torch.string_abi, new.torch.string_abi) == ("old", "new")
    # The table has no build of 2.2 with the new ABI, though such builds exist.
    assert (new.torch.cannot_load, new.torch.unknown) == ((), ("2.2",))


def test_a_build_that_the_table_lacks_is_unknown_and_not_ruled_out(audit):
    report = audit([ON_CUDA], ["torch==2.8.0"], ["libc10_cuda.so"], cpu="aarch64")
    assert report.ok and "2.8" in report.torch.unknown and "2.11" in report.torch.may_load
    report = audit([CXX_2_10, "_ZN3c103hip5countEv"], ["torch==2.10.0"], ["libtorch_hip.so"])
    assert report.ok and list(report.torch.unknown) == between("2.10")


def test_a_release_past_the_table_is_unknown(audit):
    (finding,) = audit([INVENTED], ["torch==2.99.*"]).findings
    assert (finding.severity, "was not checked" in finding.message) == ("warning", True)


@pytest.mark.parametrize(
    ("symbol", "requires", "said"),
    [
        (INVENTED, [], "at::invented(), which no torch from 2.0"),
        (INVENTED, ["torch==2.10.0"], "at::invented(), which no torch from 2.0"),
        (LIBCXX_STRINGS, ["torch==2.99.0"], "libc++"),
    ],
)
def test_a_symbol_of_no_release_cannot_be_allowed(audit, symbol, requires, said):
    allow = [Allow(rule, "a torch extension") for rule in ("torch", "needed", "undefined")]
    report = audit([symbol], requires, allow=allow)
    (finding,) = report.errors
    assert (finding.rule, finding.names, said in finding.message) == ("torch", (symbol,), True)
    assert list(report.torch.cannot_load) == releases()


@pytest.mark.parametrize("symbol", [IN_PYTHON, "_ZN4demo6forgotEv", "_ZSt21ios_base_library_initv"])
def test_libtorch_does_not_hide_what_it_cannot_provide(audit, symbol):
    (finding,) = audit([symbol], ["torch==2.10.0"]).findings
    assert (finding.rule, finding.names) == ("undefined", (symbol,))


def several_builds(folder, requirement, manifest=None, last_abi="c++"):
    """A wheel laid out as `wheel --torch 2.6,2.10` lays it out."""
    libraries = {"2.6": [NEW_STRINGS], "2.10": [CXX_2_10 if last_abi == "c++" else STABLE_2_10]}
    paths = {release: f"demo.torch/{release}/_native-ab.so" for release in libraries}
    builds = [
        {
            "torch": f"{release}.0",
            "abi": last_abi if release == "2.10" else "c++",
            "libraries": [{"selector": MODULE, "library": path}],
        }
        for release, path in paths.items()
    ]
    files = {paths[release]: torch_module(symbols) for release, symbols in libraries.items()}
    text = manifest or json.dumps({"version": 1, "abi": "c++", "builds": builds})
    files["demo-1.0.dist-info/ferrule-torch.json"] = text
    tag = f"cp310-abi3-manylinux_2_28_{CPU}"
    return native_wheel(folder, files=files, requires=[requirement], tag=tag)


def test_a_wheel_with_several_builds_serves_exactly_their_releases(tmp_path):
    (finding,) = audit_wheel(several_builds(tmp_path, "torch>=2.6,<2.11")).errors
    assert (finding.file, "torch 2.7 to 2.9" in finding.message) == (MODULE, True)
    right = "torch>=2.6,<2.11,!=2.7.*,!=2.8.*,!=2.9.*"
    assert finding.fix == f"Require `{right}`."
    report = audit_wheel(several_builds(tmp_path, right))
    assert report.ok and report.torch.may_load == ("2.6", "2.10")


def test_a_last_build_on_the_stable_abi_serves_later_releases(tmp_path):
    report = audit_wheel(several_builds(tmp_path, "torch>=2.6", last_abi="stable"))
    assert list(report.torch.may_load) == ["2.6", *between("2.10")]
    assert report.errors[0].fix == "Require `torch>=2.6,!=2.7.*,!=2.8.*,!=2.9.*`."
    assert audit_wheel(several_builds(tmp_path, "torch>=2.10", last_abi="stable")).findings == ()


@pytest.mark.parametrize("manifest", ["{", "[]", '{"version": 2}', '{"version": 1, "builds": [1]}'])
def test_an_unreadable_list_of_builds_is_reported(manifest, tmp_path):
    report = audit_wheel(several_builds(tmp_path, "torch==2.10.*", manifest))
    assert [f.file for f in report.findings] == ["ferrule-torch.json"]


def test_other_wheels_with_a_file_for_each_release_need_only_one_to_load(tmp_path):
    old, new = torch_module([OLD_STRINGS]), torch_module([CXX_2_10])
    for names, loads in (("torch24", "torch2_10"), True), (("first", "second"), False):
        files = {f"demo/{names[0]}.so": old, f"demo/{names[1]}.so": new}
        report = audit_wheel(make_wheel(tmp_path, files, requires=["torch==2.10.0"]))
        assert (report.ok, "2.10" in report.torch.may_load) == (loads, loads)


def test_a_folder_for_each_release(tmp_path):
    files = {
        f"demo/torch-{release}/libops.so": torch_module([CXX_2_10]) for release in ("2.10", "2.11")
    }
    files["demo/torch-2.10/libstream.so"] = torch_module(
        [CXX_UNTIL_2_12], ["libc10.so", "libcudart.so.12"]
    )
    report = audit_wheel(make_wheel(tmp_path, files, requires=["torch>=2.10,<2.12"]))
    assert report.findings == ()
    assert report.torch.may_load == report.torch.builds == ("2.10", "2.11")
    assert "2.12" in report.torch.unknown
    assert "has builds for: 2.10, 2.11" in render(report)


def test_openmp_comes_with_torch_unless_torch_has_renamed_it(audit):
    libraries = ["libtorch.so", "libgomp.so.1"]
    assert audit([], ["torch==2.10.0"], libraries).findings == ()
    (warning,) = audit([], ["torch==2.4.1"], libraries).findings
    assert (warning.severity, "libgomp1" in warning.fix) == ("warning", True)


@given(st.lists(st.sampled_from(Loads), min_size=len(versions()), max_size=len(versions())))
def test_the_suggested_requirement_admits_all_that_may_load_and_none_that_cannot(outcomes):
    verdicts = dict(zip(versions(), outcomes, strict=True))
    for open_ended in (True, False):
        if (text := requirement_for(verdicts, open_ended)) is None:
            assert Loads.MAYBE not in outcomes
            continue
        admitted = Requirement(text).specifier
        for version, loads in verdicts.items():
            assert loads == Loads.UNKNOWN or (version in admitted) == (loads == Loads.MAYBE)


def test_the_abi_of_one_file(tmp_path):
    for symbols, abi in (([], None), ([STABLE_2_10], "stable"), ([STABLE_2_10, CXX_2_10], "c++")):
        (tmp_path / "file.so").write_bytes(torch_module(symbols))
        assert abi_of(tmp_path / "file.so") == abi


def fat_binary(*entries):
    """As nvcc lays it out. Real kernels are checked against cuobjdump in tests/projects."""
    body = b"".join(
        struct.pack("<HHIQ10xHI8xQ16x", kind, 0x101, 64, 100, 8, number, flags) + bytes(100)
        for kind, number, flags in entries
    )
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


KERNELS = fat_binary((2, 100, 0x11), (2, 80, 0x11)) + fat_binary((2, 90, 0x100011), (1, 90, 0x11))


def test_the_gpu_architectures_inside(tmp_path):
    data = f"const unsigned char kernels[] = {{{','.join(map(str, KERNELS))}}};"
    module = compile_c(extension(top=data))
    report = audit_wheel(native_wheel(tmp_path, module))
    (tmp_path / "file.so").write_bytes(module)
    expected = ["sm_80", "sm_90a", "sm_100", "compute_90"]
    assert report.to_json()["needs"]["gpu_architectures"] == expected
    assert gpu_architectures(tmp_path / "file.so") == expected
    assert "GPUs: sm_80, sm_90a" in render(report)


@given(st.binary(max_size=80), st.integers(1, 300))
def test_kernels_are_found_wherever_the_chunks_end(before, size):
    data, code = before + KERNELS[:12] + bytes(70) + KERNELS, GpuCode()
    for offset in range(0, len(data), size):
        code.feed(data[offset : offset + size], offset)
    assert (len(code.architectures), code.cuda) == (4, 12)


def test_demangling():
    assert demangled(NEW_STRINGS).endswith("unsigned int, std::__cxx11::string const&)")
    doubling = "_Z1fN1aIiEE" + "".join(
        f"S_IS{n}_S{n}_E" for n in "0123456789ABCDEFGHIJKLMNOPQRSTUV"
    )
    for name in ("plain", "_Znot a name", doubling):
        assert demangled(name) == name


def test_the_table_covers_every_release_cpu_and_kind_of_build():
    assert releases()[:17] == [f"2.{minor}" for minor in range(17)]
    for builds in versions().values():
        assert {b.arch for b in builds.values() if b.source == "pypi"} == {"x86_64", "aarch64"}
    kinds = {(build.new_strings, bool(build.cuda)) for build in torch_table.TABLE.builds}
    assert len(kinds) == 4
    assert (torch_table.FOLDER / "exports.xz").stat().st_size < 1_000_000


def published(version, exports=()):
    libraries = [Library("libc10.so", [], list(exports))]
    return Published(Version(version), "x86_64", "pypi", version, lambda: iter(libraries))


def test_the_table_gives_back_what_was_written(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    builds = [published("2.1.0", [NEW_STRINGS, CXX_2_10]), published("2.0.0", [CXX_2_10, "puts"])]
    regenerate(builds, tmp_path)
    table = torch_table.Table(tmp_path)
    assert [(str(b.version), b.new_strings) for b in table.builds] == [
        ("2.0.0", False),
        ("2.1.0", True),
    ]
    found = [table.look_up(name).builds for name in (NEW_STRINGS, CXX_2_10, INVENTED, "puts")]
    assert found == [0b10, 0b11, 0, 0]


def test_the_weekly_check_notices_a_new_release(checkout):
    check([published("2.10.0")])
    with pytest.raises(ToolError, match=r"lacks 2\.99\.0") as error:
        check([published("2.10.0"), published("2.99.0")])
    regenerating, checking = (
        line.partition(" #")[0].strip() for line in block("testing.md", "--check").lines
    )
    assert regenerating in error.value.fix
    assert checking in (checkout / ".github/workflows/weekly.yml").read_text()
