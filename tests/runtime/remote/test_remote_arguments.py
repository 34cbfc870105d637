"""A mesh's large arguments reach each host once. tests/labs counts the bytes on the network."""

import itertools
import os
import resource
import signal
import sys
import threading
import warnings
from pathlib import Path

import pytest
import sharing_kit
from remote_kit import LONG, Here, wait_until
from sharing_kit import SIZE, AsyncKeeper, Keeper, broadcast_to, large, mapped_files, open_files

import ferrule
import ferrule.actor
from ci.suspending import suspended
from ferrule._messaging import PeerHost, control_of, job
from ferrule._messaging._network import format_address
from ferrule._messaging._peers import peer_host
from ferrule.actor import ActorError, SendQueueFullError, SupervisionError, UnreachableError
from ferrule.alloc import RemoteAllocator

#: More than the sockets between two processes hold.
HUGE = 32 << 20


def allocate(count, **options):
    return RemoteAllocator(Here(*[[]] * count), workspace=sharing_kit, **options).allocate()


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    ferrule.configure(host_cache=tmp_path_factory.getbasetemp() / "hosts")
    with allocate(2) as hosts:
        yield hosts


@pytest.fixture
def procs(hosts):
    """Two procs on the first host."""
    with hosts.slice(hosts=0).spawn_procs({"gpus": 2}) as procs:
        yield procs


@pytest.fixture
def sender(hosts):
    """An actor on the second."""
    with hosts.slice(hosts=1).spawn_procs() as procs:
        yield procs.spawn("sender", Keeper)


def values(future):
    return list(future.get(LONG).values())


def agent_of(keepers):
    return values(keepers.run.call(os.getppid))[0]


def test_each_actor_gets_its_own_value_as_it_was_at_the_call(hosts, tmp_path):
    with hosts.spawn_procs({"gpus": 2}) as procs:
        keepers, data = procs.spawn("keepers", Keeper), large(7)
        keepers.hold.broadcast(tmp_path / "go")
        call = keepers.keep.call(data)
        data.raw()[-1] = 8
        (tmp_path / "go").touch()
        a, b, c, d = values(call)
        assert a == b != c == d and len(a) == len(c) == 1
        assert [ends[:2] for ends in values(keepers.ends.call())] == [(r, 7) for r in range(4)]
        # One actor on a host has nothing to share.
        assert values(keepers.slice(gpus=0).keep.call(data)) == [set(), set()]
        agents = values(keepers.run.call(os.getppid))
        wait_until(lambda: not any(map(open_files, agents)))


@pytest.mark.parametrize("kind", [Keeper, AsyncKeeper])
def test_large_and_small_messages_keep_their_order(procs, kind):
    keepers = procs.spawn("keepers", kind)
    for n in range(0, 40, 5):
        keepers.note.broadcast(large(n))
        keepers.note.broadcast([n + 1])
        call, stream = keepers.note.call(bytes([n + 2]) * SIZE), keepers.note.stream(large(n + 3))
        for rank in range(2):
            keepers.slice(gpus=rank).note.call_one(large(n + 4))
    assert values(keepers.notes.call()) == [list(range(40))] * 2
    assert values(call) == sorted(reply.get(LONG) for reply in stream) == [0, 1]
    assert values(keepers.run.call(mapped_files)) == [set(), set()]


def test_a_constructor_shares_before_its_host_is_up_and_survives_a_restart():
    with allocate(1) as hosts:
        procs, data = hosts.spawn_procs({"gpus": 2}), large(3)
        keepers = procs.spawn("keepers", Keeper, data)
        data.raw()[-1] = 4
        first, second = values(keepers.ends.call())
        assert first == second and first[:2] == (3, 3) and first[2]
        agent = agent_of(keepers)
        wait_until(lambda: not open_files(agent))
        procs.restart(1).get(LONG)
        assert [ends[:2] for ends in values(keepers.ends.call())] == [(3, 3)] * 2
        first, second = values(keepers.keep.call(data))
        assert first == second and first


