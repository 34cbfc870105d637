"""`ferrule-tools matrix`, on somebody else's wheel and tests."""

import hashlib
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import rattler
from fixture_targets import pure_wheel
from fixture_wheels import CPU
from markdown_it import MarkdownIt

from ci.manual import block
from ferrule_tools.cache import cache_root
from ferrule_tools.cli import main
from ferrule_tools.errors import ToolError
from ferrule_tools.inject.package import Wheel
from ferrule_tools.matrix import cells, environments, pairing
from ferrule_tools.matrix.pairing import pair_up
from ferrule_tools.matrix.runner import run_matrix

PYTHON = "{}.{}".format(*sys.version_info)
HERE = f"none/{PYTHON}"
OTHER_CPU = "aarch64" if CPU == "x86_64" else "x86_64"
PASSES = "import demo, pytest\ndef test_passes(): assert demo.VERSION == '1.0'\n"


@pytest.fixture
def matrix(tmp_path, capsys):
    """Runs the command on one file of tests, and returns its JSON."""
    project = tmp_path / "a project"
    (project / "tests").mkdir(parents=True)

    def run(source, *arguments, status=0, torch=HERE, requires=(), wheels=()):
        (project / "tests/test_demo.py").write_text(source)
        run.wheel = pure_wheel(tmp_path, "demo", requires=requires)
        words = [run.wheel, *wheels, "--tests", project / "tests", "--torch", torch, "-o", run.out]
        ended = main(["matrix", "--json", *map(str, [*words, *arguments])])
        output = capsys.readouterr()
        assert ended == status, output.err
        return {**json.loads(output.out), "said": output.err}

    run.project, run.out = project, tmp_path / "out"
    return run


def named(chosen):
    return [str(cell) for cell in chosen]


def test_the_default_cells():
    assert " ".join(named(cells.select(None))) == (
        "none/3.10 none/3.15 2.0/3.10 2.4/3.11 2.7/3.12 2.10/3.14 2.14/3.13 pypi/3.13"
    )


def test_full_has_every_minor_release_even_those_newer_than_the_table():
    chosen = cells.with_later_releases(cells.select(None, full=True), "2.19.1")
    assert [cell.torch for cell in chosen[2:]] == [*(f"2.{n}" for n in range(19)), "pypi"]


def test_the_solver_understands_every_cell():
    for cell in cells.CELLS:
        for spec in environments.conda_specs(cell):
            rattler.MatchSpec(spec, strict=True)
    torch = rattler.MatchSpec(environments.conda_specs(cells.select("2.1")[0])[1])
    assert (torch.version, torch.build) == ("2.1.*", "cpu_generic*")


def test_picking_cells():
    assert named(cells.select("2.4, 2.10,2.4")) == ["2.4/3.11", "2.10/3.14"]
    assert named(cells.select("none/3.12,oldest,newest-cpu")) == [
        "none/3.12",
        "2.0/3.10",
        "2.14/3.13",
    ]
    assert cells.select("2.40")[0].source == "pypi"


def test_pypis_build_and_a_free_threaded_python():
    chosen = cells.select("2.8,pypi-2.8,pypi-2.7.1/3.12,2.10/3.14t,none/3.14t")
    assert [(str(cell), cell.torch, cell.source) for cell in chosen] == [
        ("2.8/3.13", "2.8", "cpu_generic"),
        ("pypi-2.8/3.13", "2.8", "pypi"),
        ("pypi-2.7.1/3.12", "2.7", "pypi"),
        ("2.10/3.14t", "2.10", "pypi"),
        ("none/3.14t", "none", ""),
    ]


def pairs(tmp_path, choices, *wheels):
    """Each wheel is a Python tag and its requirements. Gives each cell's wheel by its number."""
    made = [
        Wheel(pure_wheel(tmp_path, "demo", f"1.{n}", requires, tag=f"{tag}-linux_{CPU}"))
        for n, (tag, *requires) in enumerate(wheels)
    ]
    found, notes = pair_up(made, cells.select(choices), chosen=choices is not None)
    return {p.name: made.index(p.wheel) if p.wheel else p.problem for p in found}, notes


def test_wheels_are_paired_by_python_and_by_torch(tmp_path):
    wheels = [
        ("cp312-cp312", "torch==2.7.0"),
        ("cp312-cp312", "torch==2.10.*"),
        ("cp313-cp313", "torch==2.10.*"),
    ]
    assert pairs(tmp_path, "2.7,2.10,2.4,2.10/3.11", *wheels)[0] == {
        "2.7/3.12": 0,
        "2.10/3.13": 2,
        "2.4/3.11": "No wheel's requirements admit torch 2.4.",
        "2.10/3.11": "No wheel is for Python 3.11.",
        "2.10/3.12": 1,
    }


