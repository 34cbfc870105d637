"""The manual's commands and configuration. The ones that need hosts are in tests/labs.

A command that would run a whole suite, or install a package as root, is checked and not run.
"""

import argparse
import os
import re
import shlex
import site
import subprocess
import sys
from pathlib import Path

import pytest
from fixture_wheels import compile_c, extension, library, make_wheel

import ferrule
from ci.manual import PAGES, ROOT, block
from ferrule_tools.cache import file_digest
from ferrule_tools.commands import matrix
from ferrule_tools.matrix import cells
from ferrule_tools.wheel.snapshot import take_snapshot

pytestmark = pytest.mark.slow


def shell(script, cwd, scripts=Path(sys.executable).parent, **variables):
    env = {**os.environ, "PATH": f"{scripts}:{os.environ['PATH']}"}
    env.update({name: str(value) for name, value in variables.items()})
    done = subprocess.run(["sh", "-ec", script], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def words(line):
    return shlex.split(line, comments=True)


@pytest.fixture
def clone(tmp_path):
    take_snapshot(ROOT).copy_to(tmp_path / "clone")
    return tmp_path / "clone"


def test_the_readme_builds_this_wheel_and_tests_as_ci_does(clone, runtime_wheel):
    build, test = block("README.md", "ci/nox -s wheel").lines
    shell(build, clone)
    (built,) = clone.glob("dist/ferrule-*.whl")
    assert file_digest(built) == file_digest(runtime_wheel)
    assert words(test) in map(str.split, (ROOT / ".ci/run").read_text().splitlines())


def test_the_manual_names_each_session_and_no_other():
    sessions = set(re.findall(r"^[*-] ([\w-]+) ->", shell("ci/nox --list", ROOT), re.MULTILINE))
    manual = "".join(page.read_text() for page in PAGES.values())
    assert set(re.findall(r"nox -s ([\w-]+)", manual)) == sessions


def test_checking_an_installation(tmp_path):
    printed = shell(block("install.md", "ferrule info").text, tmp_path)
    assert printed.count(ferrule.__version__) >= 2 and "rdma" in printed


def test_installing_the_toolchain_and_building_its_example(clone, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    # Its dependencies are then already there.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "tests.pth").write_text(site.getsitepackages()[0])
    shell(block("wheel.md", "pip install").text, clone, tmp_path / "venv/bin")
    assert (tmp_path / "venv/bin/ferrule-tools").exists()
    assert len(list(clone.glob("dist/hardware_count-*-manylinux*.whl"))) == 1


@pytest.mark.parametrize(
    "synopsis",
    [block("audit.md", "ferrule-tools audit"), block("inject.md", "inject WHEEL...")],
    ids=str,
)
def test_a_synopsis_has_each_option_of_its_command(synopsis, tools):
    usage = tools(synopsis.text.split()[1], "--help").stdout.partition("\n\n")[0]
    option = re.compile(r"--[a-z-]+(?: [A-Z]+)?")
    assert set(option.findall(synopsis.text)) == set(option.findall(usage))


def test_allowing_a_finding(tools, tmp_path):
    module = compile_c(extension(), link=[library("libtorch.so")])
    wheel = make_wheel(tmp_path, {"pkg/_C.abi3.so": module})
    (tmp_path / "pyproject.toml").write_text(block("audit.md", "allow =").text)
    assert "libtorch.so" in tools("audit", wheel, status=1).stdout
    assert (
        "a torch extension"
        in tools("audit", wheel, "--config", "pyproject.toml", cwd=tmp_path).stdout
    )


def test_the_matrix_takes_these_arguments():
    parser = argparse.ArgumentParser()
    matrix.add_arguments(parser)
    sessions = block("testing.md", "test-torch-matrix").lines
    own = words(block("matrix.md", "ferrule-tools matrix").text)[2:]
    parsed = [parser.parse_args(own + words(line)[4:]) for line in sessions]
    default, two, full = (cells.select(args.torch, full=args.full) for args in parsed)
    assert len(two) == 2 < len(default) < len(full)


def test_moving_a_pin_to_its_own_version_changes_nothing(clone):
    before = take_snapshot(clone).digest
    # The session would first install cibuildwheel and twine.
    line = block("releasing.md", "-s pin").text.replace("ci/nox -s pin --", "python -m ci.pin")
    shell(line, clone)
    assert take_snapshot(clone).digest == before


def selected(line):
    """The tests that a command would run."""
    line = re.sub(r"ci/nox -s (tests|labs) --", "pytest", line)
    listing = shell(line, ROOT, PYTEST_ADDOPTS="--collect-only -q -p no:cacheprovider")
    return re.findall(r"^(\S+\.py)::(\w+)", listing, re.MULTILINE)


def test_the_audits_fuzzers_are_selected_and_read_that_variable():
    line = block("testing.md", "FERRULE_FUZZ").text
    assert len(selected(line)) >= 4
    count = "python -c 'import fuzzing; print(fuzzing.fuzz(1).max_examples)'"
    assert shell(f"{words(line)[0]} {count}", ROOT / "tests/packaging") == "50\n"


def test_the_handshakes_fuzzers_run():
    line = block("testing.md", "FUZZ_SECONDS").text.replace("=600 ", "=0.1 ")
    printed = shell(line.replace("ci/nox -s tests --", "pytest -s"), ROOT)
    assert len(re.findall(r"\d+ rounds", printed)) == 4


def test_the_rdma_lab_needs_only_packages_that_ci_installs():
    install, run = block("testing.md", "apt-get install").lines
    (listed,) = re.findall(
        r'^packages="(.*?)"', (ROOT / "ci/install-labs").read_text(), re.S | re.M
    )
    assert set(words(install)[3:]) <= set(listed.split())
    assert "test_on_soft_roce" in {name for _, name in selected(run)}


def test_choosing_rdma_ports(tmp_path):
    program = "import ferrule.buffer as b; o = b.rdma_overrides(); print((o.ports[0], o.gid_index))"
    (tmp_path / "train.py").write_text(program)
    printed = shell(block("rdma.md", "python train.py").text, tmp_path)
    assert printed == "((('mlx5_0', None), ('mlx5_1', 2)), 3)\n"


def test_the_suite_runs_on_a_backend_of_ones_own(tmp_path):
    # The page's other block is the example, which stays unclaimed so that it also runs alone.
    example = PAGES["buffer-backends.md"].read_text().split("```python\n")[1].split("```")[0]
    (tmp_path / "my_backend.py").write_text(example.replace('"procmem"', '"mine"'))
    printed = shell(
        block("buffer-backends.md", "FERRULE_TEST_MODULE").text,
        ROOT,
        PYTHONPATH=tmp_path,
        TMPDIR=tmp_path,
        PYTEST_ADDOPTS="-v -k test_offsets_count_bytes",
    )
    assert "test_offsets_count_bytes[mine] PASSED" in printed


def test_the_transfer_fuzzers_variables_get_through_to_it(tools):
    (line,) = re.findall(
        r"`(FERRULE_FUZZ_SECONDS.*?) ferrule-tools run", PAGES["soak.md"].read_text()
    )
    variables = dict(word.split("=") for word in words(line))
    printed = tools("run", "env", cwd=ROOT, CFLAGS="-march=native", **variables).stdout
    assert set(words(line)) <= set(printed.splitlines())
    assert "-march=native" not in printed
