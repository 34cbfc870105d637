"""`ferrule-tools audit`: its output, its allowances, and wheels that cannot be read."""

import json
import os
import re
import struct
import threading
import tracemalloc
import zipfile
from contextlib import suppress

import pytest
from fixture_wheels import EXTENSION, MODULE, TAG, compile_c, library, make_wheel, native_wheel
from fuzzing import EDITS, edited, fuzz
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from test_audit_rules import FAULTS, linked_to

from ferrule_tools.audit import archive, audit_wheel, render, render_markdown, spool
from ferrule_tools.audit.show import literal
from ferrule_tools.cli import main
from ferrule_tools.errors import UsageError
from ferrule_tools.text import plain

NAME = f"demo-1.0-{TAG}.whl"


@pytest.fixture
def audit(capsys):
    def run(*arguments, status=0):
        ended = main(["audit", *map(str, arguments)])
        output = capsys.readouterr()
        assert ended == status, output
        return json.loads(output.out) if "--json" in arguments else output.out + output.err

    return run


def faulty(folder, rule):
    return native_wheel(folder / rule, **FAULTS[rule][2]())


def test_json_has_one_object_for_each_wheel(audit, tmp_path):
    sound, bad = audit(native_wheel(tmp_path), faulty(tmp_path, "needed"), "--json", status=1)
    assert (sound["wheel"], sound["ok"], sound["findings"]) == (NAME, True, [])
    assert bad["ok"] is False
    assert set(bad["findings"][0]) >= {"rule", "severity", "file", "message", "fix"}
    assert "libtorch.so" in bad["needs"]["libraries"]
    assert bad["space"]["largest"][0]["file"] == MODULE


def test_strict_fails_on_a_warning(audit, tmp_path):
    wheel = faulty(tmp_path, "static-tls")
    assert "ok (1 warning)" in audit(wheel)
    assert "FAILED" in audit(wheel, "--strict", status=1)


def test_an_unreadable_wheel_does_not_stop_the_others(audit, tmp_path):
    absent, sound = audit(tmp_path / "absent.whl", native_wheel(tmp_path), "--json", status=2)
    assert (absent["ok"], sound["ok"]) == (False, True)
    assert "Cannot read" in absent["error"]


def test_a_project_can_allow_a_finding(audit, tmp_path):
    wheel, config = faulty(tmp_path, "needed"), tmp_path / "pyproject.toml"

    def allowing(rule, file, status):
        entry = f'{{ rule = "{rule}", file = "{file}", reason = "a torch extension" }}'
        config.write_text(f"[tool.ferrule]\nallow = [{entry}]")
        return audit(wheel, "--strict", "--config", config, status=status)

    assert "(a torch extension)" in allowing("needed", "demo/_nat*.so", 0)
    assert "libtorch.so" in allowing("needed", "other/*", 1)
    assert "libtorch.so" in allowing("rpath", "*", 1)
    assert "Did you mean 'needed'" in allowing("neded", "*", 2)
    config.write_text("[tool.ferule]\nstrict = true")
    assert "sets nothing in [tool.ferrule]" in audit(wheel, "--config", config, status=1)


def test_repeats_are_grouped_to_fit_a_screen(audit, tmp_path):
    kinds = [linked_to(f"libabsent{n}.so", "-Wl,-rpath,/opt/lib") for n in range(5)]
    wheel = make_wheel(tmp_path, {f"demo/m{n}.abi3.so": kinds[n % 5] for n in range(200)})
    text = audit(wheel, status=1)
    assert len(text.splitlines()) <= 16
    assert max(map(len, text.splitlines())) < 300
    assert "and 80 more files" in text
    assert "demo/m199.abi3.so" in audit(wheel, "--all", status=1)
    assert len(audit(wheel, "--json", status=1)[0]["findings"]) == 400


def test_pure_python_passes_and_other_systems_are_not_covered(audit, tmp_path):
    assert ": ok\n" in audit(make_wheel(tmp_path, {"demo.py": ""}, tag="py3-none-any"), "--strict")
    for platform in ("macosx_11_0_arm64", "win_amd64"):
        wheel = make_wheel(tmp_path, {MODULE: "MZ"}, tag=f"cp311-cp311-{platform}")
        assert "not covered" in audit(wheel)
        assert audit(wheel, "--json", "--strict", status=1)[0]["covered"] is False


