"""Sessions. Run them with `ci/nox -s NAME`; the work is in ferrule_tools and ci/."""

import os
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from ci.bootstrap import ROOT, tools_python
from ci.parallel import IN_PARALLEL

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "tests"]

# The tests start thousands of interpreters, and each would compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# The torch matrix alone outgrows the default, and each session would fetch it again.
os.environ.setdefault("FERRULE_CACHE_LIMIT", "60G")

DIST = ROOT / "dist"
SUITES = ("tests/runtime", "tests/packaging")


def tool(session: nox.Session, module: str, *args: str | Path, capture: bool = False) -> str:
    """Runs a module of the toolchain or of ci/, from this checkout."""
    env = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "build/scripts")])}
    command = (tools_python(), "-m", module, *args)
    return str(session.run(*command, env=env, silent=capture, stderr=None)).strip()


def environment(session: nox.Session, group: str, *wheel: Path) -> str:
    return tool(session, "ci.environments", group, *wheel, capture=True)


def cargo(session: nox.Session, *args: str) -> None:
    tool(session, "ferrule_tools", "run", "cargo", *args)


def build(session: nox.Session) -> Path:
    """Leaves this checkout's wheel in dist/, or none."""
    for stale in DIST.glob("ferrule-*.whl"):
        stale.unlink()
    args = session.posargs if session.name == "wheel" else []
    return Path(tool(session, "ferrule_tools", "wheel", "-o", DIST, *args, capture=True))


def pytest(session: nox.Session, *args: str) -> None:
    built = build(session)
    python = environment(session, session.name, built)
    session.run(python, "-m", "pytest", *args, env={"FERRULE_WHEEL": str(built)})


@nox.session
def wheel(session: nox.Session) -> None:
    """Build the portable wheel into dist/."""
    built = build(session)
    session.log(f"{built.relative_to(ROOT)}, {built.stat().st_size / 1e6:.1f} MB")


@nox.session
def native(session: nox.Session) -> None:
    """Build the wheels of static libraries into dist/."""
    for project in ("build/rdma-core", "build/libzmq"):
        tool(session, "ferrule_tools", "wheel", project, "-o", DIST, *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Test the installed wheel, the toolchain and the crates. Arguments go to pytest."""
    pytest(session, *(session.posargs or [*SUITES, *IN_PARALLEL, "-m", "not slow"]))
    if not session.posargs:
        cargo(session, "test", "--locked", "--workspace")


@nox.session
def slow(session: nox.Session) -> None:
    """Run the tests that `tests` leaves out for their time. Arguments go to pytest."""
    pytest(session, "-m", "slow", *(session.posargs or [*SUITES, *IN_PARALLEL]))


@nox.session
def dev(session: nox.Session) -> None:
    """Make .nox/dev, in which plain `pytest` tests the checkout's Python with no build."""
    folder = Path(tool(session, "ci.editable", build(session), capture=True))
    session.log(f"now run `. {folder.relative_to(ROOT)}/bin/activate`, and then `pytest`")


@nox.session
def projects(session: nox.Session) -> None:
    """Build, release and audit real projects from PyPI. Arguments go to pytest."""
    pytest(session, *(session.posargs or ["tests/projects"]))


@nox.session(name="test-torch-matrix")
def torch_matrix(session: nox.Session) -> None:
    """Run tests/runtime on one wheel, for each torch and Python."""
    built = build(session)
    tool(session, "ferrule_tools", "matrix", built, "--tests", "tests/runtime", *session.posargs)


@nox.session
def labs(session: nox.Session) -> None:
    """Test against real verbs, sshd, Slurm and Ray. Arguments go to pytest."""
    pytest(session, *(session.posargs or ["tests/labs"]))


@nox.session
def frameworks(session: nox.Session) -> None:
    """Test the plug-ins on real vLLM and verl. `-- NAME` picks one, and the rest goes to pytest."""
    built = build(session)
    names = tool(session, "ci.frameworks", capture=True).split()
    chosen = [name for name in names if name in session.posargs]
    options = [argument for argument in session.posargs if argument not in names]
    for name in chosen or names:
        python = tool(session, "ci.frameworks", name, built, capture=True)
        tests = f"tests/frameworks/test_{name.partition('-')[0]}.py"
        session.run(python, "-m", "pytest", tests, *options)


@nox.session
def bench(session: nox.Session) -> None:
    """Measure speed and memory beside the peers. `-- --write` updates the manual's figures."""
    built = build(session)
    python = environment(session, "bench", built)
    session.run(python, "-m", "benchmarks", *session.posargs, env={"FERRULE_WHEEL": str(built)})


@nox.session
def soak(session: nox.Session) -> None:
    """Run the runtime under load and faults, for 20 minutes or `-- --seconds N`."""
    session.run(environment(session, "tests", build(session)), "-m", "ci.soak", *session.posargs)


@nox.session
def memcheck(session: nox.Session) -> None:
    """Run the FFI and memory code under valgrind."""
    session.run(
        environment(session, "tests", build(session)), "-m", "ci.memcheck", *session.posargs
    )


@nox.session
def docs(session: nox.Session) -> None:
    """Write the table of settings, and build the manual into site/."""
    python = environment(session, "tests", build(session))
    session.run(python, "-m", "ci.settings_page")
    session.run(python, "-m", "ci.docs")


def maintain(session: nox.Session, module: str, *args: str) -> None:
    session.run(environment(session, "release"), "-m", module, *args, *session.posargs)


@nox.session
def release(session: nox.Session) -> None:
    """Make, check and lay out a whole release in dist/. `-- GATE` runs that gate alone."""
    maintain(session, "ci.release")


@nox.session
def reproduce(session: nox.Session) -> None:
    """Build twice, in different folders with separate caches, and compare the bytes."""
    maintain(session, "ci.release", "reproduce")


@nox.session(name="minimal-root")
def minimal_root(session: nox.Session) -> None:
    """Run the README's commands as a plain user, in a Debian that has only Python."""
    tool(session, "ci.minimal_root", *session.posargs)


@nox.session(name="torch-table")
def torch_table(session: nox.Session) -> None:
    """Write the audit's table of torch's exports. `-- --check` only looks for new releases."""
    tool(session, "ferrule_tools.audit.torch_table", *session.posargs)


@nox.session
def pin(session: nox.Session) -> None:
    """`-- NAME VERSION` moves a pinned source to that version."""
    maintain(session, "ci.pin")


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff, mypy, rustfmt and clippy, and check the workflows."""
    python = environment(session, "lint")
    session.run(python, "-m", "ruff", "check")
    session.run(python, "-m", "ruff", "format", "--check")
    session.run(python, "-m", "mypy")
    session.run(python, "-m", "ci.workflows")
    cargo(session, "fmt", "--check")
    cargo(session, "clippy", "--locked", "--workspace", "--all-targets", "--", "-D", "warnings")
