"""Each check of the gate, on a wheel made to break it."""

import sys
from pathlib import Path

import pytest
from fixture_wheels import CPU, EXTENSION, compile_c, extension, library, native_wheel
from test_audit_rules import CALLS_MEMFD, FAULTS

from ferrule_tools.audit import Finding
from ferrule_tools.config import Allow, Config, load_config
from ferrule_tools.errors import ToolError
from ferrule_tools.progress import step
from ferrule_tools.toolchain.target import Target
from ferrule_tools.wheel import gate, statics
from ferrule_tools.wheel.plan import build_series
from ferrule_tools.wheel.project import load_project

STRICT = Config(strict=True, abi3="cp310")


def check(wheel, config=STRICT):
    return gate.check(wheel, Target(), "3.12", config, wheel.parent)


def linked_to(soname):
    return compile_c(extension("helper()", "int helper(void);"), link=[library(soname)])


def test_a_sound_wheel_passes_and_its_ldd_is_printed(tmp_path, capsys):
    assert check(
        native_wheel(tmp_path, compile_c(extension("puts(0)", "int puts(const char *);")))
    ).ok
    assert "libc.so.6 => " in capsys.readouterr().err


@pytest.mark.parametrize(
    "tag",
    [
        f"cp311-abi3-manylinux_2_17_{CPU}",
        f"cp310-cp310-manylinux_2_17_{CPU}",
        f"cp310-abi3-manylinux_2_28_{CPU}",
    ],
)
def test_another_tag(tmp_path, tag):
    with pytest.raises(ToolError, match="is not tagged cp310-abi3-manylinux_2_17"):
        check(native_wheel(tmp_path, tag=tag))


def test_a_build_for_3_15_must_be_tagged_abi3t(tmp_path):
    config = Config(abi3="cp310", abi3t="cp315")
    old, new = (
        tmp_path / f"demo-1.0-{tag}-manylinux_2_17_{CPU}.whl"
        for tag in ("cp310-abi3", "cp315-abi3.abi3t")
    )
    gate.check_tag(old, Target(), "3.12", config)
    gate.check_tag(new, Target(), "3.15", config)
    with pytest.raises(ToolError, match="is not tagged cp315-abi3t"):
        gate.check_tag(old, Target(), "3.15", config)
    with pytest.raises(ToolError, match="is not tagged cp310-abi3"):
        gate.check_tag(new, Target(), "3.12", config)


@pytest.mark.parametrize(
    ("python", "series"),
    [(None, "3.12"), ("3.14", "3.12"), ("3.14t", "3.14t"), ("3.15", "3.15"), ("3.16t", "3.15")],
)
def test_the_python_that_builds_each_of_the_runtimes_wheels(checkout, python, series):
    assert build_series(load_project(checkout), python) == series


@pytest.mark.parametrize("value", ["cp314", "3.15", ""])
def test_abi3t_names_a_python_that_has_it(tmp_path, value):
    (file := tmp_path / "pyproject.toml").write_text(f"[tool.ferrule]\nabi3t = '{value}'")
    with pytest.raises(ToolError, match='"cp315" or later'):
        load_config(file)


@pytest.mark.parametrize("rule", ["needed", "glibc", "undefined", "rpath", "execstack", "abi3"])
def test_a_fault_that_the_audit_finds(tmp_path, rule):
    _, said, fault = FAULTS[rule]
    with pytest.raises(ToolError, match="fails the audit") as caught:
        check(native_wheel(tmp_path, **fault()))
    assert said in " ".join(caught.value.detail.split())


def test_an_export_other_than_pyinit(tmp_path):
    with pytest.raises(ToolError, match="leaked"):
        check(native_wheel(tmp_path, compile_c(extension(top="void leaked(void) {}"))))


def test_libpython(tmp_path):
    with pytest.raises(ToolError, match="libpython3"):
        check(native_wheel(tmp_path, linked_to("libpython3.12.so.1.0")))


def test_a_search_path_that_nothing_needs(tmp_path):
    with pytest.raises(ToolError, match="has a search path"):
        check(native_wheel(tmp_path, compile_c(EXTENSION, "-Wl,-rpath,$ORIGIN")))


