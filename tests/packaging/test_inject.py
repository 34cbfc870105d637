"""Installing, upgrading and removing, in a real environment with no pip."""

import os
import subprocess
import sys

import pytest
from fixture_targets import CLEAN, Venv, names, pure_wheel, run_inject, tree
from fixture_wheels import compile_c, extension, make_wheel, native_wheel

from ferrule_tools.cache import file_digest
from ferrule_tools.cli import main

APP = {
    "app/__init__.py": "def main(): print('app ran')",
    "app/old/deep.py": "",
    "app_helper.py": "",
    "app-1.0.data/scripts/app-raw": "#!python\nprint('raw ran')",
    "app-1.0.data/data/share/app/notes.txt": "notes",
    "app-1.0.data/headers/app.h": "",
    "app-1.0.dist-info/entry_points.txt": "[console_scripts]\napp = app:main\n",
}


@pytest.fixture
def env(tmp_path):
    return Venv(tmp_path / "an env")


@pytest.fixture
def index(tmp_path, monkeypatch):
    """A folder that stands for the package index."""
    (tmp_path / "index").mkdir()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "index"


@pytest.fixture
def inject(env, capsys):
    def run(*arguments, status=0):
        before = env.tree()
        result = run_inject(capsys, *arguments, "--python", env.python, status=status)
        if status:
            assert env.tree() == before
        return result

    return run


def test_a_native_wheel_is_imported_and_pip_sees_it(env, inject, tmp_path):
    wheel = native_wheel(tmp_path)
    result = inject(wheel)
    assert (names(result["installed"]), result["imported"]) == (["demo 1.0"], ["demo"])
    pip = [sys.executable, "-m", "pip", "--python", env.python]
    frozen = subprocess.check_output([*pip, "freeze"], env=CLEAN, text=True)
    assert frozen == f"demo @ {wheel.as_uri()}#sha256={file_digest(wheel)}\n"
    subprocess.run([*pip, "uninstall", "-qy", "demo"], env=CLEAN, check=True)
    assert list(env.site.iterdir()) == []


def test_remove_gives_back_the_tree_as_it_was(env, inject, tmp_path):
    before = env.tree()
    wheels = [pure_wheel(tmp_path, "app", requires=["dep"], files=APP), pure_wheel(tmp_path, "dep")]
    inject(*wheels)
    assert subprocess.check_output([env.prefix / "bin/app"], env=CLEAN) == b"app ran\n"
    assert subprocess.check_output([env.prefix / "bin/app-raw"], env=CLEAN) == b"raw ran\n"
    env.run("import app.old.deep, app_helper, dep")
    assert list(env.site.rglob("*.pyc"))
    assert names(inject("--remove", "App")["removed"]) == ["app 1.0", "dep 1.0"]
    assert env.tree() == before


SCRIPT = b'''
# coding: latin-1
"""caf\xe9"""
from __future__ import annotations
import sys
print(ascii(__doc__), sys.flags.ignore_environment, sys.flags.no_user_site, sys.argv[1:])
'''


@pytest.mark.parametrize("folder", ["env", "it's my\tenv $HOME", "long" * 40])
def test_scripts_run_from_any_path_and_keep_their_options(folder, capsys, tmp_path):
    env = Venv(tmp_path / folder)
    lines = {"#!python": "0 0", "#!pythonw -E\r": "1 0", "#!python3 -E -s": "1 1"}
    files = {f"app-1.0.data/scripts/{n}": line.encode() + SCRIPT for n, line in enumerate(lines)}
    files["app-1.0.data/scripts/shell"] = b"#!/bin/sh\necho untouched"
    run_inject(capsys, pure_wheel(tmp_path, "app", files=files), "--python", env.python)
    printed = {str(n): f"'caf\\xe9' {flags} ['a b']\n" for n, flags in enumerate(lines.values())}
    for name, expected in {**printed, "shell": "untouched\n"}.items():
        command = [env.prefix / "bin" / name, "a b"]
        done = subprocess.run(command, env={"PATH": os.defpath}, capture_output=True, text=True)
        assert (done.stdout, done.stderr) == (expected, "")


