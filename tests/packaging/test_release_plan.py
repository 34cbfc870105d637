"""What `ferrule-tools release` makes of a project's configuration, with nothing built."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from fixture_wheels import CPU
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule_tools.cli import main
from ferrule_tools.errors import ToolError
from ferrule_tools.options import Options
from ferrule_tools.release import Request, plan_release, reports
from ferrule_tools.release.runner import Outcome, Release
from ferrule_tools.wheel.shell import fill_in

HEAD = '[project]\nname = "demo"\nversion = "1"\nrequires-python = ">=3.12"\n'


@pytest.fixture
def plan(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("CIBW_")]:
        monkeypatch.delenv(name)

    def make(table="", **request):
        (tmp_path / "pyproject.toml").write_text(
            HEAD + f"[tool.cibuildwheel]\n{table}" * bool(table)
        )
        return plan_release(Request(tmp_path, **request))

    return make


def cells(made):
    return sorted(f"{cell.python}/{cell.arch[0]}" for cell in made.cells)


@pytest.mark.parametrize(
    ("table", "flags", "expected"),
    [
        ("", {}, "3.12/a 3.12/x 3.13/a 3.13/x 3.14/a 3.14/x 3.14t/a 3.14t/x 3.15/x"),
        ('build = "cp3{12,13}-*"\nskip = ["cp312-*_aarch64"]', {}, "3.12/x 3.13/a 3.13/x"),
        ('build = "cp313t-*"\nlinux.archs = ["aarch64", "ppc64le"]', {}, "3.13t/a"),
        ('build = "cp312-*"\narchs = "auto64"', {}, f"3.12/{CPU[0]}"),
        ('skip = "cp313-*aarch64"', {"pythons": ["3.13", "3.12"]}, "3.12/a 3.12/x 3.13/x"),
        ('build = "cp312-*"', {"options": Options(cuda="12.9")}, f"3.12/{CPU[0]}"),
        ('build = "cp312-*x86_64"', {"pythons": ["3.13"]}, "3.13/x"),
        ('build = "cp312-*x86_64"', {"arches": ["aarch64"]}, "3.12/a"),
    ],
)
def test_the_selection(table, flags, expected, plan):
    assert cells(plan(table, **flags)) == expected.split()


def test_overrides_inheritance_and_variables(plan, monkeypatch):
    monkeypatch.setenv("CIBW_TEST_COMMAND_LINUX", "from-linux")
    monkeypatch.setenv("CIBW_TEST_COMMAND", "from-any")
    monkeypatch.setenv("TOKEN", "passed")
    first, second = plan(
        """
        build = "cp31[23]-*x86_64"
        before-build = ["one", "two"]
        environment = { A = "$B 1" }
        environment-pass = ["TOKEN", "UNSET"]
        config-settings = { cmake.args = ["-x", "-y"], kept = "table", given = "table" }
        test-requires = "pytest 'numpy; python_version < \\"4\\"'"
        test-skip = "cp313-*"
        manylinux-x86_64-image = "quay.io/pypa/manylinux_2_28_x86_64:latest"
        [[tool.cibuildwheel.overrides]]
        select = "cp313-*"
        inherit = { before-build = "prepend", environment = "append", config-settings = "append" }
        before-build = "zero"
        environment = "C=2"
        config-settings = "kept=override"
        """,
        options=Options(config_setting={"given": "flag"}),
    ).cells
    assert first.preparation.commands == {"before-build": "one && two"}
    assert second.preparation.commands == {"before-build": "zero && one && two"}
    assert second.preparation.assignments == 'A="$B 1"\nC=2'
    expected = {"cmake.args": ["-x", "-y"], "kept": "override", "given": "flag"}
    assert second.options.config_setting == expected
    assert (first.options.glibc, first.options.env["TOKEN"]) == ("2.28", "passed")
    assert first.tests.requires == ("pytest", 'numpy; python_version < "4"')
    assert (first.tests.command, second.tests.skipped) == ("from-linux", "test-skip")


@pytest.mark.parametrize(
    ("line", "key", "said"),
    [
        ('before-all = "yum -y install libffi-devel && make"', "before-all", "--library libffi"),
        ('before-test = ["true", "apt-get install libpq-dev"]', "before-test", "--library libpq"),
        ('repair-wheel-command = "auditwheel repair"', "repair-wheel-command", "--library"),
        ('manylinux-x86_64-image = "my/cuda:12"', "manylinux-x86_64-image", "--cuda"),
        ('build-frontend = "build; args: -n"', "build-frontend", "[build-system]"),
        ('archs = ["x86_64", "s390x"]', "archs", "s390x"),
        ('enable = ["pypy"]', "enable", "only CPython"),
        ('test-comand = "pytest"', "test-comand", "Did you mean 'test-command'"),
        ('windows.archs = "x86"', "windows", "only Linux"),
    ],
)
def test_each_key_that_is_not_honoured_is_named(line, key, said, plan):
    (note,) = plan(f'build = "cp312-manylinux*"\n{line}').notes
    assert note.key == key and said in str(note)


def test_musllinux_is_named_once_and_its_overrides_are_not(plan):
    table = '[[tool.cibuildwheel.overrides]]\nselect = "*musllinux*"\nbefore-all = "apk add x"'
    (note,) = plan(f'build = "cp312-*"\nbuild-frontend = "build[uv]"\n{table}').notes
    assert "musllinux" in note.message and "cibuildwheel" in note.fix


@pytest.mark.parametrize(
    ("table", "arguments", "said"),
    [
        ("", ["--python=3.10"], "excludes 3.10"),
        ("", ["--python=3.12,"], "empty entry"),
        ("", ["--python=2.7"], "Cannot build for Python 2.7"),
        ("", ["--arch=riscv64"], "riscv64"),
        ("", ["--python=3.14,3.15", "--arch=aarch64"], "for 3.15 can be built"),
        ("", ["--timeout=0"], "--timeout"),
        ("", [f"--out={__file__}/dist"], "not a folder"),
        ('build = "*musllinux*"', [], "No wheel"),
        ("skip = 3", [], "`skip` is 3"),
        ('environment = ["A=1"]', [], "string or a table"),
        ('environment = { "A B" = "1" }', [], "not a variable"),
        ("config-settings = 1", [], "`config-settings` is 1"),
        ('test-requires = "\'"', [], "no closing quotation"),
        ('test-groups = ["absent"]', [], "`test-groups` has 'absent'"),
        ('test-sources = ["../x"]', [], "`test-sources`"),
        ("overrides = [{}]", [], "no `select`"),
        ('inherit.skip = "merge"', [], "`inherit`"),
        (f'build = "{"{a,b}" * 40}"', [], "too many"),
    ],
)
def test_a_mistake_is_refused_before_any_build(table, arguments, said, tmp_path, capsys):
    (tmp_path / "pyproject.toml").write_text(f"{HEAD}[tool.cibuildwheel]\n{table}")
    assert main(["release", "--json", str(tmp_path), *arguments]) == 2
    output = capsys.readouterr()
    assert said in json.loads(output.out)["error"]
    assert "> " not in output.err


def test_tests_are_found_with_their_requirements(plan, tmp_path):
    assert str(plan().cells[0].tests) == "import only: no tests were found"
    (tmp_path / "test").mkdir()
    (tmp_path / "test/test_a.py").touch()
    tests = plan('skip = ""\n[project.optional-dependencies]\ntesting = ["six"]').cells[0].tests
    assert (str(tests), tests.requires, tests.extras) == ("pytest test", ("pytest",), ("testing",))


@settings(max_examples=40)
@given(st.text("a '\"$`\\;*", min_size=1), st.sampled_from(["{0}", '"{0}"', "'{0}'", "\\'{0}"]))
def test_a_path_stays_one_word_in_any_quotes(name, form):
    command = fill_in(
        f"printf %s {form.format('{project}/x')}", {"project": Path(name)}, quoted=True
    )
    printed = subprocess.check_output(["sh", "-c", command], text=True)
    assert printed == "'" * form.startswith("\\") + f"{name}/x"


def test_the_plan_names_torch(plan):
    plain = plan()
    assert "torch" not in reports.plan_grid(plain)
    config = replace(plain.project.config, torch="2.7,2.10")
    with_torch = replace(plain, project=replace(plain.project, config=config))
    assert "built for torch 2.7,2.10." in reports.plan_grid(with_torch)
    assert reports.plan_json(with_torch)["torch"] == "2.7,2.10"


def test_the_summary_keeps_a_command_on_its_own_line(plan):
    outcome = Outcome(plan().cells[0], error=ToolError("It failed.", "Run:\n  this\x1b"))
    assert "It failed. Run:\n    this\\x1b\n" in reports.grid(Release([outcome], []))
