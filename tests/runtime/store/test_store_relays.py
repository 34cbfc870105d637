"""What a pull moves, and that it is exact whatever happens to readers and relays (invariant 6).

A "host" here is a proc whose subscribers use a relay of their own, and reach volumes over tcp.
tests/labs/test_sync_lab.py does the same between network namespaces.
"""

import contextlib
import itertools
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy import s_
from store_kit import LONG, MIB, Worker, chunks, held, kill, on, on_all, segments_of, until

import ferrule
from ci.suspending import suspended
from ferrule.buffer import FallbackWarning
from ferrule.store import LocalShard, Place, Subscriber, VolumeLostError
from ferrule.store._sync import reading, relay_link

pytestmark = pytest.mark.filterwarnings("error::ferrule.buffer.FallbackWarning")
SHAPE, BYTES = (1536, 2048), 6 * MIB
_hosts = itertools.count()


def weights(version, share=0.02):
    """Each version moves that share of the last one's elements by one step."""
    values = np.random.default_rng(0).integers(0, 1 << 16, SHAPE, np.uint16)
    for step in range(1, version):
        flat = values.reshape(-1)
        flat[np.random.default_rng(step).integers(0, flat.size, int(flat.size * share))] += 1
    return values


def put(store, version, values=None, dim=0, parts=2):
    for shard in chunks(weights(version) if values is None else values, parts, dim):
        store.put_state_dict({"w": LocalShard(*shard), "step": version}, "w", version=version)


def become_host(name, **settings):
    ferrule.configure(store_shared_memory=False, buffer_backend="tcp", **settings)
    os.environ["RELAY_OF"] = name
    relay_link.relay_name = lambda client: f"\0ferrule-test-{name}"


def new_name():
    return f"{os.getpid()}-{next(_hosts)}"


def relays_of(name):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_relay = b"_sync.relay" in (folder / "cmdline").read_bytes()
            if is_relay and f"RELAY_OF={name}\0".encode() in (folder / "environ").read_bytes():
                found.append(int(folder.name))
    return found


@pytest.fixture
def host(monkeypatch):
    """Makes this process a host, and gives its name."""
    monkeypatch.setattr(relay_link, "relay_name", relay_link.relay_name)
    monkeypatch.setenv("RELAY_OF", "")
    become_host(name := new_name())
    yield name
    settings = "store_shared_memory", "buffer_backend", "store_peer_timeout", "host_timeout"
    ferrule.configure(**dict.fromkeys(settings))
    until(lambda: not relays_of(name))


class Reader:
    def __init__(self, store, index=()):
        self.index, self.mine = index, np.zeros(SHAPE, np.uint16)[index].copy()
        names = {"w": Place("w", source=index)}
        self.subscriber = Subscriber("w", {"w": self.mine}, names, store_name=store.name)

    def pull(self, expected=None, version=None):
        """Gives the bytes moved."""
        result = self.subscriber.pull(version).get(LONG)
        expected = weights(result.version) if expected is None else expected
        assert (self.mine == expected[self.index]).all()
        return result.bytes_moved

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.subscriber.close()


def is_whole(moved, nbytes=BYTES):
    return nbytes <= moved < nbytes + 1000


def is_delta(moved, nbytes=BYTES, steps=1):
    return 0 < moved < 1.5 * steps * 0.02 * nbytes / 2 + 200