def test_a_handle_from_before_a_move_shares_on_the_new_host(hosts, procs, sender):
    keepers = procs.spawn("keepers", Keeper)
    keepers.initialized.get(LONG)
    procs.restart(host=hosts.slice(hosts=1)).get(LONG)
    first, second = values(keepers.keep.call(large(1)))
    assert first == second and first
    sender.run.call_one(broadcast_to, keepers, 5).get(LONG)
    wait_until(lambda: values(keepers.notes.call()) == [[5], [5]])


@pytest.mark.parametrize("end", ["taken", "killed", "stopped"])
def test_a_busy_actor_holds_up_no_other_and_its_share_is_freed(procs, tmp_path, end):
    keepers = procs.spawn("keepers", Keeper)
    agent, busy = agent_of(keepers), keepers.slice(gpus=0)
    pid = busy.run.call_one(os.getpid).get(LONG)
    busy.hold.broadcast(tmp_path / "go")
    stopping = busy.stop() if end == "stopped" else None
    first, second = keepers.note.stream(large(1))
    assert first.get(LONG) == 1 and len(open_files(agent)) == 1
    if end == "killed":
        os.kill(pid, signal.SIGKILL)
    else:
        (tmp_path / "go").touch()
    if end == "taken":
        assert second.get(LONG) == 0
    else:
        assert isinstance(second.exception(LONG), SupervisionError)
    wait_until(lambda: not open_files(agent))
    assert stopping is None or stopping.get(LONG) is None


def test_stopping_counts_the_large_broadcasts_that_it_drops(procs, tmp_path):
    keepers = procs.spawn("keepers", Keeper)
    busy, other = keepers.slice(gpus=0), keepers.slice(gpus=1)
    agent = agent_of(keepers)
    busy.hold.broadcast(tmp_path / "go")
    with pytest.warns(ferrule.actor.StopWarning, match="did not run 2 broadcasts"):
        stopping = busy.stop()
        broadcast_to(keepers, 1, 2)
        assert other.notes.call_one().get(LONG) == [1, 2]
        (tmp_path / "go").touch()
        stopping.get(LONG)
    wait_until(lambda: not open_files(agent))


def test_an_actor_that_failed_to_start_frees_its_share(procs):
    agent = agent_of(procs.spawn("keepers", Keeper))
    broken = procs.spawn("broken", Keeper, large(1), "one too many")
    assert isinstance(broken.note.call(large(1)).exception(LONG), ferrule.actor.ActorStartError)
    wait_until(lambda: not open_files(agent))


def test_what_a_killed_sender_got_out_still_runs_and_is_then_freed(procs, sender, tmp_path):
    keepers = procs.spawn("keepers", Keeper)
    agent, pid = agent_of(keepers), sender.run.call_one(os.getpid).get(LONG)
    keepers.slice(gpus=0).hold.broadcast(tmp_path / "go")
    sender.run.call_one(broadcast_to, keepers, 1, 2).get(LONG)
    wait_until(lambda: keepers.slice(gpus=1).notes.call_one().get(LONG) == [1, 2])
    os.kill(pid, signal.SIGKILL)
    assert isinstance(sender.notes.call_one().exception(LONG), SupervisionError)
    (tmp_path / "go").touch()
    wait_until(lambda: not open_files(agent))
    assert values(keepers.notes.call()) == [[1, 2], [1, 2]]