def test_a_cell_runs_each_wheel_that_fits(tmp_path):
    wheels = [("cp310-abi3",), ("cp314-cp314t",), ("cp312-cp312",)]
    found, _ = pairs(tmp_path, "none/3.12,none/3.14t", *wheels)
    assert found == {"none/3.12": 0, "none/3.12#2": 2, "none/3.14t": 1}


def test_default_cells_follow_the_wheel(tmp_path, monkeypatch):
    monkeypatch.setattr(pairing, "_newest", lambda: "2.40.0")
    found, notes = pairs(tmp_path, None, ("cp312-cp312", "torch==2.8.0"))
    assert (found, len(notes)) == ({"2.8/3.12": 0}, len(cells.select(None)))
    found, notes = pairs(tmp_path, None, ("cp310-abi3",))
    assert (list(found), notes) == (named(cells.select(None)), [])


def test_a_lone_wheel_runs_on_a_named_torch_that_it_does_not_admit(tmp_path):
    assert pairs(tmp_path, "2.10", ("cp312-cp312", "torch==2.8.0"))[0] == {"2.10/3.12": 0}


@pytest.mark.parametrize(
    ("name", "tag", "said"),
    [
        ("demo", f"cp310-abi3-manylinux_2_17_{OTHER_CPU}", f"another CPU: it is for {OTHER_CPU}"),
        ("demo", "cp310-abi3-win_amd64", "not for Linux"),
        ("demo", f"cp310-abi3-musllinux_1_2_{CPU}", "with glibc"),
        ("demo", f"cp38-cp38-linux_{CPU}", "fits none of the cells"),
        ("other", "py3-none-any", "different projects"),
    ],
)
def test_a_wheel_that_cannot_run_is_refused_as_that(name, tag, said, matrix, tmp_path):
    result = matrix(PASSES, wheels=[pure_wheel(tmp_path, name, tag=tag)], status=2)
    assert said in result["error"]
    assert "network" not in result["said"] and "> install" not in result["said"]


def test_the_tests_run_in_a_copy_of_their_project(matrix, tmp_path):
    (tmp_path / "outside.txt").write_text("linked")
    (matrix.project / "link.txt").symlink_to("../outside.txt")
    for name, text in {
        "setup.cfg": "",
        ".gitignore": "*.bin",
        "tests/data.bin": "ignored",
        "tests/test_ignored.py": "1/0",
        "demo/__init__.py": "VERSION = 'source'",
        "venv/pyvenv.cfg": "",
    }.items():
        (matrix.project / name).parent.mkdir(exist_ok=True)
        (matrix.project / name).write_text(text)
    source = (
        "import os, subprocess, sys\n"
        "def test_files():\n"
        "    assert open('tests/data.bin').read() + open('link.txt').read() == 'ignoredlinked'\n"
        "    open('tests/written', 'x').close()\n"
        "    assert not os.path.exists('venv')\n"
        "    child = subprocess.check_output([sys.executable, '-c', 'import demo; print(demo)'])\n"
        "    assert b'site-packages' in child\n"
    )
    second = pure_wheel(tmp_path, "demo", "2.0")
    ignore = shlex.quote(f"--ignore={matrix.project}/tests/test_ignored.py")
    result = matrix(source, f"--pytest-args={ignore}", wheels=[second])
    assert [(cell["wheel"], cell["passed"]) for cell in result["cells"]] == [
        (matrix.wheel.name, 1),
        (second.name, 1),
    ]
    assert f"| {HERE}#2 | (2) |" in (matrix.out / "matrix.md").read_text().replace("\\", "")
    assert not (matrix.project / "tests/written").exists()
    assert (matrix.project / "demo/__init__.py").exists()


def test_tests_inside_the_package_run_from_the_wheel(tmp_path):
    files = {
        "demo/__init__.py": "",
        "demo/tests/__init__.py": "",
        "demo/tests/test_demo.py": "def test_built(): from .. import built",
    }
    for name, text in {**files, "setup.py": ""}.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    wheel = pure_wheel(tmp_path, "demo", files={**files, "demo/built.py": ""})
    assert run_matrix(wheel, tmp_path / "project/demo/tests", cells.select(HERE)).ok


