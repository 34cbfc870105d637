"""A store with a folder: what is saved, what a new store serves, and faults at any moment."""

import errno
import json
import os
import pkgutil
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import store_sample
from store_folders import SAMPLE, flip, in_saver, saved, versions_in, wait_until_tidy
from store_kit import (
    LONG,
    MIB,
    Store,
    block,
    chunks,
    filled,
    held,
    kill_and_wait,
    on,
    until,
)

import ferrule
from ci.suspending import suspend
from ferrule.store import (
    DamagedFileError,
    DegradedWarning,
    MissingKeyError,
    SaveError,
    StoreFullError,
    TensorSlice,
    VolumeLostError,
)
from ferrule.store._saving import folder as folders
from ferrule.store._saving import manifest


@pytest.fixture
def sample(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "sample"))


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()
    elif isinstance(expected, (dict, list)):
        assert len(found) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(found[key], expected[key])
    else:
        assert found == expected


def test_the_sample_folder_opens_and_is_left_as_it_is(new_store, sample):
    before = {file.name: file.read_bytes() for file in sample.iterdir()}
    store = new_store(path=sample, keep=2)
    for key, versions in store_sample.arrays().items():
        for version, value in versions.items():
            assert_same(store.get(key, version=version), value)
    policy = store.get("policy")
    assert policy["step"] == 20 and policy["head"] is policy["embedding"]
    store.kill_controller()
    store.shutdown()
    assert {file.name: file.read_bytes() for file in sample.iterdir()} == before


@pytest.mark.torch
def test_the_samples_tensors_open(new_store, sample):
    torch = pytest.importorskip("torch")
    store, expected = new_store(path=sample), store_sample.tensors(torch)
    assert store.get("model")["weight"].dtype == torch.bfloat16
    model = {name: torch.zeros_like(tensor) for name, tensor in expected["model"].items()}
    store.get_state_dict("model", model)
    assert all(torch.equal(model[name], expected["model"][name]) for name in model)
    assert torch.equal(store.get("object").bias, expected["object"].bias)


@pytest.mark.parametrize(
    "name",
    [
        "store._client.tree:Placeholder",
        *(f"_serialize._tensors:{it}" for it in ("_tensor", "_tied_to", "_same", "_viewed")),
        *("_serialize._tensors:_set_attributes", "_serialize._code:_load_code"),
        *(f"_serialize._by_value:_find_{it}" for it in ("script", "function", "class")),
        *(f"_serialize._by_value:_fill_{it}" for it in ("function", "class")),
    ],
)
def test_what_saved_pickles_name_is_still_there(name):
    assert callable(pkgutil.resolve_name(f"ferrule.{name}"))


@pytest.mark.torch
def test_safetensors_loads_a_saved_model_by_its_own_names(new_store, tmp_path):
    torch, library = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    store, model = new_store(path=tmp_path), torch.nn.Sequential(torch.nn.BatchNorm1d(3))
    odd = {"a": torch.ones(3, dtype=torch.int8), "__metadata__": torch.ones(1).bfloat16()}
    odd |= {1: torch.ones(1).double(), "1": torch.ones(2, 0), "\udc80": torch.tensor([1j])}
    model(torch.randn(4, 3))
    store.put_state_dict(model.state_dict(), "model")
    store.put_state_dict(odd, "odd")
    store.flush()
    files = {key: tmp_path / it[0]["tensors"]["name"] for key, it in saved(tmp_path).items()}
    other = torch.nn.Sequential(torch.nn.BatchNorm1d(3))
    other.load_state_dict(library.load_file(files["model"]))
    assert torch.equal(other[0].running_mean, model[0].running_mean)
    loaded = library.load_file(files["odd"])
    assert loaded.keys() == {"a", "__metadata__#1", "1", "1#3", "\\udc80"}
    assert loaded["\\udc80"].view(torch.complex64).item() == 1j and loaded["1"].item() == 1


