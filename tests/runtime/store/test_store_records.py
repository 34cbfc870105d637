"""What the controller and a client remember, once keys, waits and processes have gone."""

import gc

import pytest
from store_kit import LONG, Worker, on, until

from ferrule.store import WaitTimeoutError, _client
from ferrule.store._controller import Controller


def records():
    """In a controller's proc: the items in all the containers that it holds."""
    [controller] = [found for found in gc.get_objects() if type(found) is Controller]
    with controller._lock:
        stack, seen, items = [vars(controller)], set(), 0
        while stack:
            found = stack.pop()
            if id(found) in seen:
                continue
            seen.add(id(found))
            if type(found) in (dict, list, set, tuple):
                items += len(found)
                stack += gc.get_referents(found)
            elif type(found).__module__.startswith("ferrule.store"):
                stack += gc.get_referents(getattr(found, "__dict__", found))
        return items


def test_the_controller_forgets_ended_clients_and_answered_waits(new_store, new_procs):
    store = new_store()
    for key in "k", "k", "step", "step":
        store.put(key, b"value")
    probe = _client.client_for(store.name).store.procs[0].spawn("probe", Worker)
    before = on(probe, records)
    for _ in range(20):
        waiting = store.start("latest", "step", store.latest("step"), wait=10 * LONG)
        store.put("step", b"value")
        waiting.get(LONG)
    procs = new_procs(3)
    readers = procs.spawn("readers", Worker)
    assert readers.run.call(store.get, "k").get(LONG).values() == [b"value"] * 3
    readers.run.call(lambda: bool(store.start("get", "never", wait=10 * LONG))).get(LONG)
    assert on(probe, records) > before
    procs.stop().get(LONG)
    until(lambda: on(probe, records) == before)


def test_waits_for_one_key_end_each_at_its_own_time(store):
    long, short, shorter = (store.start("get", "k", wait=wait) for wait in (10 * LONG, 0.2, 0.1))
    for waiting in shorter, short:
        with pytest.raises(WaitTimeoutError):
            waiting.get(LONG)
    store.put("k", 1)
    assert long.get(LONG) == 1


def test_a_client_forgets_a_store_that_was_shut_down(new_store):
    store = new_store()
    store.put("k", 1)
    store.shutdown()
    until(lambda: store.name not in {*_client._transitions, *_client._clients})