def test_objects_gpu_code_and_linker_scripts_are_not_libraries(tmp_path):
    cubin = bytearray(library("kernel"))
    struct.pack_into("<H", cubin, 18, 190)
    files = {
        "demo/part.o": compile_c(EXTENSION, "-c", shared=False),
        "demo/kernel.cubin": bytes(cubin),
        "demo/libscript.so": "INPUT(libscript.so.1)",
    }
    assert audit_wheel(make_wheel(tmp_path, files), strict=True).ok
    (finding,) = audit_wheel(make_wheel(tmp_path, {"demo/sample.bin": b"\x7fELF"})).findings
    assert (finding.severity, finding.file) == ("warning", "demo/sample.bin")


def with_entry_field(data, offset, layout, value):
    """Edits the first entry of the zip's directory."""
    data = bytearray(data)
    struct.pack_into(layout, data, data.index(b"PK\1\2") + offset, value)
    return data


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda data: b"", "not a zip"),
        (lambda data: b"<html>404</html>", "not a zip"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:-5], "cut short"),
        (lambda data: with_entry_field(data, 16, "<I", 1), "checksum"),
        (lambda data: with_entry_field(data, 24, "<I", 1), "size"),
        (lambda data: with_entry_field(data, 20, "<I", 1 << 30), "overlap"),
        (lambda data: with_entry_field(data, 42, "<I", 5), "not where"),
        (lambda data: with_entry_field(data, 8, "<H", 1), "encrypted"),
        (lambda data: data.replace(b"demo/__init__.py", b"demo/__evil__.py", 1), "another name"),
        (lambda data: with_entry_field(data, 10, "<H", zipfile.ZIP_BZIP2), "deflate"),
    ],
)
def test_a_damaged_archive(damage, said, audit, tmp_path):
    wheel = native_wheel(tmp_path)
    wheel.write_bytes(damage(wheel.read_bytes()))
    assert said in audit(wheel, status=2)


def test_what_is_not_a_wheel_file(audit, tmp_path):
    os.mkfifo(tmp_path / "pipe.whl")
    assert "not a file" in audit(tmp_path / "pipe.whl", status=2)
    assert "not a file" in audit(tmp_path, status=2)
    assert "not the name" in audit(native_wheel(tmp_path).rename(tmp_path / "x.zip"), status=2)


@pytest.mark.parametrize("length", [0, 10, 100, 1000])
def test_a_broken_elf_is_named(length, audit, tmp_path):
    said = audit(native_wheel(tmp_path, compile_c(EXTENSION)[:length]), status=2)
    assert f"{MODULE} in {NAME} is a broken ELF file" in said


def test_the_limits_are_checked_before_unpacking(audit, tmp_path):
    wheel = tmp_path / NAME
    with zipfile.ZipFile(wheel, "w") as bomb:
        bomb.writestr("bomb", "")
        bomb.infolist()[0].file_size = 17 << 30
    assert "17 GiB, over 16 GiB" in audit(wheel, status=2)

    zip64 = b"PK\6\6" + struct.pack("<QHHIIQQQQ", 44, 45, 45, 0, 0, 10**6, 10**6, 0, 0)
    wheel.write_bytes(zip64 + b"PK\6\7" + bytes(16) + b"PK\5\6" + bytes(18))
    assert "1,000,000 entries, over 200,000" in audit(wheel, status=2)


def test_a_directory_that_understates_its_entries(audit, tmp_path, monkeypatch):
    data = bytearray(native_wheel(tmp_path).read_bytes())
    struct.pack_into("<HH", data, len(data) - 14, 1, 1)
    (tmp_path / NAME).write_bytes(data)
    monkeypatch.setattr(archive, "MAX_ENTRIES", 3)
    assert "5 entries, over 3" in audit(tmp_path / NAME, status=2)


@pytest.fixture(params=[1, 2, 4])
def cores(request, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(request.param))


