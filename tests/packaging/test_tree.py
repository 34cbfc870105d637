"""A build sees the files and the git state that `pip wheel` would, and names what it does not."""

import json
import os
import subprocess
import sys
import tarfile
import zipfile

import pytest
from test_small_projects import pyproject, write

from ferrule_tools.errors import UsageError
from ferrule_tools.options import Options
from ferrule_tools.wheel import tree
from ferrule_tools.wheel.project import load_project
from ferrule_tools.wheel.sdist import build_release_sdist, build_sdist
from ferrule_tools.wheel.tree import survey

pytestmark = pytest.mark.usefixtures("with_git")


def git(folder, *arguments, **variables):
    settings = ["user.name=t", "user.email=t@localhost", "protocol.file.allow=always"]
    command = ["git", "-C", folder, *(word for each in settings for word in ("-c", each))]
    env = {**os.environ, **variables}
    return subprocess.check_output([*command, *arguments], text=True, env=env).strip()


def repository(folder, files, tag="v3.4.5"):
    write(folder, files)
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "one"], ["tag", tag]):
        git(folder, *command)
    return folder


@pytest.fixture
def copied(tmp_path):
    def copy(project, **options):
        survey(project, Options(**options)).copy_to(tmp_path / "copy")
        return tmp_path / "copy"

    return copy


def describe(folder):
    return git(folder, "describe", "--tags", "--dirty", GIT_CONFIG_GLOBAL=os.devnull)


def left_out(project, **options):
    return [loss.name for loss in survey(project, Options(**options)).left_out]


def test_ignored_files_are_seen_but_not_caches_or_earlier_builds(tmp_path):
    project = repository(tmp_path / "p", {".gitignore": "*\n!.gitignore\n!*.c", "a.c": ""})
    shipped = {"pkg/a_pb2.py": "", "pkg/dist/app.js": "", "pkg/libready.so": ""}
    quiet = [".venv/pyvenv.cfg", "pkg/__pycache__/a.pyc", "build/temp.x/a.o", "dist/a.whl"]
    named = ["target/CACHEDIR.TAG", "out/CMakeCache.txt", "a.o"]
    write(project, {**shipped, **dict.fromkeys(quiet + named, "")})
    assert set(survey(project, Options()).files) == {".gitignore", "a.c", *shipped}
    assert left_out(project) == ["out", "target", "a.o"]
    assert left_out(project, exclude=("/target", "*.o"), include=("out/",)) == []
    assert "out/CMakeCache.txt" in survey(project, Options(include=("out/",))).files


def test_a_large_ignored_folder_is_named_and_a_tracked_one_is_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "MAX_IGNORED_FILES", 3)
    many = {f"{folder}/{n}": "" for folder in ("data", "src") for n in range(4)}
    project = repository(tmp_path / "p", {".gitignore": "data/\n*.pt", **many})
    with (project / "model.pt").open("w") as sparse:
        sparse.truncate(tree.MAX_IGNORED_BYTES + 1)
    assert left_out(project) == ["data", "model.pt"]
    assert "src/3" in survey(project, Options()).files
    assert "data/3" in survey(project, Options(include=("data",))).files
    assert [n for n in survey(project, Options(include=("data/2",))).files if "data" in n] == [
        "data/2"
    ]


@pytest.mark.parametrize("out", [".", "wheel [house]", "../beside"])
def test_a_delivered_wheel_is_no_input_of_the_next_build(tmp_path, out):
    project = repository(tmp_path, {"py/setup.py": ""}) / "py"
    write(project / out, {"demo-1-cp312-cp312-manylinux_2_17_x86_64.whl": ""})
    options = Options(exclude=tree.delivered_to(project / out, project))
    assert list(survey(project, options).files) == ["py/setup.py"]


def test_all_of_an_sdist_is_seen_and_nothing_above_it(tmp_path):
    files = {"pyproject.toml": "[tool.ferrule]\nroot = '..'", "PKG-INFO": ""}
    files |= {"tests/env/pyvenv.cfg": "", "data/CACHEDIR.TAG": ""}
    with tarfile.open(tmp_path / "demo-1.tar.gz", "w:gz") as sdist:
        sdist.add(write(tmp_path / "demo-1", files), "demo-1")
    assert load_project(tmp_path / "demo-1.tar.gz").snapshot.files.keys() == files.keys()
    assert load_project(tmp_path / "demo-1").snapshot.files.keys() <= files.keys()