def test_clean_takes_out_what_pip_uninstall_left(env, inject, tmp_path):
    inject(pure_wheel(tmp_path, "stays", requires=["shared"]), pure_wheel(tmp_path, "shared"))
    before = env.tree()
    dependencies = pure_wheel(tmp_path, "dep", requires=["leaf"]), pure_wheel(tmp_path, "leaf")
    inject(pure_wheel(tmp_path, "app", requires=["dep", "shared"]), *dependencies)
    assert inject("--clean")["changed"] is False
    pip = [sys.executable, "-m", "pip", "--python", env.python]
    subprocess.run([*pip, "uninstall", "-qy", "app"], env=CLEAN, check=True)
    assert "--clean removes what it left: dep, leaf" in inject("--remove", "app", status=1)["fix"]
    assert names(inject("--clean", "--dry-run")["removed"]) == ["dep 1.0", "leaf 1.0"]
    assert names(inject("--clean")["removed"]) == ["dep 1.0", "leaf 1.0"]
    assert env.tree() == before


def test_allow_waives_only_the_files_that_it_names(inject, tmp_path):
    source = "extern int close_range(); int use(void) { return close_range(); }"
    newer = compile_c(source, glibc="2.34")
    files = {"demo/libxpu1.so": newer, "demo/libxpu2.so": newer}
    wheel = native_wheel(tmp_path, files=files)
    assert "--allow FILE" in inject(wheel, status=1)["fix"]
    assert "libxpu2.so" in inject(wheel, "--allow", "demo/libxpu1.so", status=1)["said"]
    assert "matches no file" in inject(wheel, "--allow=libxpu*", "--allow=typo", status=2)["error"]
    spoiled = native_wheel(
        tmp_path / "spoiled", files=files, spoil=lambda m: m.update({"demo/libxpu1.so": b""})
    )
    assert "not safe" in inject(spoiled, "--allow=*", status=1)["error"]
    result = inject(wheel, "--allow", "libxpu*")
    assert result["imported"] == ["demo"]
    assert "demo/libxpu1.so, demo/libxpu2.so" in result["notes"][0]


def test_doing_it_twice_changes_nothing_but_damage_is_mended(env, inject, tmp_path):
    wheel = pure_wheel(tmp_path, "app", files=APP)
    inject(wheel)
    whole, stamped = env.tree(), tree(env.prefix, times=True)
    assert inject(wheel)["changed"] is False
    assert tree(env.prefix, times=True) == stamped
    (env.site / "app/__init__.py").write_text("broken(")
    assert inject(wheel)["changed"] is True
    assert env.tree() == whole


@pytest.mark.parametrize("version", ["2.0", "1.0", "0.5"])
def test_an_upgrade_leaves_no_old_file(version, env, inject, tmp_path):
    new = pure_wheel(tmp_path / "new", "app", version, files={"app/__init__.py": "NEW = 1"})
    inject(new)
    expected = env.tree()
    inject("--remove", "app")
    inject(pure_wheel(tmp_path, "app", requires=["dep"], files=APP), pure_wheel(tmp_path, "dep"))
    env.run("import app.old.deep, app_helper")
    inject(new)
    after = env.tree()
    receipt = [key for key in after if key.endswith(("ferrule-inject.json", "RECORD"))]
    assert after.keys() == expected.keys()
    assert all(after[key] == expected[key] for key in after.keys() - receipt)


def test_packages_that_share_a_folder_leave_in_any_order(env, inject, tmp_path):
    before = env.tree()
    for name in ("one", "two"):
        wheel = pure_wheel(tmp_path, name, files={f"space/{name}/__init__.py": ""})
        assert inject(wheel)["imported"] == [f"space.{name}"]
    inject("--remove", "one")
    env.run("import space.two")
    inject("--remove", "two")
    assert env.tree() == before


@pytest.mark.parametrize("together", [False, True])
def test_packages_may_share_an_identical_file(together, env, inject, tmp_path):
    before = env.tree()
    one, two = (
        pure_wheel(tmp_path, name, files={"nvidia/__init__.py": "", f"nvidia/{name}.py": ""})
        for name in ("one", "two")
    )
    for wheels in [[one, two]] if together else [[one], [two]]:
        inject(*wheels)
    assert inject(one, two)["changed"] is False
    other = pure_wheel(tmp_path, "one", "2.0", files={"nvidia/__init__.py": "other = 1"})
    assert "already exists" in inject(other, status=1)["error"]
    inject("--remove", "one")
    assert env.run("import nvidia.two; print(nvidia.__file__)").endswith("__init__.py")
    inject("--remove", "two")
    assert env.tree() == before