@pytest.mark.slow
def test_a_free_threaded_cell_with_pypis_build_of_one_release(matrix, tmp_path, monkeypatch):
    for version in ("2.41.0", "2.41.1"):
        files = {"torch.py": f"__version__ = {version!r}"}
        pure_wheel(tmp_path / "index", "torch", version, files=files)
    monkeypatch.setenv("UV_FIND_LINKS", (tmp_path / "index").as_uri())
    source = "import sys\ndef test_gil(): assert not sys._is_gil_enabled()"
    (cell,) = matrix(source, torch="pypi-2.41.0/3.14t", requires=["torch<2"])["cells"]
    assert (cell["torch"], cell["passed"], cell["python"][-1]) == ("2.41.0", 1, "t")


@pytest.mark.parametrize(
    "arguments",
    [
        ["--torch", "2.4.1"],
        ["--torch", ""],
        ["--full"],
        ["--tests", "absent"],
        ["--project", "absent"],
        ["--timeout", "0"],
        ["--page", __file__],
        ["--page", "absent.md"],
        ["--pytest-args", "'"],
    ],
)
def test_bad_usage_is_refused_before_any_work(arguments, matrix):
    assert "> install" not in matrix(PASSES, *arguments, status=2)["said"]


@pytest.mark.parametrize(
    ("cell", "torch", "python"),
    [
        ("2.1/3.11", "2.10.0", "3.11.2"),
        ("2.4/3.1", "2.4.1", "3.11.2"),
        ("2.4/3.11", None, "3.11.2"),
        ("pypi/3.11", None, "3.11.2"),
        ("none/3.11", "2.4.1", "3.11.2"),
        ("none/3.14t", None, "3.14.2"),
        ("none/3.14", None, "3.14.2t"),
    ],
)
def test_a_cell_must_run_what_it_names(cell, torch, python):
    with pytest.raises(ToolError, match="runs torch"):
        environments.check_versions(cells.select(cell)[0], torch, python)


@pytest.mark.slow
def test_the_manuals_dependency_group(matrix):
    (matrix.project / "pyproject.toml").write_text(block("matrix.md", "[dependency-groups]").text)
    (cell,) = matrix("def test_imports(): import hypothesis, numpy")["cells"]
    assert cell["passed"] == 1


def test_counts_and_reports(matrix, tmp_path):
    source = PASSES + (
        "@pytest.mark.slow\ndef test_slow(): 1/0\n"
        "@pytest.mark.gpu\ndef test_gpu(): 1/0\n"
        "@pytest.mark.lab\ndef test_lab(): 1/0\n"
        "def test_skips(): pytest.skip('no <b>float8</b> | [x](y) \\x1b[2J')\n"
        "def test_group(): import six\n"
    )
    (matrix.project / "pyproject.toml").write_text('[dependency-groups]\nmatrix = ["six"]\n')
    # A source tree that pytest would otherwise put first on sys.path.
    (matrix.project / "tests/__init__.py").touch()
    (matrix.project / "demo.py").write_text("VERSION = 'source'")
    (page := tmp_path / "page.md").write_text("top\n<!-- matrix -->\nold\n<!-- /matrix -->\nend\n")
    result = matrix(source, "--page", page, requires=["torch"])

    (cell,) = result["cells"]
    assert (cell["passed"], cell["failed"], cell["skipped"], cell["torch"]) == (2, 0, 1, None)
    assert "left out: 1 gpu, 1 lab, 1 slow" in result["said"]
    assert hashlib.sha256(matrix.wheel.read_bytes()).hexdigest() in result["said"]
    (suite,) = ElementTree.parse(matrix.out / "junit.xml").getroot()
    assert (suite.get("name"), suite.get("tests"), suite.get("skipped")) == (HERE, "3", "1")
    table = (matrix.out / "matrix.md").read_text()
    assert "float8" in table
    top, start, _, _, row, _, wheel, *rest = page.read_text().splitlines()
    assert (top, start, rest) == ("top", "<!-- matrix -->", ["<!-- /matrix -->", "end"])
    assert row == f"| none |  | {cell['python']} | 2 | works |"
    assert wheel.startswith("Tested with demo-")
    html = MarkdownIt().enable("table").render(table)
    assert f"<td>{HERE}</td>" in html
    assert not re.search("<b>|<a |\x1b", html)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "arguments", "said"),
    [
        ("", [], "No test ran"),
        ("import pytest\ndef test_a(): pytest.skip('why')", [], "No test ran"),
        (PASSES + "@pytest.mark.skip\ndef test_a(): pass", [], "no reason"),
        (PASSES + "def test_a(): import os; os.abort()", [], "killed"),
        (PASSES + "import atexit, os; atexit.register(os._exit, 3)", [], "status 3"),
        (PASSES + "def test_a(): import time; time.sleep(99)", ["--timeout=2"], "did not finish"),
        (f"import sys; sys.modules['demo'] = __import__('source')\n{PASSES}", [], "not the wheel"),
    ],
)
def test_a_cell_fails_as_a_whole(source, arguments, said, matrix):
    (matrix.project / "tests/source.py").write_text("VERSION = '1.0'")
    assert said in matrix(source, *arguments, status=1)["cells"][0]["problem"]
    assert said in ElementTree.parse(matrix.out / "junit.xml").find(".//error").get("message")


