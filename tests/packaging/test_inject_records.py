"""What an injection leaves on disk. The literal records stand for trees that users still have."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from fixture_targets import Venv, names, pure_wheel, run_inject, tree
from fuzzing import EDITS, edited, fuzz
from hypothesis import given
from hypothesis import strategies as st

from ferrule_tools.errors import ToolError
from ferrule_tools.inject import inject, operations, remove
from ferrule_tools.inject.journal import WORK

INFO = "app-1.0.dist-info"
RECEIPT = f"{INFO}/ferrule-inject.json"
JOURNAL = f"{WORK}/journal.json"
INSTALLED_BY_VERSION_1 = {
    "app.py": "",
    "empty/app.txt": "",
    f"{INFO}/METADATA": "Name: app\nVersion: 1.0\nRequires-Dist: dep\n",
    f"{INFO}/INSTALLER": "ferrule-tools\n",
    f"{INFO}/REQUESTED": "",
    f"{INFO}/RECORD": f"app.py,,\nempty/app.txt,,\n{RECEIPT},,\n",
    RECEIPT: '{"version": 1, "wheel": "sha256=x", "empty_before": ["empty"], "made": []}',
}
CUT_SHORT_BY_VERSION_1 = {
    "app.py": "new",
    f"{WORK}/old/0": "old",
    f"{WORK}/adding": "",
    JOURNAL: '{"version": 1, "remove": ["app.py"], "add": ["app.py", "not_yet.py"]}',
}


@pytest.fixture
def env(tmp_path):
    return Venv(tmp_path / "env")


def lay(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)


def test_a_version_1_receipt_is_opened(env, capsys):
    (env.site / "empty").mkdir()
    before = env.tree()
    lay(env.site, INSTALLED_BY_VERSION_1)
    result = run_inject(capsys, "--remove", "app", "--python", env.python)
    assert names(result["removed"]) == ["app 1.0"]
    assert env.tree() == before


def test_a_version_1_receipt_tells_which_folders_were_made(env, capsys, tmp_path):
    receipt = '{"version": 1, "wheel": "", "empty_before": [], "made": [".", ".."], "later": 1}'
    lay(folder := tmp_path / "mine/new/site", {**INSTALLED_BY_VERSION_1, RECEIPT: receipt})
    run_inject(capsys, "--remove", "app", "--python", env.python, "--target", folder)
    assert list((tmp_path / "mine").iterdir()) == []


def test_a_version_1_journal_is_undone(env, capsys, tmp_path):
    lay(env.site, CUT_SHORT_BY_VERSION_1)
    result = run_inject(capsys, pure_wheel(tmp_path, "other"), "--python", env.python)
    assert "cut short" in result["notes"][0]
    assert (env.site / "app.py").read_text() == "old"
    assert not (env.site / WORK).exists()


def released(name, folder):
    """Lays out a folder that the first release injected app 1.0 and dep into, byte for byte.

    In two of the samples it was then killed during an upgrade; the staged wheel is left out.
    """
    samples = Path(__file__).parents[1] / "released/6eb0c73/injections.json"
    for path, text in json.loads(samples.read_text())[name].items():
        if text is None:
            (folder / path).mkdir(parents=True, exist_ok=True)
        else:
            lay(folder, {path: text})
    return folder


@pytest.mark.parametrize("sample", ["installed", "killed while removing", "killed while adding"])
def test_what_the_first_release_left_is_restored_and_removed(sample, env, capsys, tmp_path):
    folder = released(sample, tmp_path / "site")
    assert (folder / JOURNAL).exists() == (sample != "installed")
    where = ("--python", env.python, "--target", folder)
    assert run_inject(capsys, "--clean", *where)["removed"] == []
    assert tree(folder) == tree(released("installed", tmp_path / "whole"))
    assert names(run_inject(capsys, "--remove", "app", *where)["removed"]) == ["app 1.0", "dep 1.0"]
    assert list(tree(folder)) == ["empty"]


def test_the_receipt_that_is_written_is_version_1(env, capsys, tmp_path):
    run_inject(capsys, pure_wheel(tmp_path, "app"), "--python", env.python)
    receipt = json.loads((env.site / RECEIPT).read_text())
    assert receipt.keys() == json.loads(INSTALLED_BY_VERSION_1[RECEIPT]).keys()
    assert receipt["version"] == 1


@pytest.mark.parametrize(
    ("files", "record"), [(INSTALLED_BY_VERSION_1, RECEIPT), (CUT_SHORT_BY_VERSION_1, JOURNAL)]
)
def test_a_later_version_is_left_untouched(files, record, env, capsys):
    lay(env.site, {**files, record: '{"version": 2}'})
    before = env.tree()
    result = run_inject(capsys, "--remove", "app", "--python", env.python, status=1)
    assert "has format 2" in result["error"] and "Upgrade ferrule-tools" in result["fix"]
    assert env.tree() == before


def test_a_damaged_receipt_is_mended(env, capsys, tmp_path):
    arguments = (pure_wheel(tmp_path, "app"), "--python", env.python)
    run_inject(capsys, *arguments)
    whole = env.tree()
    (env.site / RECEIPT).write_text("{")
    assert run_inject(capsys, *arguments)["changed"]
    assert env.tree() == whole


@pytest.fixture
def into(env, monkeypatch):
    """The target is asked about itself once, and imports nothing."""
    target = operations.find_target(str(env.python), None)
    monkeypatch.setattr(operations, "find_target", lambda _, folder: target.into(folder))
    monkeypatch.setattr(operations, "try_import", lambda *_: None)


@fuzz(200)
@given(st.sampled_from([RECEIPT, JOURNAL, f"{INFO}/RECORD", f"{INFO}/METADATA"]), EDITS)
def test_fuzzed_records(into, tmp_path_factory, record, edits):
    files = CUT_SHORT_BY_VERSION_1 if record == JOURNAL else INSTALLED_BY_VERSION_1
    outer = tmp_path_factory.mktemp("fuzzed")
    lay(outer / "site", {**files, record: edited(files[record].encode(), edits), "../mine": ""})
    with suppress(ToolError):
        remove("app", "python", folder=outer / "site")
    assert (outer / "mine").exists()


METADATA = (
    b"Name: app\nVersion: 1.0\nRequires-Python: >=3.8\n"
    b"Requires-Dist: dep[a]>=1; python_version < '3' or extra == 'b'\n"
)
ENTRY_POINTS = b"[console_scripts]\napp = app:main [a]\n"


@fuzz(200)
@given(st.sampled_from(["METADATA", "WHEEL", "entry_points.txt"]), EDITS)
def test_fuzzed_metadata(into, tmp_path_factory, file, edits):
    files = {
        "METADATA": METADATA,
        "WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "entry_points.txt": ENTRY_POINTS,
    }
    files[file] = edited(files[file], edits)
    outer = tmp_path_factory.mktemp("fuzzed")
    wheel = pure_wheel(outer, "app", files={f"{INFO}/{k}": data for k, data in files.items()})
    try:
        inject([wheel], "python", folder=outer / "site", use_index=False)
    except ToolError:
        assert list(outer.iterdir()) == [wheel]
    else:
        assert (outer / "site" / RECEIPT).exists()