def test_an_identical_file_of_the_users_is_not_taken_over(env, inject, tmp_path):
    (env.site / "app.py").write_text("")
    wheel = pure_wheel(tmp_path, "app", files={"app.py": ""})
    assert "already exists" in inject(wheel, status=1)["error"]


def test_site_packages_stays_when_the_last_package_leaves(env, inject, tmp_path):
    (env.site / "other.py").touch()
    inject(pure_wheel(tmp_path, "app"))
    (env.site / "other.py").unlink()
    inject("--remove", "app")
    assert env.site.is_dir()


def test_requirements_are_read_past_a_licence_and_across_lines(inject, tmp_path):
    metadata = "License: one\n        \f\n        two\nRequires-Dist: absent\n >=2\n"
    wheel = pure_wheel(tmp_path, "app", metadata=metadata)
    assert "absent>=2 is needed" in inject(wheel, "--no-index", status=1)["error"]


def test_older_kinds_of_metadata_count_as_installed(env, inject, tmp_path):
    inject(pure_wheel(tmp_path, "lib"))
    for info, file in (("old_user.egg-info", "PKG-INFO"), ("a-b-2_cpu.dist-info", "METADATA")):
        (env.site / info).mkdir()
        name = "old-user" if file == "PKG-INFO" else "a-b"
        (env.site / info / file).write_text(f"Name: {name}\nVersion: 2+cpu\n")
    (env.site / "old_user.egg-info/requires.txt").write_text("lib<2\n")
    app = pure_wheel(tmp_path, "app", requires=["old-user==2", "a-b==2"])
    assert len(inject(app, "--no-index")["kept"]) == 2
    assert "needs lib<2" in inject(pure_wheel(tmp_path, "lib", "2"), status=1)["error"]


def test_remove_spares_the_users_files_and_needed_packages(env, inject, tmp_path):
    dep = pure_wheel(tmp_path, "dep")
    inject(pure_wheel(tmp_path, "app", requires=["dep"], files=APP), dep)
    assert "app 1.0 needs dep" in inject("--remove", "dep", status=1)["error"]
    env.preinstall("other", "1.0", ["dep"])
    (env.site / "app/mine.txt").write_text("mine")
    assert names(inject("--remove", "app")["removed"]) == ["app 1.0"]
    assert os.listdir(env.site / "app") == ["mine.txt"]
    assert "installed by pip" in inject("--remove", "other", status=1)["error"]
    assert "not installed" in inject("--remove", "absent", status=1)["error"]


def test_a_dependency_asked_for_by_name_outlives_what_brought_it(inject, tmp_path):
    dep = pure_wheel(tmp_path, "dep")
    inject(pure_wheel(tmp_path, "app", requires=["dep"]), dep)
    inject(dep)
    assert names(inject("--remove", "app")["removed"]) == ["app 1.0"]


def test_a_tampered_record_deletes_nothing_outside(env, inject, tmp_path):
    inject(pure_wheel(tmp_path, "app"))
    (victim := tmp_path / "victim").write_text("mine")
    with (env.site / "app-1.0.dist-info/RECORD").open("a") as record:
        record.write(f"{victim},,\n{os.path.relpath(victim, env.site)},,\n")
    inject("--remove", "app")
    assert victim.exists()


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (lambda: {"demo.py": "raise RuntimeError('no good')"}, "no good"),
        (lambda: {"demo.py": "import os; os._exit(0)"}, "failed"),
        (lambda: {"_native.abi3.so": compile_c(extension("__builtin_trap()"))}, "crashed"),
    ],
)
def test_a_failed_import_rolls_back_to_the_old_version(files, said, env, inject, tmp_path):
    inject(pure_wheel(tmp_path, "demo"))
    broken = make_wheel(tmp_path, files(), version="2.0", requires=["dep"])
    assert said in inject(broken, pure_wheel(tmp_path, "dep"), status=1)["said"]
    assert env.run("import demo; print(demo.VERSION)") == "1.0"


def test_the_import_must_find_the_new_files(env, inject, tmp_path, monkeypatch):
    assert "hides the new" in inject(pure_wheel(tmp_path, "textwrap"), status=1)["said"]
    (tmp_path / "app.py").write_text("")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert inject(pure_wheel(tmp_path, "app"))["imported"] == ["app"]