def test_a_sender_that_stops_hands_over_to_busy_actors(hosts, procs, tmp_path):
    keepers = procs.spawn("keepers", Keeper)
    agent = agent_of(keepers)
    keepers.hold.broadcast(tmp_path / "go")

    def send():
        broadcast_to(keepers, 1, size=HUGE)
        broadcast_to(keepers, *range(2, 50), size=32 << 10)

    with hosts.slice(hosts=1).spawn_procs() as own:
        own.spawn("sender", Keeper).run.call_one(send).get(LONG)
    (tmp_path / "go").touch()
    wait_until(lambda: values(keepers.notes.call()) == [list(range(1, 50))] * 2)
    wait_until(lambda: not open_files(agent))


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)]
)
def test_arguments_that_never_come_are_reported_and_stop_no_event_loop(faults, tmp_path, how):
    timeout = {"FERRULE_HOST_TIMEOUT": "4"}
    with allocate(1, env=timeout) as near, allocate(1) as far:
        keepers = near.spawn_procs({"gpus": 2}).spawn("keepers", AsyncKeeper)
        sender, ticks = far.spawn_procs().spawn("sender", Keeper), tmp_path / "ticks"
        agent, pid = agent_of(keepers), sender.run.call_one(os.getpid).get(LONG)
        sender.run.call_one(broadcast_to, keepers, 1).get(LONG)
        keepers.slice(gpus=0).tick_into.call_one(ticks).get(LONG)
        wait_until(lambda: values(keepers.notes.call()) == [[1], [1]])
        with suspended(agent):
            sender.run.call_one(lambda: broadcast_to(keepers, 2, size=HUGE)).get(LONG)
            os.kill(pid, how)
            ticks.write_text("")
            wait_until(lambda: len(ticks.read_text()) > 5)
        reports = iter(lambda: faults.get(timeout=LONG), None)
        lost = (fault for fault in reports if isinstance(fault.error, ActorError))
        for fault in (next(lost), next(lost)):
            assert isinstance(fault.error.exception, UnreachableError)
            assert "arguments did not reach this host" in str(fault.error)
        assert values(keepers.notes.call()) == [[1], [1]]
        wait_until(lambda: not open_files(agent))
        if how == signal.SIGSTOP:
            os.kill(pid, signal.SIGCONT)


def interrupt_at(target, work):
    """Python sees a signal as a function starts and as a builtin returns. Gives whether it did."""
    events = itertools.count()

    def profile(frame, event, _):
        is_ours = any(f.f_code.co_filename.endswith("_fanout.py") for f in (frame, frame.f_back))
        # Python would only print what is raised while a generator or a weak reference is freed.
        is_ours &= frame.f_code.co_name not in ("<genexpr>", "remove", "_remove")
        if is_ours and event in ("call", "c_return") and next(events) == target:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("way", ["call", "broadcast", "spawn"])
