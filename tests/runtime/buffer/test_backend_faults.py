"""Deaths, forks, exits and long runs, on every backend."""

import multiprocessing
import os
import pickle
import signal
import time
import traceback
import zlib

import pytest
from buffer_peers import LARGE, PATIENCE, SMALL_SCALE, endless, pattern, resources, wait_until

from ferrule.buffer import ForkError, OwnerLostError, RDMAAction, RDMABuffer, TransferTimeoutError

SIZE = 1 << 20


@pytest.mark.parametrize("connected", [False, True])
def test_a_dead_owner_gives_an_error_and_not_a_timeout(new_peer, connected):
    owner = new_peer()
    handle, memory = owner.offer(100), bytearray(100)
    if connected:
        handle.read_into(bytearray(1)).get()
    # A child of the owner, such as a data loader's worker, must not hide its death.
    owner.fork_a_sleeper()
    owner.signal(signal.SIGKILL)
    for attempt in (
        lambda: handle.read_into(memory),
        lambda: handle.write_from(memory),
        handle.drop,
    ):
        with pytest.raises(OwnerLostError, match=str(owner.pid)):
            attempt().get()
    assert memory == bytes(100)


@pytest.mark.parametrize("write", [False, True])
def test_the_owner_is_killed_in_mid_transfer(new_peer, write):
    owner = new_peer()
    handle, memory = owner.offer(SIZE), bytearray(SIZE)
    future = endless(handle, memory, write).submit(PATIENCE)
    wait_until(lambda: owner.checksum(handle) == zlib.crc32(memory))
    owner.signal(signal.SIGKILL)
    with pytest.raises(OwnerLostError):
        future.get()
    memory[:] = bytes(SIZE)
    time.sleep(0.1)
    assert memory.count(0) == SIZE


def test_the_writer_is_killed_in_mid_transfer(new_peer):
    owner, writer = new_peer(), new_peer()
    handle = owner.offer(SIZE)
    writer.write_endlessly(handle)
    wait_until(lambda: owner.checksum(handle) == zlib.crc32(b"\xff" * SIZE))
    writer.signal(signal.SIGKILL)
    owner.drop(handle)
    assert not owner.is_pinned(handle)
    owner.begin("write_and_exit", owner.offer(10), wait=False)
    owner.wait_for_exit()


@pytest.mark.parametrize("wait", [True, False])
def test_write_then_exit_at_once(new_peer, register, zeros, wait):
    memory, writer = zeros(LARGE), new_peer()
    writer.begin("write_and_exit", register(memory), wait)
    writer.wait_for_exit()
    assert zlib.crc32(memory) == zlib.crc32(pattern(LARGE, 9))


def _write_and_return(sent):
    handle = pickle.loads(sent)
    handle.write_from(pattern(handle.size(), 9))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.usefixtures("threads_after_fork")
def test_a_multiprocessing_child_finishes_its_writes(register, zeros):
    memory = zeros(LARGE)
    sent = pickle.dumps(register(memory))
    child = multiprocessing.get_context("fork").Process(target=_write_and_return, args=[sent])
    child.start()
    child.join()
    assert (child.exitcode, zlib.crc32(memory)) == (0, zlib.crc32(pattern(LARGE, 9)))


def test_a_drop_does_not_queue_behind_transfers(new_peer):
    owner = new_peer()
    busy, other, memory = owner.offer(SIZE), owner.offer(1), bytearray(SIZE)
    ahead = [endless(busy, memory, False).submit(PATIENCE) for _ in range(5)]
    other.drop(PATIENCE / 4).get()
    assert not any(future.done() for future in ahead)
    owner.signal(signal.SIGKILL)
    for future in ahead:
        with pytest.raises(OwnerLostError):
            future.get()


def test_a_stalled_owner_delays_no_other(peer, new_peer):
    stalled = new_peer()
    handle, memory = stalled.offer(SIZE), bytearray(SIZE)
    handle.read_into(memory).get()
    stalled.signal(signal.SIGSTOP)
    stuck = [endless(handle, memory, False).submit(PATIENCE) for _ in range(6)]
    with peer.offer(SIZE) as healthy:
        healthy.read_into(bytearray(SIZE)).get()
    assert not any(future.done() for future in stuck)
    stalled.signal(signal.SIGKILL)
    for future in stuck:
        with pytest.raises(OwnerLostError):
            future.get()


def _in_a_fork(work):
    child = os.fork()
    if child == 0:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_inherited_handle_is_refused_and_changes_no_byte(peer, register):
    memory = bytearray(b"mine")
    mine = register(memory)
    with peer.offer(4) as theirs:
        theirs.read_into(bytearray(4)).get()
        action = RDMAAction().write_remote(theirs, b"oops")

        def child():
            for handle in (mine, theirs):
                for use in (handle.read_into, handle.write_from):
                    with pytest.raises(ForkError, match="inherited through fork"):
                        use(memory).get()
                for use in (handle.drop, handle.__getstate__, action.submit):
                    with pytest.raises(ForkError):
                        use()
            assert memory == b"mine"

        _in_a_fork(child)
        assert (peer.read(mine), peer.contents(theirs)) == (b"mine", pattern(4))
        theirs.read_into(memory).get()
        assert memory == pattern(4)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_inherited_future_is_refused(new_peer):
    owner = new_peer()
    future = endless(owner.offer(SIZE), bytearray(SIZE), False).submit(PATIENCE)

    def child():
        for wait in (future.get, lambda: future.add_done_callback(print)):
            with pytest.raises(ForkError):
                wait()

    _in_a_fork(child)
    owner.signal(signal.SIGKILL)
    with pytest.raises(OwnerLostError):
        future.get()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.usefixtures("threads_after_fork")
def test_a_forked_child_can_use_pickled_handles_and_make_its_own(register, zeros, backend):
    memory = zeros(SIZE)
    handle = register(memory)
    handle.read_into(bytearray(SIZE)).get()
    sent = pickle.dumps(handle)

    def child():
        with RDMABuffer(pattern(SIZE), backend) as own:
            copy = bytearray(SIZE)
            own.read_into(copy).get()
        pickle.loads(sent).write_from(copy).get()

    _in_a_fork(child)
    assert memory == pattern(SIZE)


@pytest.mark.slow
def test_many_rounds_leave_nothing_behind(new_peer, variant):
    owner, memory = new_peer(), bytearray(100_000)
    rounds = 100 if SMALL_SCALE else {"local": 10_000, "tcp": 3000}.get(variant, 600)

    def play(count):
        for turn in range(count):
            handle = owner.offer(len(memory))
            handle.write_from(memory).get()
            if turn % 100 == 0:
                with pytest.raises(TransferTimeoutError):
                    endless(handle, memory, turn % 200 == 0).submit(0.005).get()
            handle.read_into(memory).get()
            handle.drop().get()
            owner.forget(handle)

    play(rounds // 10)
    before = resources(), owner.resources()
    play(rounds)
    for measure, (descriptors, resident, registered) in zip(
        (resources, owner.resources), before, strict=True
    ):
        wait_until(lambda: measure()[0] <= descriptors + 8)  # noqa: B023
        # A round that leaked its buffer would add 100 kB.
        assert measure()[1] < resident + (48 << 20)
        assert measure()[2] == registered