def test_the_root_is_the_repository_or_what_is_named(tmp_path, monkeypatch):
    top = repository(tmp_path / "top", {"core/a.c": "", "py/setup.py": "", ".gitignore": "tmp"})
    assert "core/a.c" in survey(top / "py", Options()).files
    assert list(survey(top / "py", Options(root=".")).files) == ["py/setup.py"]
    assert list(survey(top / "py", Options(root=".", no_git=True)).files) == ["setup.py"]
    for folder, name in (("tmp", "setup.py"), ("sdist", "PKG-INFO")):
        assert list(survey(write(top / folder, {name: ""}), Options()).files) == [name]
    monkeypatch.setenv("HOME", str(top))
    assert list(survey(top / "py", Options()).files) == ["setup.py"]
    with pytest.raises(UsageError, match="does not hold the project"):
        survey(top / "py", Options(root="../core"))


def test_links_lead_to_the_same_contents(tmp_path, copied):
    outside = write(tmp_path / "elsewhere", {"deep/lib/a": "a", "deep/b": "b"})
    (outside / "deep/lib/up").symlink_to("../b")
    project = write(tmp_path / "p", {"real/c": "c", "b": "not this", "skipped/d": "d"})
    (project / "empty").mkdir()
    links = {
        "inner": "real",
        "outer": "../elsewhere/deep/lib",
        "absolute": project / "real/c",
        "to-skipped": "skipped",
        "loop": tmp_path,
        "dangling": "generated",
    }
    for name, target in links.items():
        (project / name).symlink_to(target)
    copy = copied(project, exclude=("/skipped",))
    for name in ("inner/c", "outer/a", "outer/up", "absolute", "to-skipped/d"):
        assert (copy / name).read_text() == (project / name).read_text()
    assert [p.name for p in sorted(copy.rglob("*")) if p.is_symlink()] == ["dangling", "inner"]
    assert (copy / "empty").is_dir()
    assert left_out(project) == ["loop"]


@pytest.mark.parametrize("stale", [True, False])
def test_a_generated_file_stays_older_or_newer_than_its_source(tmp_path, copied, stale):
    project = repository(tmp_path / "p", {".gitignore": "*.c", "a.pyx": "", "configure": ""})
    os.utime(copied(write(project, {"a.c": "", "lib.rs": ""})) / "lib.rs", (1, 1))
    for name, moment in {"configure": 10, "a.pyx": 20, "a.c": 5 if stale else 30}.items():
        os.utime(project / name, (moment, moment))
    times = {path.name: path.stat().st_mtime for path in copied(project).iterdir()}
    assert (times["a.c"] < times["a.pyx"]) == stale
    assert times["configure"] == times["a.pyx"]
    assert times["lib.rs"] == 1


def test_git_answers_as_in_the_original_and_never_changes_it(tmp_path, copied):
    project = repository(tmp_path / "p", {"a": "", "docs/b": "", "pkg/c": ""})
    (project / "link").symlink_to(write(tmp_path, {"outside": ""}) / "outside")
    git(project, "add", "link")
    git(project, "commit", "-qm", "two")
    clean = describe(project)
    before = {p: p.read_bytes() for p in project.rglob("*") if p.is_file()}
    assert describe(copied(project, exclude=("/docs",))) == clean
    assert describe(copied(project / "pkg", root=".")) == clean
    git(copied(project), "commit", "--allow-empty", "-qm", "by the build")
    assert {p: p.read_bytes() for p in project.rglob("*") if p.is_file()} == before
    digests = [survey(project, Options()).digest]
    for change in (["tag", "v4"], ["checkout", "-qb", "other"], ["rm", "-q", "--cached", "a"]):
        git(project, *change)
        digests.append(survey(project, Options()).digest)
        assert describe(copied(project)) == describe(project)
    assert len(set(digests)) == 4


def test_worktrees_shallow_clones_and_submodules(tmp_path, copied):
    library = repository(tmp_path / "library", {"l.c": ""}, tag="v9")
    project = repository(tmp_path / "p", {"a": ""})
    git(project, "submodule", "add", "-q", library, "vendor")
    git(project, "commit", "-qm", "two")
    git(project, "tag", "v5")
    git(project, "worktree", "add", "-q", "--detach", tmp_path / "worktree", "v3.4.5")
    git(tmp_path, "clone", "-q", "--depth=1", project.as_uri(), "shallow")
    assert describe(copied(tmp_path / "worktree")) == "v3.4.5"
    assert describe(copied(tmp_path / "shallow")) == "v5"
    assert git(tmp_path / "copy", "rev-list", "--count", "HEAD") == "1"
    assert (describe(copied(project)), describe(tmp_path / "copy/vendor")) == ("v5", "v9")
    assert describe(copied(project / "vendor")) == "v9"
    (project / "vendor/l.c").write_text("edited")
    assert describe(copied(project)) == "v5-dirty"