def test_what_is_installed_is_left_alone(env, inject, tmp_path):
    env.preinstall("torch", "2.4.1+cpu", ["absent"])
    app = pure_wheel(tmp_path, "app", requires=["torch>=2"])
    result = inject(app, pure_wheel(tmp_path, "torch", "2.9"), "--no-index")
    assert (names(result["installed"]), names(result["kept"])) == (["app 1.0"], ["torch 2.4.1+cpu"])
    inject("--remove", "app")
    assert env.run("import torch; print(torch.VERSION)") == "2.4.1+cpu"


def test_conflicts_are_reported_not_overridden(env, inject, tmp_path):
    env.preinstall("torch", "2.4")
    torch, app = (
        pure_wheel(tmp_path, "torch", "2.9"),
        pure_wheel(tmp_path, "app", "1", ["torch>2.5"]),
    )
    assert "app 1 needs torch>2.5, but torch 2.4" in inject(app, torch, status=1)["error"]
    assert "already installed, by pip" in inject(torch, status=1)["error"]

    inject(pure_wheel(tmp_path, "lib"))
    env.preinstall("user", "1.0", ["lib<2"])
    assert "user 1.0 needs lib<2" in inject(pure_wheel(tmp_path, "lib", "2"), status=1)["error"]

    clash = pure_wheel(tmp_path, "clash", files={"torch.py": ""})
    assert "torch.py already exists" in inject(clash, status=1)["error"]
    twins = [pure_wheel(tmp_path, name, files={"same.py": name}) for name in ("one", "two")]
    assert "same.py" in inject(*twins, status=1)["error"]
    assert "Two different" in inject(app, pure_wheel(tmp_path, "app", "2"), status=2)["error"]


def test_dependencies_come_from_the_index_by_markers_and_extras(env, inject, index, tmp_path):
    pure_wheel(index, "dep", requires=["leaf; extra == 'fast'", "absent; extra == 'docs'"])
    pure_wheel(index, "dep", "2.0", metadata="Requires-Python: >=4\n")
    pure_wheel(index, "leaf")
    app = pure_wheel(tmp_path, "app", requires=["dep[fast]", "absent; sys_platform == 'win32'"])
    assert names(inject(app)["installed"]) == ["app 1.0", "dep 1.0", "leaf 1.0"]
    assert len(inject("--remove", "app")["removed"]) == 3


def test_only_a_wheel_that_was_given_records_its_file(env, inject, index, tmp_path):
    pure_wheel(index, "dep")
    inject(pure_wheel(tmp_path, "app", requires=["dep"]))
    assert [path.parent.name for path in env.site.glob("*/direct_url.json")] == [
        "app-1.0.dist-info"
    ]


def test_an_older_dependency_is_taken_to_fit_what_is_installed(env, inject, index, tmp_path):
    env.preinstall("numpy", "1.26")
    pure_wheel(index, "dep", "2.0", ["numpy>=2"])
    pure_wheel(index, "dep", "1.0", ["numpy"])
    picky = pure_wheel(tmp_path, "picky", requires=["dep>1"])
    assert "dep 2.0 needs numpy>=2" in inject(picky, status=1)["error"]
    assert "dep 1.0" in names(inject(pure_wheel(tmp_path, "app", requires=["dep"]))["installed"])


def test_a_dependency_that_was_brought_is_replaced_when_needed(inject, index, tmp_path):
    inject(pure_wheel(tmp_path, "app", requires=["dep"]), pure_wheel(tmp_path, "dep"))
    pure_wheel(index, "dep", "2.0")
    result = inject(pure_wheel(tmp_path, "app", "2.0", ["dep>=2"]))
    assert names(result["installed"]) == ["app 2.0", "dep 2.0"]


def test_old_downloads_do_not_pile_up(inject, index, tmp_path):
    for name in ("one", "two"):
        pure_wheel(index, name)
        inject(pure_wheel(tmp_path, f"needs_{name}", requires=[name]))
        (marker,) = tmp_path.glob("cache/ferrule/downloads/*.done")
        os.utime(marker, (0, 0))
    assert [path.name[:3] for path in tmp_path.glob("cache/ferrule/downloads/*/*")] == ["two"]