@pytest.mark.slow
def test_a_suite_that_runs_in_parallel_is_judged_alike(matrix):
    parallel = "--with=pytest-xdist", "--pytest-args=-n 2"
    result = matrix(f"{PASSES}@pytest.mark.slow\ndef test_slow(): 1/0", *parallel)
    assert "1 passed, 0 failed, 0 skipped; left out: 1 slow" in result["said"]
    (matrix.project / "tests/source.py").write_text("VERSION = '1.0'")
    stray = f"import sys; sys.modules['demo'] = __import__('source')\n{PASSES}"
    assert "not the wheel" in matrix(stray, *parallel, status=1)["cells"][0]["problem"]


@pytest.mark.slow
def test_a_suite_with_several_conftests_and_its_sources_on_the_path(matrix):
    (matrix.project / "pytest.ini").write_text("[pytest]\npythonpath = src\n")
    for name, text in {
        "src/demo.py": "VERSION = 'source'",
        "tests/conftest.py": "import demo",
        "tests/inner/conftest.py": "",
        "tests/inner/test_inner.py": PASSES,
    }.items():
        (matrix.project / name).parent.mkdir(exist_ok=True)
        (matrix.project / name).write_text(text)
    assert matrix(PASSES)["cells"][0]["passed"] == 2


@pytest.mark.slow
def test_every_cell_runs_when_one_cannot_be_made(matrix, capsys):
    logged = f"open('{matrix.out}/none-3.99.log')  # as soon as that cell has ended\n"
    result = matrix(f"{PASSES}{logged}def test_fails(): 1/0", torch=f"none/3.99,{HERE}", status=1)
    unmade, ran = result["cells"]
    assert "nothing that satisfies python=3.99" in unmade["problem"]
    assert "Name another Python" in unmade["fix"]
    assert (ran["passed"], ran["failed"]) == (1, 1)
    assert ran["failures"][0].endswith("test_demo.py::test_fails")
    assert "ZeroDivisionError" in (matrix.out / f"none-{PYTHON}.log").read_text()

    words = [matrix.wheel, "--tests", matrix.project, "--torch", HERE, "-o", matrix.out]
    assert main(["matrix", *map(str, words)]) == 1
    assert re.fullmatch(
        rf"{HERE} +none +\S+ +1 +1 +0 +0 .*FAILED", capsys.readouterr().out.splitlines()[-1]
    )


@pytest.mark.slow
def test_discarding_leaves_no_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    note = f"open('{tmp_path}/used', 'w').write(sys.prefix + '\\n' + sys.base_prefix)"
    (tmp_path / "test_demo.py").write_text(f"{PASSES}import sys\n{note}")
    wheel = pure_wheel(tmp_path, "demo")
    assert run_matrix(wheel, tmp_path / "test_demo.py", cells.select(HERE), discard=True).ok
    used = (tmp_path / "used").read_text().splitlines()
    assert all(Path(p).is_relative_to(cache_root()) and not os.path.exists(p) for p in used)
    assert not list(cache_root().rglob("libpython*"))


@pytest.mark.slow
def test_the_mixed_job_pairs_the_oldest_torch_with_the_newest(matrix, tmp_path, monkeypatch):
    """The torches are stand-ins from a folder: real ones are gigabytes, and CI runs those."""
    for version in ("2.41.0", "2.42.0", "2.43.0"):
        files = {"torch.py": f"__version__ = {version!r}"}
        shutil.move(pure_wheel(tmp_path, "torch", version, files=files), matrix.project)
    monkeypatch.setenv("UV_FIND_LINKS", matrix.project.as_uri())
    source = PASSES + (
        "import os, subprocess, torch\n"
        "@pytest.mark.mixed\n"
        "def test_mixed():\n"
        "    code = 'import demo, torch; print(torch.__version__)'\n"
        "    other = subprocess.check_output([os.environ['MATRIX_NEWEST_PYTHON'], '-c', code])\n"
        "    assert (torch.__version__, other) == ('2.41.0', b'2.43.0\\n')\n"
    )
    result = matrix(source, torch=f"2.43/{PYTHON},2.41/{PYTHON},2.42/{PYTHON}")
    assert [cell["passed"] for cell in result["cells"]] == [1, 1, 1, 1]
    assert result["cells"][-1]["torch"] == "2.41.0 with 2.43.0"