def test_the_users_line_ends_do_not_make_the_copy_dirty(tmp_path, copied, monkeypatch):
    (tmp_path / "gitconfig").write_text("[core]\nautocrlf = true\nsafecrlf = false")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    assert describe(copied(repository(tmp_path / "p", {"a": b"one\r\n"}))) == "v3.4.5"


def test_tests_pages_commits_and_the_quick_loop_do_not_change_the_runtimes_key(checkout):
    runtime = load_project(checkout).snapshot
    tops = {
        "Cargo.lock",
        "Cargo.toml",
        "LICENSE",
        "README.md",
        "crates",
        "pyproject.toml",
        "python",
    }
    assert {name.partition("/")[0] for name in runtime.files} == tops
    assert [name for name in runtime.files if name.endswith(".so") or "/tests/" in name] == []
    assert (runtime.repositories, runtime.left_out, runtime.name) == ((), (), "source")


SCM = pyproject(
    ["setuptools", "setuptools-scm"],
    "setuptools.build_meta",
    "[tool.setuptools]\npackages = ['pkg']\n[tool.setuptools.package-data]\npkg = ['*.js']\n"
    "[tool.setuptools_scm]\nroot = '..'\n",
).replace("version = '1'", "dynamic = ['version']")


def members(wheel):
    return sorted(zipfile.ZipFile(wheel).namelist())


@pytest.mark.slow
def test_a_dirty_monorepo_gives_pips_version_and_files(tools, tmp_path):
    files = {"py/pyproject.toml": SCM, "py/pkg/__init__.py": "", ".gitignore": "*.js\n*_pb2.py"}
    project = repository(tmp_path / "top", {**files, "shared.py": "1"}) / "py"
    (project / "pkg/shared.py").symlink_to("../../shared.py")
    write(project, {"pkg/app.js": "", "pkg/a_pb2.py": "", "pkg/__init__.py": "edited"})
    ours = tools("wheel", project, "-o", tmp_path / "ours").stdout.strip()
    pip = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path / "pips"]
    subprocess.run([*pip, project], check=True)
    (pips,) = (tmp_path / "pips").iterdir()
    assert pips.name.startswith("demo-3.4.6.dev0+g")
    assert (os.path.basename(ours), members(ours)) == (pips.name, members(pips))
    assert {"pkg/app.js", "pkg/a_pb2.py", "pkg/shared.py"} < set(members(ours))
    pretended = tools("wheel", project, "-o", tmp_path, SETUPTOOLS_SCM_PRETEND_VERSION="7")
    assert pretended.stdout.endswith("demo-7-py3-none-any.whl\n")


@pytest.mark.slow
def test_outside_git_a_failed_build_asks_for_the_root_and_the_folders_name_is_kept(tools, tmp_path):
    script = "import os, setuptools\nopen('../shared')\n"
    script += "setuptools.setup(name='demo', version=os.path.abspath('..').rpartition('-')[2])"
    project = write(tmp_path / "demo-2.5", {"py/setup.py": script, "shared": ""}) / "py"
    assert "--root" in json.loads(tools("wheel", project, "--json", status=1).stdout)["fix"]
    done = tools("wheel", "py", "--root", ".", cwd=project.parent)
    assert done.stdout.endswith("demo-2.5-py3-none-any.whl\n")


@pytest.mark.slow
def test_sdists_have_gits_version_and_no_ignored_file_unasked(tmp_path, capsys):
    table = SCM.replace("root = '..'", "") + "[tool.ferrule]\ninclude = ['*_pb2.py']"
    files = {"pyproject.toml": table, "pkg/__init__.py": "", ".gitignore": ".env\n*_pb2.py"}
    project = write(repository(tmp_path / "p", files), {".env": "secret", "pkg/a_pb2.py": ""})
    for build in (build_sdist, build_release_sdist):
        with tarfile.open(build(project, tmp_path / build.__name__)) as sdist:
            assert "demo-3.4.5/pkg/a_pb2.py" in sdist.getnames()
            assert "demo-3.4.5/.env" not in sdist.getnames()
    assert "which git ignores: .env" in capsys.readouterr().err