def test_an_interrupt_at_any_point_reaches_all_ranks_or_none_and_leaks_nothing(hosts, way):
    with hosts.spawn_procs({"gpus": 2}) as procs:
        # Two ranks share on the first host, and the one on the second gets its own copy.
        three = procs.flatten("rank").slice(rank=slice(3))
        keepers, data = three.spawn("keepers", Keeper), large(1, SIZE // 4)
        agent = agent_of(keepers)
        keepers.note.call(data).get(LONG)
        send = {
            "call": lambda: keepers.note.call(data),
            "broadcast": lambda: keepers.note.broadcast(data),
            "spawn": lambda: three.spawn("more", Keeper, data),
        }[way]
        for target in itertools.count():
            if not interrupt_at(target, send):
                break
            first, *others = values(keepers.notes.call())
            assert others == [first, first]
        assert target > 20
        keepers.note.call(data).get(LONG)
        wait_until(lambda: not open_files(agent))
        # It would warn of a broadcast that was announced and never taken.
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            keepers.stop().get(LONG)


@pytest.mark.parametrize("kind", [Keeper, AsyncKeeper])
def test_status_says_that_an_actor_waits_for_arguments_and_counts_each_call_once(procs, kind):
    keepers = procs.spawn("keepers", kind)
    agent, control = agent_of(keepers), control_of(keepers.note._links[0].address, "A proc")
    keepers.note.call(large(0)).get(LONG)

    def report():
        return control.ask("describe", keepers.note._links[0].inbox).get(LONG)[1]

    with suspended(agent):
        broadcast_to(keepers, 1, 2, 3)
        stopping = keepers.stop()
        expected = "keepers: busy: note waits for its arguments to reach this host"
        wait_until(lambda: report() == f"{expected}\n  messages waiting: 2")
    stopping.get(LONG)


def test_a_kill_counts_the_wait_for_earlier_messages_and_not_the_stops_own(procs, tmp_path):
    keepers = procs.spawn("keepers", Keeper)
    keepers.initialized.get(LONG)
    keepers.hold.broadcast(tmp_path / "never")
    told = r"killed after \d+\.\d s: [1-9]\d*\.\d s for earlier messages, 1\.0 s to end"
    with pytest.warns(ferrule.actor.StopWarning, match=told) as caught:
        procs.stop(timeout=1.1).get(LONG)
    assert "messages waiting" not in str(caught[0].message)


@pytest.mark.parametrize("by_address", [True, False])
def test_a_lost_hosts_address_is_given_once(hosts, procs, by_address):
    keepers = procs.spawn("keepers", Keeper)
    keepers.initialized.get(LONG)
    host_id = keepers.note._links[0].address.host_id
    address = peer_host(host_id).reached.get(LONG)
    where = format_address(address)
    peer = PeerHost(host_id, (address,), job().secret, label=where if by_address else "node7")
    assert peer.wait()
    peer.close()
    wait_until(lambda: peer.lost)
    assert "is lost" in peer.lost and peer.lost.count(where) == 1


def test_a_sender_waits_for_a_busy_actor_and_not_for_its_neighbours(procs, settings, tmp_path):
    settings(send_window=2 * SIZE + 4096)
    keepers, others = procs.spawn("keepers", Keeper), procs.spawn("others", Keeper)
    agent = agent_of(keepers)
    keepers.slice(gpus=0).hold.broadcast(tmp_path / "go")
    flood = threading.Thread(target=broadcast_to, args=(keepers, *range(6)), daemon=True)
    flood.start()
    wait_until(lambda: keepers.slice(gpus=1).notes.call_one().get(LONG) == [0, 1])
    assert values(others.note.call(large(9))) == [0, 1]
    flood.join(0.2)
    assert flood.is_alive()
    wait_until(lambda: len(open_files(agent)) == 2)
    (tmp_path / "go").touch()
    flood.join(LONG)
    assert values(keepers.notes.call()) == [list(range(6))] * 2


def test_an_endpoint_gets_an_error_in_place_of_that_wait(procs, sender, tmp_path):
    keepers = procs.spawn("keepers", Keeper)

    def prepare():
        ferrule.configure(send_queue_limit=2 * SIZE + 4096)
        # A sender shares only once it knows the actors' host, and only its own messages keep order.
        keepers.notes.call().get(LONG)
        keepers.hold.broadcast(tmp_path / "go")

    sender.run.call_one(prepare).get(LONG)
    error = sender.run.call_one(broadcast_to, keepers, 1, 2, 3).exception(LONG)
    assert isinstance(error.exception, SendQueueFullError)
    (tmp_path / "go").touch()
    assert (
        sender.run.call_one(lambda: list(keepers.notes.call().get().values())).get(LONG)
        == [[1, 2]] * 2
    )


@pytest.mark.torch
@pytest.mark.slow
def test_tensors_and_arrays_arrive_writable(procs, torch):
    def double(tensors):
        for tensor in tensors:
            tensor *= 2
        return [float(tensor.sum()) for tensor in tensors]

    sent = [
        torch.ones(3, dtype=torch.int8),
        torch.ones(SIZE),
        torch.ones(0),
        torch.ones(SIZE).numpy(),
    ]
    sums = values(procs.spawn("keepers", Keeper).run.call(double, sent))
    assert sums == [[6, 2 * SIZE, 0, 2 * SIZE]] * 2


@pytest.mark.usefixtures("memory_limits")
def test_an_agent_with_no_room_for_a_file_gives_copies_and_with_no_memory_an_error():
    with allocate(1) as hosts:
        keepers = hosts.spawn_procs({"gpus": 2}).spawn("keepers", Keeper)
        agent = agent_of(keepers)
        resource.prlimit(agent, resource.RLIMIT_FSIZE, (SIZE // 2, SIZE // 2))
        assert values(keepers.keep.call(large(7))) == [set(), set()]
        assert [ends[:2] for ends in values(keepers.ends.call())] == [(0, 7), (1, 7)]

        pages = int(Path(f"/proc/{agent}/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + HUGE
        resource.prlimit(agent, resource.RLIMIT_AS, (limit, limit))
        error = keepers.note.call(large(1, 4 * HUGE)).exception(LONG)
        assert isinstance(error.exception, ferrule.ResourceLimitError)
        assert values(keepers.note.call(large(2))) == [0, 1]
        assert values(keepers.notes.call()) == [[2], [2]]