def test_a_missing_dependency_is_named(inject, index, tmp_path):
    app = pure_wheel(tmp_path, "app", requires=["absent>1"])
    assert "absent>1" in inject(app, "--no-index", status=1)["error"]
    assert "wheel of absent" in inject(app, status=1)["fix"]


def test_a_dry_run_reports_and_writes_nothing(env, inject, tmp_path):
    stamped = tree(env.prefix, times=True)
    wheel = pure_wheel(tmp_path, "app", files=APP)
    assert names(inject(wheel, "--dry-run")["installed"]) == ["app 1.0"]
    inject(wheel, "--dry-run", "--target", tmp_path / "new/folder")
    assert tree(env.prefix, times=True) == stamped
    assert not (tmp_path / "new").exists()
    inject(wheel)
    assert names(inject("--remove", "app", "--dry-run")["removed"]) == ["app 1.0"]
    env.run("import app")


@pytest.mark.parametrize("existed", [False, True])
def test_target_installs_beside_the_python(existed, env, inject, tmp_path):
    folder, before = tmp_path / "new/my libs", env.tree()
    if existed:
        folder.mkdir(parents=True)
    inject(pure_wheel(tmp_path, "bad", files={"bad.py": "1/0"}), "--target", folder, status=1)
    assert folder.exists() == existed
    result = inject(pure_wheel(tmp_path, "app", files=APP), "--target", folder)
    assert f"PYTHONPATH='{folder}'" in result["notes"][0]
    env.run(f"import sys; sys.path.insert(0, {str(folder)!r}); import app")
    inject("--remove", "app", "--target", folder)
    assert env.tree() == before
    assert (folder.exists(), folder.parent.exists(), tree(folder)) == (existed, existed, {})


def test_a_read_only_python_needs_a_target(env, inject, tmp_path):
    env.site.chmod(0o555)
    result = inject(pure_wheel(tmp_path, "app"), status=1)
    assert "read-only" in result["error"]
    assert "--target DIR" in result["fix"] and "PYTHONPATH=DIR" in result["fix"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"spoil": lambda members: members.update({"app.py": b"other"})}, "does not match"),
        ({"spoil": lambda members: members.update({"extra.py": b""})}, "not in RECORD"),
        ({"files": {"../../escape.py": ""}}, "escapes"),
        ({"files": {"/tmp/escape.py": ""}}, "escapes"),
        ({"files": {"app-1.0.data/scripts/../../../x": ""}}, "escapes"),
        ({"files": {"app-1.0.data/nowhere/x": ""}}, "none of .data's"),
        ({"files": {"a": "", "a/b": ""}}, "twice"),
        (
            {"files": {"app-1.0.dist-info/entry_points.txt": "[console_scripts]\n../../x = a:b"}},
            "outside",
        ),
        ({"files": {"app-1.0.dist-info/entry_points.txt": "[console_scripts]\nx = ?"}}, "cannot"),
        ({"requires": ["not a requirement"]}, "malformed"),
        ({"requires": ["dep; os_name ~= 'x'"]}, "Mend that marker"),
    ],
)
def test_a_bad_wheel_is_refused(options, said, inject, tmp_path):
    assert said in inject(pure_wheel(tmp_path, "app", **options), status=1)["said"]


def test_a_link_does_not_lead_the_files_outside(env, inject, tmp_path):
    (tmp_path / "checkout").mkdir()
    (env.site / "app").symlink_to(tmp_path / "checkout")
    assert "symbolic link" in inject(pure_wheel(tmp_path, "app", files=APP), status=1)["error"]
    assert tree(tmp_path / "checkout") == {}


def test_bad_usage(env, capsys, tmp_path):
    wheel = pure_wheel(tmp_path, "app")
    for arguments, said in (
        ([wheel], "--python is missing"),
        (["--python", env.python], "either wheels or --remove"),
        ([wheel, "--python", tmp_path / "absent"], "There is no"),
        ([wheel, "--python", tmp_path], "not the prefix"),
        ([wheel, "--python", env.python, "--target", wheel], "not a folder"),
        ([tmp_path / "absent.whl", "--python", env.python], "Cannot read"),
    ):
        assert said in run_inject(capsys, *arguments, status=2)["error"]


def test_the_text_report_and_a_prefix_that_runs(env, capsys, tmp_path):
    assert main(["inject", str(pure_wheel(tmp_path, "app")), "--python", str(env.prefix)]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == ["  installed app 1.0", "  imported app"]
