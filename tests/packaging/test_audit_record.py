"""The audit's rule for RECORD, and for what installers refuse."""

import zipfile

import pytest
from fixture_wheels import (
    make_wheel,
)
from test_audit_rules import found

from ferrule_tools.audit import audit_wheel

RECORD = "demo-1.0.dist-info/RECORD"


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda m: m.update({"demo/extra.py": b""}), "is not in RECORD"),
        (lambda m: m.pop("demo.py"), "not in the wheel"),
        (lambda m: m.pop(RECORD), "missing or malformed"),
        (lambda m: m.update({RECORD: b"one,two\n"}), "missing or malformed"),
        (lambda m: m.update({RECORD: m[RECORD].replace(b"sha256", b"md5")}), "no sha256"),
        (lambda m: m.update({RECORD: m[RECORD].replace(b",5\n", b",6\n")}), "hash or size"),
        (lambda m: m.update({RECORD: m[RECORD] + b"../../victim,,\n"}), "escapes"),
        (lambda m: m.update({"other-1.dist-info/METADATA": b""}), "2 .dist-info"),
        (lambda m: m.pop("demo-1.0.dist-info/WHEEL"), "is missing"),
    ],
)
def test_record_faults(spoil, said, tmp_path):
    report = audit_wheel(make_wheel(tmp_path, {"demo.py": "x = 1"}, spoil=spoil))
    assert {finding.rule for finding in report.errors} == {"record"}
    assert said in " ".join(finding.message for finding in report.errors)


@pytest.mark.parametrize("name", ["../up.py", "/etc/absolute", "demo/../../up.py", "..\\up.py"])
def test_record_finds_paths_that_escape(name, tmp_path):
    (finding,) = audit_wheel(make_wheel(tmp_path, {name: ""})).findings
    assert (finding.rule, finding.file) == ("record", name)


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"demo-1.0.data/nowhere/x": ""}, "none of .data's"),
        ({"demo-1.0.data/scripts": ""}, "none of .data's"),
        ({"demo.py": "", "demo-1.0.data/purelib/demo.py": ""}, "same place"),
        ({"demo/a.py": "", "demo/./a.py": ""}, "same place"),
        ({"demo-1.0.dist-info/WHEEL": "Wheel-Version: 2.0\n"}, "Wheel-Version '2.0'"),
        ({"demo-1.0.dist-info/WHEEL": ""}, "Wheel-Version ''"),
        ({"demo-1.0.dist-info/METADATA": "Name: other\nVersion: 1.0\n"}, "describes 'other'"),
        ({"demo-1.0.dist-info/METADATA": "Name: demo\nVersion: 2\n"}, "describes 'demo' '2'"),
    ],
)
def test_record_finds_what_installers_refuse(files, said, tmp_path):
    (finding,) = audit_wheel(make_wheel(tmp_path, files)).errors
    assert finding.rule == "record" and said in finding.message


def test_metadata_may_be_spelled_another_way(tmp_path):
    files = {"demo-1.0.dist-info/METADATA": "name: Demo\r\nVersion: 1.0.0\r\n\r\nName: text"}
    assert found(make_wheel(tmp_path, files)) == []


def test_record_finds_a_duplicate_member(tmp_path):
    wheel = make_wheel(tmp_path, {"demo.py": ""})
    with zipfile.ZipFile(wheel, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("demo.py", "")
    assert "2 times" in audit_wheel(wheel).findings[0].message
