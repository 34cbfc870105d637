"""Another job joins a store with `address` and `connect`."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from store_kit import LONG, Store, filled, until

from ferrule._keys import new_key
from ferrule.alloc import AllocationError
from ferrule.store import NoStoreError, StoreError

KEY = new_key()
#: A job with a store, which lasts until its input ends. Its arguments are a port and a number.
TRAINER = """
import os, sys
import numpy as np
from ferrule import store
store.initialize().get()
store.put_state_dict({"w": np.full(1 << 18, int(sys.argv[2]))}, "w", version=1).get()
print(store.address(f"127.0.0.1:{sys.argv[1]}", os.environ["KEY"]).get(), flush=True)
sys.stdin.read()
"""


def trainer(port, number):
    argv = [sys.executable, "-c", TRAINER, str(port), str(number)]
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    return subprocess.Popen(argv, env={**os.environ, "KEY": KEY}, text=True, **pipes)


def test_a_job_with_actors_of_its_own_reads_and_writes_from_every_proc(
    store, run_program, tmp_path, monkeypatch
):
    (key := tmp_path / "key").write_text(KEY)
    key.chmod(0o600)
    monkeypatch.setenv("FERRULE_KEY_FILE", str(key))
    address = store.address("127.0.0.1:0")
    assert address == store.address("127.0.0.1:0")
    store.put_state_dict({"w": filled(5)}, "w", version=2)
    run_program(
        f"""
        import numpy as np, ferrule, warnings
        from ferrule import store
        from ferrule.actor import this_host
        from store_kit import Worker, filled, held, on

        def read():
            warnings.simplefilter("error")
            ferrule.configure(store_shared_memory=False, buffer_backend="tcp")
            mine = {{"w": filled(0)}}
            result = store.Subscriber("w", mine, store_name="theirs").pull().get()
            return result.version, result.bytes_moved > mine["w"].nbytes, int(mine["w"].min())

        worker = this_host().spawn_procs().spawn("worker", Worker)
        store.initialize().get()
        for _ in range(2):
            store.connect({address!r}, store_name="theirs").get()
        assert on(worker, read) == (2, True, 5)
        store.put("back", np.arange(3), store_name="theirs").get()
        assert store.keys().get() == []
        store.shutdown("theirs").get()
        assert isinstance(store.keys(store_name="theirs").exception(), store.NoStoreError)
        store.connect({address!r}, store_name="theirs")
        held["view"] = store.get("back", copy=False, store_name="theirs").get()
        """
    )
    assert store.get("back").tolist() == [0, 1, 2]
    until(lambda: store.stats()["readers"] == 0)


def test_no_key_a_wrong_key_and_a_wrong_name_are_refused(store, new_store, monkeypatch):
    monkeypatch.delenv("FERRULE_KEY_FILE", raising=False)
    for call in store.address, lambda: store.connect("127.0.0.1:1"):
        with pytest.raises(AllocationError, match="ferrule keygen"):
            call()
    for bad in "trainer", ":80", 80:
        with pytest.raises((TypeError, ValueError)):
            store.connect(bad, KEY)
    own, guest = new_store(), Store("guest")
    address = own.address("127.0.0.1:0", KEY)
    with pytest.raises(NoStoreError, match="same key file"):
        guest.connect(address, new_key())
    with pytest.raises(AllocationError, match="Cannot listen"):
        store.address(address, KEY)
    with pytest.raises(NoStoreError, match="no store named 'guest'"):
        guest.address("127.0.0.1:0", KEY)
    own.connect(address, KEY)
    own.shutdown()
    with pytest.raises(NoStoreError, match="has no store"):
        guest.connect(address, KEY)


def test_a_wrong_key_is_named_though_another_address_has_no_listener(store):
    address = store.address("127.0.0.1:0", KEY)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        both = f"127.0.0.1:{silent.getsockname()[1]},{address}"
        for tried in address, both:
            with pytest.raises(NoStoreError, match=f"{address}: it holds another key") as raised:
                Store("stranger").connect(tried, new_key(), wait=float("inf"))
            assert "FERRULE_KEY_FILE" in str(raised.value)
            assert "cannot be reached" not in str(raised.value)


def test_connect_waits_for_a_job_that_does_not_listen_yet(store, monkeypatch):
    guest = Store("early")
    with socket.socket() as taken:
        # Bound and not listening, it refuses connections and keeps the port from other tests.
        taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        for wait in None, 0.1:
            with pytest.raises(NoStoreError, match="Is that job running"):
                guest.connect(address, KEY, wait=wait)
        with pytest.raises(ValueError, match="wait is seconds"):
            guest.connect(address, KEY, wait=-1)
        monkeypatch.setattr(
            "ferrule.store._client.guest.sleep", lambda _: store.address(address, KEY)
        )
        guest.connect(address, KEY, wait=LONG)
    store.put("late", 7)
    assert guest.get("late") == 7
    guest.shutdown()
    with pytest.raises(NoStoreError, match="same key file"):
        guest.connect(address, new_key(), wait=float("inf"))


@pytest.mark.slow
def test_a_subscriber_carries_on_when_the_other_job_starts_again(store, any_store):
    import ferrule.store

    guest, mine = Store("restarting"), {"w": np.zeros(1 << 18, int)}
    with ferrule.store.Subscriber("w", mine, store_name=guest.name) as weights:
        with trainer(0, 1) as first:
            address = first.stdout.readline().strip()
            with pytest.raises(StoreError, match="already has a store"):
                store.connect(address, KEY)
            guest.connect(address, KEY)
            assert weights.pull().get(LONG).version == 1 and mine["w"].min() == 1
            waiting = guest.start("latest", "w", 1, wait=LONG)
            os.kill(guest.stats()["controller"]["pid"], signal.SIGKILL)
            guest.put_state_dict(mine, "w")
            assert waiting.get(LONG) == 2
        for _ in range(2):
            assert isinstance(weights.pull().exception(LONG), NoStoreError)
        with trainer(address.rpartition(":")[2], 2) as second:
            assert second.stdout.readline().strip() == address
            assert weights.pull().get(LONG).version == 1 and mine["w"].min() == 2
    guest.shutdown()