def large_wheel(folder):
    """Members on either side of a whole chunk, and of each size that has its own way."""
    sizes = [0, 1, 300_000, *((n << 20) + more for n in (1, 2, 5) for more in (-1, 0, 1))]
    files = {f"demo/{size}": (b"0123456" * size)[:size] for size in sizes}
    padding = bytes(12 << 20) + b"/home/builder/src/a.c\0"
    return native_wheel(folder, linked_to("libtorch.so") + padding, files)


def test_any_number_of_cores_gives_the_same_findings(cores, tmp_path):
    found = [(f.rule, f.names) for f in audit_wheel(large_wheel(tmp_path)).findings]
    assert found == [("needed", ("libtorch.so",)), ("build-paths", ("/home/builder/src/a.c",))]


@pytest.mark.parametrize("name", [MODULE, f"demo/{5 << 20}", "demo/1"])
def test_damage_is_found_on_whichever_thread_and_leaves_none(cores, name, tmp_path):
    wheel, threads = large_wheel(tmp_path), set(threading.enumerate())
    data = bytearray(wheel.read_bytes())
    data[data.rindex(name.encode() + b"PK\1\2") - 30] ^= 1  # the entry's CRC
    wheel.write_bytes(data)
    with pytest.raises(UsageError, match=f"{name} does not match its size or checksum"):
        audit_wheel(wheel)
    assert set(threading.enumerate()) <= threads


def test_a_large_library_is_streamed(tmp_path):
    wheel = native_wheel(tmp_path, compile_c(EXTENSION) + bytes(200 << 20))
    audit_wheel(native_wheel(tmp_path / "warm"))
    tracemalloc.start()
    try:
        assert audit_wheel(wheel).ok
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_tables_in_a_part_that_was_passed_over_are_read_again(tmp_path, monkeypatch):
    wheel = faulty(tmp_path, "needed")
    expected = audit_wheel(wheel)
    monkeypatch.setattr(archive, "CHUNK", 1024)
    monkeypatch.setattr(spool.Layout, "has_tables", lambda _, start, end: start // 1024 % 3 == 1)
    assert audit_wheel(wheel) == expected


HOSTILE = "\x1b[2J\u202e<img src=x> [a](//b) **c** `d` | @e\n# f"


def test_names_stay_text(audit, tmp_path):
    module = compile_c(EXTENSION, "-Wl,-rpath,/\x1b]0;title\x07")
    wheel = make_wheel(tmp_path, {f"{HOSTILE}.so": module})
    for options in ([], ["--markdown"]):
        assert all(map(str.isprintable, audit(wheel, *options, status=1).split("\n")))
    html = MarkdownIt().enable("table").render(audit(wheel, "--markdown", status=1))
    assert set(re.findall(r"<(\w+)", html)) == {"h3", "ul", "li", "strong"}
    assert "\x1b" not in audit(make_wheel(tmp_path, {f"{HOSTILE}.so": b"\x7fELF"}), status=2)


@given(st.text(st.sampled_from("\\`*_[]()<>&|~#!:-+=.;1aw/\n\x1b"), min_size=1))
def test_markdown_shows_exactly_the_text(text):
    _, inline, _ = MarkdownIt().enable(["table", "strikethrough"]).parse(literal(text))
    assert [(token.type, token.content) for token in inline.children] == [("text", plain(text))]


def survives(wheel):
    with suppress(UsageError):
        report = audit_wheel(wheel, strict=True)
        json.dumps(report.to_json())
        assert (render(report) + render_markdown(report)).replace("\n", "").isprintable()


@fuzz(300)
@given(EDITS)
def test_fuzzed_archives(tmp_path, edits):
    wheel = native_wheel(tmp_path)
    wheel.write_bytes(edited(wheel.read_bytes(), edits))
    survives(wheel)


@fuzz(300)
@given(EDITS)
def test_fuzzed_libraries(tmp_path, edits):
    module = edited(linked_to("libhelper.so", "-Wl,-rpath,$ORIGIN"), edits)
    survives(native_wheel(tmp_path, module, {"demo/libhelper.so": library("libhelper.so")}))


@fuzz(200)
@given(st.text(max_size=20), st.binary(max_size=60))
def test_fuzzed_names_and_records(tmp_path, name, row):
    def spoil(members):
        members["demo-1.0.dist-info/RECORD"] += row

    survives(make_wheel(tmp_path, {f"x{name}": compile_c(EXTENSION)}, spoil=spoil))