@pytest.mark.parametrize("mapped", [True, False])
def test_a_new_store_serves_shards_in_any_layout(new_store, tmp_path, mapped):
    whole = np.random.default_rng(0).integers(0, 1 << 30, (7, 600, 1000), np.int32)
    ferrule.configure(store_shared_memory=mapped)
    try:
        store = new_store(2, path=tmp_path)
        for dim in range(3):
            for shard, spec in chunks(whole, 3, dim):
                store.put(f"dim{dim}", shard, 4, tensor_slice_spec=spec)
        store.put("gone", 1)
        store.flush("gone")
        store.delete("gone")
        store.shutdown()
        store = new_store(3, path=tmp_path, replicas=2)
    finally:
        ferrule.configure(store_shared_memory=None)
    assert versions_in(tmp_path) == {f"dim{dim}": [4] for dim in range(3)}
    assert len(os.listdir(tmp_path)) == 3 + 2 and store.stored() == 3 * 2 * whole.nbytes
    kill_and_wait(store.volume_pids()[0])
    expected, _ = block(whole, (1, 50, 3), (5, 500, 900))
    for key in saved(tmp_path):
        assert store.latest(key) == 4 and np.array_equal(store.get(key), whole)
        spec = TensorSlice((1, 50, 3), expected.shape, whole.shape)
        assert np.array_equal(store.get(key, tensor_slice_spec=spec), expected)


def test_flush_waits_for_a_version_that_is_not_whole_yet(new_store, store, tmp_path):
    with pytest.raises(SaveError, match="path="):
        store.flush()
    store = new_store(path=tmp_path, keep=2)
    [(top, first), (bottom, second)] = chunks(filled(1), 2, 0)
    store.put("k", top, 5, tensor_slice_spec=first)
    with pytest.raises(MissingKeyError, match="no version 5 of 'k', nor a newer one"):
        store.flush("k", 5)
    flushing = store.start("flush", "k", 5, LONG)
    store.put("k", bottom, 5, tensor_slice_spec=second)
    flushing.get(LONG)
    assert versions_in(tmp_path) == {"k": [5]}
    for version in 6, 7:
        store.start("put", "k", filled(version), version)
    store.flush()
    assert versions_in(tmp_path) == {"k": [6, 7]} and store.stats()["unsaved"] == []
    # The same key and number, with other values.
    store.start("delete", "k")
    store.start("put", "k", filled(8), 7)
    store.shutdown()
    assert (new_store(path=tmp_path).get("k") == 8).all()


