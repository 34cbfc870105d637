"""A store and its folder mend each other: lost volumes, removed files, and a full disk."""

import json
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest
from store_folders import SAMPLE, flip, in_saver, saved, versions_in, wait_until_tidy
from store_kit import MIB, chunks, filled, kill_and_wait, on, until

from ferrule.store import (
    DamagedFileError,
    DegradedWarning,
    LocalRankStrategy,
    MissingKeyError,
    SaveError,
    VersionError,
    VolumeLostError,
)


def file_of(path, key):
    keys = json.loads((path / "manifest.json").read_text())["keys"]
    return path / keys[key][-1]["tensors"]["name"]


def test_what_was_saved_outlives_the_only_volume(new_store, tmp_path, workers):
    store, reader = new_store(path=tmp_path, keep=2), workers.slice(ranks=0)
    for version in 1, 2:
        store.put("k", {"w": filled(version), "step": version}, version)
    store.flush()
    before = saved(tmp_path)
    # The controller has yet to learn of this death.
    os.kill(store.volume_pids()[0], signal.SIGKILL)
    for version in 2, 1:
        value = on(reader, lambda n: store.get("k", version=n), version)
        assert value["step"] == version and (value["w"] == version).all()
    with pytest.raises(VersionError):
        store.put("k", 0, 2)

    kill_and_wait(store.volume_pids()[0])
    store.kill_controller()
    store.put("other", filled(3))
    until(lambda: store.stats()["bytes_stored"] > 6 * MIB and not store.stats()["lost"])
    assert (store.get("k")["w"] == 2).all() and (store.get("other") == 3).all()
    store.flush()
    assert saved(tmp_path)["k"] == before["k"]


def test_a_mesh_gets_back_what_was_saved_while_it_has_a_volume(
    new_store, new_procs, tmp_path, workers
):
    """The capacity has no room for the shard that is left, beside the whole."""
    store = new_store(None, LocalRankStrategy(), new_procs(2), 5 * MIB, path=tmp_path)
    whole = np.arange(MIB // 2)
    for rank, (shard, spec) in enumerate(chunks(whole, 2, 0)):
        on(
            workers.slice(ranks=rank),
            lambda *a: store.put("k", a[0], 1, tensor_slice_spec=a[1]),
            shard,
            spec,
        )
    store.flush()
    assert [volume["bytes_stored"] for volume in store.stats()["volumes"]] == [2 * MIB] * 2
    kill_and_wait(store.volume_pids()[0])
    assert (store.get("k") == whole).all() and store.stored() == 4 * MIB

    kill_and_wait(store.volume_pids()[1])
    until(lambda: store.stats()["lost"])
    with pytest.raises(VolumeLostError, match=r"from the folder once a volume lives.*add_volumes"):
        store.get("k")
    store.add_volumes(new_procs(), capacity=MIB)
    with pytest.raises(VolumeLostError, match=f"does not fit.*capacity is {MIB}"):
        store.get("k")
    store.add_volumes(new_procs(), capacity=5 * MIB)
    assert (store.get("k") == whole).all()

    flip(file := file_of(tmp_path, "k"), -1)
    kill_and_wait(store.volume_pids()[2])
    until(lambda: store.stats()["damaged"])
    for call in lambda: store.get("k"), store.flush:
        with pytest.raises(DamagedFileError, match=file.name):
            call()
    store.put("k", filled(7), 1)
    store.flush()
    assert versions_in(tmp_path) == {"k": [1]}


def test_flush_writes_again_what_has_left_the_folder(new_store, tmp_path):
    path = tmp_path / "store"
    store = new_store(path=path)
    saver = in_saver(store)
    store.put_batch({"a": filled(1), "b": filled(2)})
    for harm, key in [
        (lambda: file_of(path, "a").unlink(), None),
        (lambda: os.truncate(file_of(path, "b"), 100), "b"),
        (lambda: (path / "manifest.json").unlink(), "a"),
        (lambda: (path / "manifest.json").write_text("{}"), None),
        (lambda: shutil.rmtree(path), "a"),
    ]:
        store.flush()
        on(saver, wait_until_tidy)
        harm()
        store.flush(key)
        assert versions_in(path) == {"a": [1], "b": [1]}
    assert file_of(path, "b").read_bytes().endswith(filled(2).tobytes())

    on(saver, wait_until_tidy)
    file_of(path, "a").unlink()
    kill_and_wait(store.volume_pids()[0])
    until(lambda: store.stats()["damaged"])
    for call in store.flush, store.shutdown:
        with pytest.raises(SaveError, match="Version 1 of 'a' was lost"):
            call()
    store.flush("b")
    store.delete("a")
    for key in None, "a":
        store.flush(key)
    with pytest.raises(MissingKeyError):
        store.flush("never put")
    assert versions_in(path) == {"b": [1]}


def test_older_versions_behind_a_damaged_one_are_named_and_kept(new_store, tmp_path):
    path = shutil.copytree(SAMPLE, tmp_path / "sample")
    file_of(path, "policy").unlink()
    before = (path / "manifest.json").read_bytes()
    with pytest.warns(DegradedWarning):
        store = new_store(path=path)
    store.kill_controller()
    for call in store.get, store.flush:
        with pytest.raises(DamagedFileError, match=r"also has version 10 of 'policy'.*keep=2"):
            call("policy")
    store.shutdown()
    assert (path / "manifest.json").read_bytes() == before


def test_a_delete_frees_a_full_disk(run_program, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs user namespaces, to mount a small disk")
    source = """
        import contextlib, json, os
        from store_kit import MIB, Store, filled
        from ferrule.store import SaveError

        def fill():
            with contextlib.suppress(OSError), open("disk/junk", "ab", buffering=0) as junk:
                while True:
                    junk.write(bytes(MIB))

        def show():
            with open("disk/store/manifest.json") as file:
                print(*json.load(file)["keys"], len(os.listdir("disk/store")) - 2)

        store = Store("full")
        store.initialize(path="disk/store")
        store.put_batch({key: filled(1, MIB) for key in "abc"})
        store.flush()
        fill()
        store.delete("a")
        store.flush()
        show()

        fill()
        store.put("d", filled(2, MIB // 2))
        store.delete("b")
        try:
            store.flush()
        except SaveError as error:
            assert "No space" in str(error) and "call flush('b')" in str(error), error
            show()
        store.flush("b")
        store.flush()
        show()

        fill()
        store.put("too large", filled(3))
        store.delete("c")
        store.flush("c")
        store.flush("d")
        show()
        assert store.stats()["unsaved"] == ["too large"]
        store.delete("too large")
        store.flush()

        store.start("delete", "d")
        store.put("e", filled(4, 5 * MIB // 4))
        store.shutdown()
        show()
    """
    (tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=4m none disk && exec "$@"'
    done = run_program(source, ["unshare", "-rm", "sh", "-c", mount, "sh"])
    assert done.stdout.splitlines() == ["b c 2", "b c 2", "c d 2", "d 1", "e 1"]