@pytest.mark.parametrize(
    "dim, index, nbytes",
    [(0, (), BYTES), (0, s_[:, 512:1024], BYTES // 4), (1, s_[384:1152], BYTES // 2)],
)
def test_only_the_changes_of_a_readers_own_slice_move(store, host, dim, index, nbytes):
    put(store, 1, dim=dim)
    with Reader(store, index) as reader:
        assert is_whole(reader.pull(), nbytes)
        for version in 2, 3:
            put(store, version, dim=dim)
            assert is_delta(reader.pull(), nbytes)
        reader.mine[5] += 1
        with ferrule.store.LatencyTracker() as tracker:
            assert reader.pull() == 0
    transfers = [(r.backend, r.bytes) for r in tracker.records if r.phase == "transfer"]
    assert transfers == [("relay", 0), ("shm", nbytes)]


def test_the_whole_moves_when_changes_cannot(store, host):
    put(store, 1)
    with Reader(store) as reader:
        reader.pull()
        put(store, 2)
        put(store, 3)
        assert is_whole(reader.pull()), "version 1 is gone"
        put(store, 4, ~weights(3))
        assert is_whole(reader.pull(~weights(3))), "every value differs"
        put(store, 5, dim=1, parts=3)
        assert is_whole(reader.pull()), "the writers' layout is new"
        store.delete("w")
        put(store, 5, weights(1), dim=1, parts=3)
        assert is_whole(reader.pull(weights(1))), "the number is of another version now"
        put(store, 6, weights(2), dim=1, parts=3)
        assert is_delta(reader.pull(weights(2)))


def test_kept_versions_let_a_late_reader_catch_up_or_go_back(new_store, host):
    store = new_store(keep=3)
    put(store, 1)
    with Reader(store) as reader:
        reader.pull()
        put(store, 2)
        put(store, 3)
        assert is_delta(reader.pull(), steps=2)
        assert is_delta(reader.pull(version=2))


def test_a_version_is_compared_with_one_on_another_volume(new_store, host, workers):
    store = new_store(2, ferrule.store.LocalRankStrategy())
    with Reader(store, s_[:, :1024]) as reader:
        for version in 1, 2, 3:
            on(workers.slice(ranks=version % 2), put, store, version)
            assert store.stats()["volumes"][version % 2]["bytes_allocated"]
            assert (is_delta if version > 1 else is_whole)(reader.pull(), BYTES // 2)


def test_an_idle_subscriber_never_makes_a_put_fail(new_store, host):
    store = new_store(capacity=2 * BYTES + MIB)
    put(store, 1)
    with Reader(store) as reader:
        reader.pull()
        put(store, 2)
        assert store.stored() > 2 * BYTES
        store.put("other", weights(1))
        store.delete("other")
        reader.pull()
        put(store, 3)
        assert is_delta(reader.pull())
    until(lambda: store.stored() < BYTES + MIB)


def test_each_byte_enters_a_host_once_and_leaves_with_its_last_reader(store, host):
    put(store, 1)
    with Reader(store, s_[:, :1024]) as left, Reader(store, s_[:768]) as top:
        with Reader(store) as everything, Reader(store) as twin:
            readers = left, top, everything, twin
            moved = [reader.pull() for reader in readers]
            assert [count // 1024 for count in moved] == [3072, 1536, 1536, 0]
            [relay] = relays_of(host)
            assert BYTES <= segments_of(relay) < BYTES + MIB
            put(store, 2)
            pulls = [reader.subscriber.pull() for reader in readers]
            assert is_delta(sum(pull.get(LONG).bytes_moved for pull in pulls))
            assert [reader.pull() for reader in readers] == [0] * 4
        until(lambda: segments_of(relay) < 0.8 * BYTES)


def test_a_damaged_copy_fails_its_checksum_and_is_fetched_again(store, host):
    put(store, 1)
    with Reader(store) as reader:
        reader.pull()
        [relay] = relays_of(host)
        fds = [fd for fd in Path(f"/proc/{relay}/fd").iterdir() if "store" in os.readlink(fd)]
        with open(max(fds, key=lambda fd: fd.stat().st_size), "r+b") as memory:
            memory.write(b"damage")
        put(store, 2)
        assert BYTES / 2 < reader.pull() < BYTES * 0.6


def test_a_killed_relay_is_replaced_and_a_stalled_one_passed_over(store, host):
    put(store, 1)
    with Reader(store) as reader:
        reader.pull()
        os.kill(*relays_of(host), signal.SIGKILL)
        put(store, 2)
        assert is_whole(reader.pull())
        put(store, 3)
        ferrule.configure(host_timeout=0.3)
        warned = pytest.warns(FallbackWarning, match="gave no answer")
        with suspended(*relays_of(host)), Reader(store) as late, warned:
            assert is_whole(late.pull())
        ferrule.configure(host_timeout=None)
        assert reader.pull() < BYTES / 10


def test_a_reader_that_stalls_while_it_copies_delays_nobody_and_mixes_nothing(
    store, host, monkeypatch
):
    ferrule.configure(store_peer_timeout=0.2)
    put(store, 1)
    reached, go, real = threading.Event(), threading.Event(), reading.Reading.copy_from_relay

    def stall(self, *args):
        if self.far_bytes == BYTES and not reached.is_set():
            reached.set()
            assert go.wait(LONG)
        real(self, *args)

    monkeypatch.setattr(reading.Reading, "copy_from_relay", stall)
    with Reader(store) as slow, Reader(store) as other:
        pulling = slow.subscriber.pull()
        assert reached.wait(LONG) and slow.subscriber.version is None
        put(store, 2)
        assert is_delta(other.pull())
        with pytest.warns(FallbackWarning, match="store_peer_timeout"):
            go.set()
            assert pulling.get(LONG).version == 1
        assert (slow.mine == weights(1)).all()


def test_a_pull_that_fails_while_it_writes_leaves_no_version(new_store, host, monkeypatch):
    store = new_store()
    put(store, 1)
    [volume], real = store.volume_pids(), relay_link.RelayLink.fetch

    def kill_the_volume(self, request):
        if request.purpose == "arrays":
            os.kill(volume, signal.SIGKILL)
            until(lambda: store.stats()["lost"])
        return real(self, request)

    with Reader(store) as reader:
        reader.pull()
        put(store, 2)
        monkeypatch.setattr(relay_link.RelayLink, "fetch", kill_the_volume)
        with pytest.raises(VolumeLostError):
            reader.pull()
        assert reader.subscriber.version is None


def test_pulls_go_on_after_the_death_of_a_copy_and_of_the_controller(new_store, host):
    store = new_store(3, replicas=2)
    put(store, 1)
    with Reader(store) as reader:
        reader.pull()
        put(store, 2)
        assert is_delta(reader.pull())
        os.kill(store.volume_pids()[0], signal.SIGKILL)
        until(lambda: not store.stats()["volumes"][0]["alive"] or store.stats()["degraded"])
        put(store, 3)
        reader.pull()
        waiting = reader.subscriber.pull(4, wait=LONG)
        os.kill(store.stats()["controller"]["pid"], signal.SIGKILL)
        put(store, 4)
        assert waiting.get(LONG).version == 4 and reader.pull() == 0
        put(store, 5)
        assert is_delta(reader.pull())
    until(lambda: store.stored() < 2 * BYTES + MIB and not store.stats()["readers"])


def start_host(store, name):
    become_host(name, store_peer_timeout=2)
    held["reader"] = Reader(store)


def pull_on_host():
    return held["reader"].pull()


def pull_on_host_with_the_volume_stopped(volume):
    """Only another host can give the arrays."""
    real = relay_link.RelayLink.fetch

    def fetch(self, request):
        with suspended(volume) if request.purpose == "arrays" else contextlib.nullcontext():
            return real(self, request)

    relay_link.RelayLink.fetch = fetch
    try:
        return pull_on_host()
    finally:
        relay_link.RelayLink.fetch = real


@pytest.mark.slow
def test_hosts_serve_hosts_and_pass_over_one_that_stalls_or_dies(new_store, new_procs):
    store, names = new_store(), [new_name() for _ in range(4)]
    [volume], everyone = store.volume_pids(), new_procs(4).spawn("hosts", Worker)
    hosts = [everyone.slice(ranks=rank) for rank in range(4)]
    for worker, name in zip(hosts, names, strict=True):
        on(worker, start_host, store, name)
    for version, check in (1, is_whole), (2, is_delta):
        put(store, version)
        assert check(on(hosts[0], pull_on_host))
        for worker in hosts[1:]:
            assert check(on(worker, pull_on_host_with_the_volume_stopped, volume))
    put(store, 3)
    assert all(map(is_delta, on_all(everyone, pull_on_host)))
    put(store, 4)
    on(hosts[0], pull_on_host)
    with suspended(*relays_of(names[0])):
        assert is_delta(on(hosts[1], pull_on_host))
        kill(hosts[1])
        assert all(map(is_delta, on_all(everyone.slice(ranks=slice(2, 4)), pull_on_host)))
    until(lambda: not relays_of(names[1]))