def test_a_library_that_manylinux_allows_but_ldd_must_not_show(tmp_path):
    wheel = native_wheel(tmp_path, linked_to("libz.so.1"))
    with pytest.raises(ToolError, match=r"needs libz\.so\.1, beyond glibc"), step("ldd") as current:
        gate.check_ldd(current, wheel, tmp_path)


@pytest.mark.parametrize(
    ("module", "said"),
    [
        (lambda: linked_to("libibverbs.so.1"), "would copy libibverbs.so.1"),
        (lambda: compile_c(CALLS_MEMFD, glibc="2.28"), "to be manylinux_2_27"),
    ],
)
def test_auditwheel_disagrees(tmp_path, module, said):
    wheel = native_wheel(tmp_path, module())
    with pytest.raises(ToolError, match=said), step("auditwheel") as current:
        gate.check_auditwheel(current, wheel, Target(), tmp_path)


def test_a_buffer_that_moves_no_bytes_fails_the_smoke_test(tmp_path, checkout):
    idle = "class TCPBuffer:\n    def __init__(self, *_): pass\n"
    idle += "    read_into = write_from = drop = get = lambda self, *_: self\n"
    wheel = native_wheel(tmp_path, files={"ferrule/__init__.py": "", "ferrule/buffer.py": idle})
    with pytest.raises(ToolError, match="did not write back the bytes"):
        gate.check_smoke_test(wheel, Path(sys.executable), checkout / "ci/smoke_test.py", tmp_path)


def allowing(rule, strict=True):
    return Config(strict=strict, allow=(Allow(rule, "a test"),))


def test_an_allowed_library_passes_each_check(tmp_path, capsys):
    assert check(native_wheel(tmp_path, linked_to("libsqlite3.so.0")), allowing("needed")).allowed
    said = capsys.readouterr().err
    assert "auditwheel: manylinux_2_" in said
    assert "libsqlite3.so.0 => " in said


def test_an_allowed_glibc_symbol_passes_each_check(tmp_path):
    assert check(native_wheel(tmp_path, compile_c(CALLS_MEMFD, glibc="2.28")), allowing("glibc")).ok


def test_allowing_an_export_does_not_waive_ldd(tmp_path):
    source = extension("helper()", "int helper(void); void leaked(void) {}")
    module = compile_c(source, link=[library("libz.so.1")])
    config = Config(strict=True, allow=(Allow("exports", "a test"), Allow("undefined", "a test")))
    with pytest.raises(ToolError, match=r"needs libz\.so\.1, beyond glibc"):
        check(native_wheel(tmp_path, module), config)


def test_allowing_one_library_waives_no_other(tmp_path):
    libraries = [library("libvendor.so.1"), library("libz.so.1")]
    module = compile_c(
        extension("helper()", "int helper(void);"), "-Wl,--no-as-needed", link=libraries
    )
    with pytest.raises(ToolError, match=r"needs libz\.so\.1, beyond glibc"):
        check(native_wheel(tmp_path, module), allowing("needed"))


def test_auditwheel_still_judges_the_symbols_beside_an_allowed_library(tmp_path):
    links = [library("libvendor.so.1")]
    wheel = native_wheel(
        tmp_path, compile_c(CALLS_MEMFD, "-Wl,--no-as-needed", glibc="2.28", link=links)
    )
    waived = [Finding("needed", "error", "any", "", "", ("libvendor.so.1",))]
    with pytest.raises(ToolError, match="to be manylinux_2_27"), step("auditwheel") as current:
        gate.check_auditwheel(current, wheel, Target(), tmp_path, waived)


def test_two_different_archives_of_one_name_are_refused(tmp_path):
    for name, text in {"one": "1", "same": "1", "two": "2"}.items():
        (tmp_path / f"clash-{name}/lib").mkdir(parents=True)
        (tmp_path / f"clash-{name}/lib/libx.a").write_text(text)
    one, same, two = ((name, tmp_path / f"clash-{name}") for name in ("one", "same", "two"))
    assert (statics.merge([one, same]) / "lib/libx.a").read_text() == "1"
    with pytest.raises(ToolError, match=r"lib/libx\.a in one, and lib/libx\.a in two"):
        statics.merge([one, two])
