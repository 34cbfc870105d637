"""The actors' benchmark: how it judges a goal, and where it gets the last release."""

import shutil
import subprocess

import pytest

from benchmarks import released
from benchmarks.bench_actors import cases
from benchmarks.harness import Row


@pytest.mark.parametrize(
    ("unit", "ours", "monarch", "met"),
    [
        ("µs", 10, 300, True),
        ("µs", 10, 299, False),
        ("a second", 30, 1, True),
        ("a second", 29, 1, False),
    ],
)
def test_a_goal_is_judged_in_the_units_direction(unit, ours, monarch, met):
    assert cases._race(Row("", unit, ours, {"Monarch": monarch}), 30).met is met


def test_a_goal_has_no_verdict_without_its_peer():
    assert cases._race(Row("", "µs", 1, {"xoscar": 1000}), 30).met is None


def test_a_named_release_must_be_a_wheel(monkeypatch):
    monkeypatch.setenv(released.VARIABLE, __file__)
    with pytest.raises(SystemExit, match="is not a wheel"):
        released.find()


def test_a_checkout_without_the_release_says_so(tmp_path, monkeypatch, capfd):
    monkeypatch.delenv(released.VARIABLE, raising=False)
    monkeypatch.setattr(released, "_ROOT", tmp_path)
    assert released.find() is None
    assert "figures are left out" in capfd.readouterr().err


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_release_is_built_from_its_commit_once(tmp_path, monkeypatch, capfd):
    def git(*arguments):
        command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", *arguments]
        return subprocess.check_output(command, cwd=checkout, text=True).strip()

    checkout = tmp_path / "checkout"
    (checkout / "ci").mkdir(parents=True)
    git("init", "-q")
    for age in "old", "new":
        build = f"import os; os.mkdir('dist'); open('dist/ferrule-{age}.whl', 'w')"
        (checkout / "ci/nox").write_text(build)
        git("add", ".")
        git("commit", "-qm", age)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(released.VARIABLE, raising=False)
    monkeypatch.setattr(released, "_ROOT", checkout)
    monkeypatch.setattr(released, "COMMIT", git("rev-parse", "HEAD~"))
    assert [released.find().name for _ in range(2)] == ["ferrule-old.whl"] * 2
    assert capfd.readouterr().err.count("Building") == 1