def fail_at(step, how):
    """In the saver's proc: its nth call that changes the disk ends as `how` says."""
    steps = iter(range(1000))

    class Failing:
        def __getattr__(self, name):
            real = getattr(os, name)
            if name not in ("open", "write", "fsync", "replace", "unlink"):
                return real

            def call(*args):
                if next(steps, None) == step:
                    held["failed"] = name
                    if name == "write":
                        real(args[0], args[1][: len(args[1]) // 2])
                    how()
                return real(*args)

            return call

    held.pop("failed", None)
    folders.os = Failing()


def test_the_folder_is_whole_at_every_step_of_a_save(new_store, tmp_path):
    """The folder at each step is what a kill there would leave. The step then fails."""
    path, copy = tmp_path / "store", tmp_path / "copy"
    store = new_store(path=path)
    saver, met = in_saver(store), set()

    def full_disk():
        shutil.copytree(path, copy)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store.put_batch({"a": {"w": filled(0)}, "b": filled(0)}, 0)
    store.flush()
    on(saver, wait_until_tidy)
    for step in range(100):
        on(saver, fail_at, step, full_disk)
        store.put_batch({"a": {"w": filled(step + 1)}, "b": filled(step + 1)}, step + 1)
        until(lambda: store.start("flush").exception(LONG) is None)
        assert versions_in(path) == {"a": [step + 1], "b": [step + 1]}
        on(saver, wait_until_tidy)
        if not copy.exists():
            break
        assert versions_in(copy) in [{"a": [n], "b": [n]} for n in (step, step + 1)]
        met.add(on(saver, lambda: held["failed"]))
        shutil.rmtree(copy)
    assert met == {"open", "write", "fsync", "replace", "unlink"}
    assert len(os.listdir(path)) == 3 + 2


def test_a_file_that_cannot_grow_is_reported_and_the_store_goes_on(new_store, tmp_path):
    import resource

    store = new_store(path=tmp_path)
    store.put("k", filled(1), 1)
    store.flush()
    saver = on(in_saver(store), os.getpid)
    limits = resource.prlimit(saver, resource.RLIMIT_FSIZE)
    resource.prlimit(saver, resource.RLIMIT_FSIZE, (MIB, limits[1]))
    store.put("k", filled(2), 2)
    for call in store.flush, store.shutdown:
        with pytest.raises(SaveError, match=f"{tmp_path}.*File too large"):
            call()
    assert "File too large" in store.stats()["save_error"] and store.stats()["unsaved"] == ["k"]
    assert versions_in(tmp_path) == {"k": [1]} and (store.get("k") == 2).all()
    resource.prlimit(saver, resource.RLIMIT_FSIZE, limits)
    store.shutdown()
    assert versions_in(tmp_path) == {"k": [2]} and len(os.listdir(tmp_path)) == 1 + 2


def test_saving_goes_on_after_the_saver_or_the_controller_is_killed(new_store, tmp_path):
    store = new_store(path=tmp_path)
    store.put_batch({"kept": 1, "deleted": 2})
    store.flush()
    saver, before = in_saver(store), saved(tmp_path)["kept"]
    on(saver, wait_until_tidy)
    on(saver, fail_at, 1, lambda: os.kill(os.getpid(), signal.SIGKILL))
    store.put("k", filled(1))
    store.flush()
    suspend(pid := on(saver, os.getpid))
    store.delete("deleted")
    store.put("k", filled(2))
    flushing = store.start("flush")
    store.kill_controller()
    os.kill(pid, signal.SIGCONT)
    flushing.get(LONG)
    assert versions_in(tmp_path) == {"k": [2], "kept": [1]} and saved(tmp_path)["kept"] == before
    until(lambda: len(os.listdir(tmp_path)) == 2 + 2)


def test_a_folder_that_is_removed_is_written_again_whole(new_store, tmp_path):
    store = new_store(path=tmp_path / "store")
    store.put("old", 1)
    store.flush()
    on(in_saver(store), wait_until_tidy)
    shutil.rmtree(tmp_path / "store")
    store.put("new", 2)
    store.flush()
    assert versions_in(tmp_path / "store") == {"new": [1], "old": [1]}


def test_a_version_that_is_lost_unsaved_leaves_the_last_saved_one(new_store, tmp_path):
    store = new_store(2, path=tmp_path)
    store.put("k", filled(1))
    store.flush()
    saver = in_saver(store)
    on(saver, wait_until_tidy)
    on(saver, fail_at, 0, lambda: threading.Event().wait())
    store.put("k", filled(2))
    until(lambda: on(saver, lambda: "failed" in held))
    kill_and_wait(store.volume_pids()[0])
    until(lambda: store.stats()["lost"])
    kill_and_wait(on(saver, os.getpid))
    with pytest.raises(VolumeLostError, match=r"2 of 'k' is not in the folder.* has version 1,"):
        store.get("k")
    store.put("other", 3)
    store.flush("other")
    with pytest.raises(SaveError, match="Version 2 of 'k' was lost"):
        store.flush()
    assert versions_in(tmp_path) == {"k": [1], "other": [1]}


def test_a_put_waits_for_room_that_the_saver_holds(new_store, tmp_path):
    store = new_store(path=tmp_path, capacity=4 * MIB)
    saver = in_saver(store)
    on(saver, lambda: fail_at(0, held.setdefault("go", threading.Event()).wait))
    store.put("k", filled(1))
    until(lambda: on(saver, lambda: "failed" in held))
    store.put("k", filled(2))
    third = store.start("put", "k", filled(3))
    with pytest.raises(TimeoutError):
        third.get(0.2)
    on(saver, lambda: held["go"].set())
    third.get(LONG)
    store.shutdown()
    with pytest.raises(StoreFullError, match=f"Version 3 of 'k' in {tmp_path}.*capacity is {MIB}"):
        new_store(path=tmp_path, capacity=MIB)
    assert versions_in(tmp_path) == {"k": [3]}


def test_a_damaged_file_is_named_and_never_served(new_store, sample):
    def file(key, kind="tensors"):
        return sample / saved_before[key][-1][kind]["name"]

    saved_before = saved(sample)
    flip(file("policy"), -1)
    flip(file("model"), 20)
    flip(file("runs/α β"), 5)  # noqa: RUF001
    flip(file("settings", "structure"), 12)
    os.truncate(file("sharded"), 100)
    file("object", "structure").unlink()
    with pytest.warns(DegradedWarning, match=file("policy").name):
        store = new_store(path=sample, keep=2)
    store.kill_controller()
    for key, entries in saved_before.items():
        damaged = file(key, "tensors" if entries[-1]["tensors"] else "structure")
        with pytest.raises(DamagedFileError, match=damaged.name):
            store.get(key)
    assert {it["key"] for it in store.stats()["damaged"]} == saved_before.keys()
    assert store.get("policy", version=10)["step"] == 10
    store.put("policy", filled(1), 20)
    store.delete_batch(saved_before.keys() - {"policy"})
    store.flush()
    assert versions_in(sample) == {"policy": [10, 20]} and store.stats()["damaged"] == []


def with_a_path_for_a_name(text):
    contents = manifest.decode(text, "")
    [entry] = contents["sharded"]
    outside = entry.tensors._replace(name=f"../{entry.tensors.name}")
    return manifest.encode({"sharded": [entry._replace(tensors=outside)]})


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda text: text[:200], DamagedFileError, "not JSON"),
        (lambda text: text.replace(b'"version": 20', b'"version": 21'), DamagedFileError, "sum"),
        (lambda text: None, DamagedFileError, "is missing"),
        (with_a_path_for_a_name, DamagedFileError, "file name"),
        (lambda text: text.replace(b'_version": 1', b'_version": 2'), SaveError, "version 2"),
        (lambda text: b'{"name": "my app"}', SaveError, "not the manifest of a store"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_leaves_the_folder_alone(sample, change, error, words):
    file = sample / "manifest.json"
    text = change(file.read_bytes())
    file.unlink() if text is None else file.write_bytes(text)
    before = sorted(os.listdir(sample))
    with pytest.raises(error, match=f"manifest.json.*{words}"):
        folders.Folder(str(sample))
    assert sorted(os.listdir(sample)) == before


def test_a_manifest_may_be_formatted_again_and_gain_fields(sample):
    file = sample / "manifest.json"
    text = file.read_bytes()
    edited = json.dumps({**json.loads(text), "later": 1}, indent=4, ensure_ascii=False)
    windows = edited.replace("\n", "\r\n").encode("utf-8-sig")
    assert manifest.decode(windows, "") == manifest.decode(text, "")


def test_a_folder_is_for_one_store_and_keeps_other_files(new_store, tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").write_text("mine")
    store = new_store(path=tmp_path)
    store.put("../../k", 1)
    monkeypatch.setattr(folders, "_LOCK_PATIENCE", 0)
    with pytest.raises(SaveError, match="Another store is using"):
        folders.Folder(str(tmp_path))
    store.shutdown()
    assert versions_in(tmp_path) == {"../../k": [1]}
    with pytest.raises(SaveError, match=r"Cannot use .*model\.safetensors"):
        Store("refused").initialize(path=tmp_path / "model.safetensors")
    assert (tmp_path / "model.safetensors").read_text() == "mine"


def test_a_program_that_just_ends_has_saved_its_puts(run_program, tmp_path):
    done = run_program(
        """
        from ferrule import store

        store.initialize(path="folder")
        store.put("k", bytes(32 << 20), 3)
        """
    )
    assert done.stderr == "" and versions_in(tmp_path / "folder") == {"k": [3]}


def test_a_job_that_is_preempted_saves_what_it_committed(run_program, tmp_path):
    source = """
        import os, signal, time
        from ferrule import store

        store.initialize(path="folder")
        store.put("k", bytes(32 << 20), 3).get()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1000)
    """
    run_program(source, ["sh", "-c", '"$@"; test $? = 143', "sh"])
    assert versions_in(tmp_path / "folder") == {"k": [3]}
