"""What each release offered still works. tests/released/ has a folder for each commit.

Never edit a release's folder to make a test pass: users' programs cannot be edited either.
"""

import json
import shutil
import subprocess
import sys

import pytest
from json_outputs import OUTPUTS, keys

from ci import surface
from ci.bootstrap import ROOT
from ferrule_tools.config import load_config

RELEASES = sorted(path.parent for path in ROOT.glob("tests/released/*/surface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def stored(release, name):
    return json.loads((release / name).read_text())


def test_there_is_a_release():
    assert "6eb0c73" in [release.name for release in RELEASES]


@each_release
def test_names_signatures_bases_settings_commands_and_sessions(release):
    assert list(surface.breaks(stored(release, "surface.json"), surface.describe())) == []


@pytest.mark.slow
@each_release
@pytest.mark.parametrize("name", OUTPUTS)
def test_json_keys(release, name, tmp_path):
    released = set(stored(release, "json_keys.json")[name])
    assert released
    assert released - keys(OUTPUTS[name](tmp_path)) == set()


@each_release
def test_every_key_of_the_configuration_is_read(release):
    config = load_config(release / "every_key.toml")
    assert config.static == ("libs/one", "two==1.0")
    assert [(a.rule, a.file, a.reason) for a in config.allow] == [("needed", "pkg/*", "supplied")]
    assert (config.strict, config.sbom, config.abi3) == (True, True, "cp310")
    assert (config.smoke_test, config.export) == ("smoke.py", ("demo_*",))
    assert config.sources == ("libzmq",)
    assert config.build_system == {"requires": ["maturin"], "build-backend": "maturin"}


@pytest.mark.slow
@pytest.mark.timeout(900)
@each_release
@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("actors.py", "rank 2 exited with status 1 after ['about to crash']"),
        ("buffers.py", "the two shards sum to 104"),
        ("weight_sync.py 1", "version 1: 3 readers got the trainers' logits"),
    ],
)
def test_the_runtimes_examples(release, command, printed, tmp_path):
    script, *arguments = command.split()
    words = [sys.executable, release / "examples" / script, *arguments]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert printed in done.stdout


@pytest.mark.slow
@pytest.mark.timeout(900)
@each_release
def test_the_toolchains_example(release, tools, checkout, tmp_path):
    # It names its static library by a path from its place in a checkout.
    shutil.copytree(release / "examples", tmp_path / "examples")
    shutil.copytree(checkout / "build/rdma-core", tmp_path / "build/rdma-core")
    wheel = tools("wheel", tmp_path / "examples/static-extension", "-o", tmp_path).stdout.strip()
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    program = "import hardware_count as h; print(len(h.rdma_devices()), len(h.gpus()))"
    assert (
        subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path / "site") == b"2 2\n"
    )


def takes(function):
    return {"f": {"parameters": surface.parameters(function)}}


@pytest.mark.parametrize(
    "changed",
    [
        lambda b=1, a=0, *, c=2: 0,
        lambda a, renamed=1, *, c=2: 0,
        lambda a, b=9, *, c=2: 0,
        lambda a, new=0, b=1, *, c=2: 0,
        lambda a, *, b=1, c=2: 0,
        lambda a, b=1: 0,
        lambda a, b=1, *, c=2, new: 0,
    ],
)
def test_a_changed_signature_is_a_break(changed):
    assert list(surface.breaks(takes(lambda a, b=1, *, c=2: 0), takes(changed)))


def test_additions_are_no_break_and_losses_are():
    more = takes(lambda a, b=1, d=0, *, e=3, c=2, **rest: 0)
    assert list(surface.breaks(takes(lambda a, b=1, *, c=2: 0), more)) == []
    old = {"E": {"bases": ["ValueError"]}, "S": "5", "run": {"required": 1}, "gone": {}}
    new = {"E": {"bases": ["TypeError"]}, "S": "6", "run": {"required": 2}, "added": {}}
    assert list(surface.breaks(old, new)) == [
        "/E/bases/ValueError is gone",
        "/S was 5, and is 6",
        "/run/required arguments were 1, and are 2",
        "/gone is gone",
    ]
