"""Which backend is taken, and what is said about the others."""

import os
import pickle
import warnings

import pytest
from buffer_peers import LARGE, container, pattern

from ferrule import buffer
from ferrule.buffer import (
    FallbackWarning,
    RDMAAction,
    RDMABuffer,
    TCPBuffer,
    UnavailableError,
    _adapters,
    _peer,
)
from ferrule.buffer._errors import AbsentError, BufferRefusedError

NEXT = "rdma" if buffer.is_rdma_available() else "tcp"
pytestmark = pytest.mark.filterwarnings("error::ferrule.buffer.FallbackWarning")


def test_one_host_takes_local(launch, tracing):
    handle = launch().offer(10)
    assert handle.backend == "local"
    assert handle.explain().startswith("local: the owner is on this host")


def test_a_tcp_buffer_takes_tcp_whatever_the_setting(configure):
    configure(buffer_backend="local")
    with TCPBuffer(b"x") as handle:
        assert (handle.backend, "forced" in handle.explain()) == ("tcp", True)


def test_the_setting_forces_a_backend_from_either_end(launch, configure):
    owner = launch()
    free = owner.offer(10)
    owner.configure(buffer_backend="tcp")
    assert owner.offer(10).backend == "tcp"
    configure(buffer_backend="tcp")
    action = RDMAAction().read_remote(bytearray(10), free)
    action.submit().get()
    assert action.backends == {"tcp"}


@pytest.mark.parametrize("call", ["readv", "writev"])
def test_a_refusing_kernel_means_one_warning_and_the_next_backend(launch, tracing, call):
    reader = launch()
    reader.refuse_process_vm(call)
    with RDMABuffer(pattern(100)) as handle:
        data, [(category, message)] = reader.read_with_warnings(handle, 3)
        assert (data, category) == ([pattern(100)] * 3, FallbackWarning)
        assert "ptrace_scope" in message
        explanation = reader.explain(handle)
    assert explanation.startswith(NEXT)
    assert "not local: the kernel refuses" in explanation


def test_a_refusal_that_starts_later_also_falls_back(launch, tracing):
    reader = launch()
    with RDMABuffer(pattern(100)) as handle:
        assert reader.explain(handle).startswith("local")
        reader.refuse_process_vm("readv")
        data, seen = reader.read_with_warnings(handle, 2)
        assert (data, len(seen)) == ([pattern(100)] * 2, 1)


def test_a_forced_backend_does_not_fall_back(launch, tracing):
    reader = launch()
    reader.refuse_process_vm("readv")
    with (
        RDMABuffer(b"x", "local") as handle,
        pytest.raises(UnavailableError, match=r"forced.*refuses"),
    ):
        reader.read(handle)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_users_process_gets_the_buffer_but_no_way_into_the_owner(launch):
    stranger = launch()
    # The stranger may not be able to read the modules that these steps import.
    stranger.read_with_warnings(stranger.offer(1), 1)
    stranger.become(65534)
    with RDMABuffer(pattern(100)) as handle:
        data, [(_, message)] = stranger.read_with_warnings(handle, 1)
    assert data == [pattern(100)]
    assert "one user" in message


def test_an_owner_never_invites_tracers(launch, tracing):
    owner, reader = launch(), launch()
    owner.die_on_inviting_tracers()
    reader.refuse_process_vm("readv", "writev")
    handle = owner.offer(100)
    assert reader.read_with_warnings(handle, 1)[0] == [owner.contents(handle)]
    with pytest.raises(EOFError):
        owner.invite_tracers()


def test_two_containers_with_one_hostname_are_not_one_host(launch):
    inside = launch(wrapper=container("--pid", "--fork", "--kill-child", "--mount-proc"))
    name, host = inside.identity()
    assert (name, host != buffer.host_id()) == (os.uname().nodename, True)
    handle, memory = inside.offer(100), bytearray(100)
    handle.read_into(memory).get()
    assert (memory, handle.backend) == (pattern(100), NEXT)
    assert "not local: the owner is on another host, or in another container" in handle.explain()


def _of_another_process(handle, host, address):
    """As if its pid here were some other process than its owner."""
    _, *rest = handle.__getstate__()
    info = handle._target.peer.info
    other = RDMABuffer.__new__(RDMABuffer)
    other.__setstate__((info._replace(id=info.id ^ 1, host=host, address=address), *rest))
    return other


def test_an_owner_whose_pid_has_passed_on_is_lost(launch):
    with RDMABuffer(b"x", "local") as handle, pytest.raises(buffer.OwnerLostError):
        launch().read(
            _of_another_process(handle, buffer.host_id(), handle._target.peer.owner.address)
        )


def test_only_owners_with_a_handle_and_the_latest_are_remembered(monkeypatch):
    monkeypatch.setattr(_peer, "_cache", cache := _peer._Cache())
    with RDMABuffer(b"x") as handle:
        for number in range(500):
            _of_another_process(handle, f"host {number}", "127.0.0.1:1")
        assert len(cache.peers) == 1 + 64
        assert pickle.loads(pickle.dumps(handle))._target.peer is handle._target.peer


def test_a_warning_is_not_repeated_after_the_owners_handles_are_gone(faulty, monkeypatch):
    seen = []
    monkeypatch.setattr(warnings, "warn", lambda *warning, **_: seen.append(warning))
    pickled = pickle.dumps(RDMABuffer(b"x"))
    for _ in range(2):
        pickle.loads(pickled).read_into(bytearray(1)).get()
        for number in range(100):
            _of_another_process(pickle.loads(pickled), f"host {number}", "127.0.0.1:1")
    pickle.loads(pickled).drop().get()
    assert (faulty.attempts, len(seen)) == (1, 1)


def test_two_clones_of_one_virtual_machine_are_not_one_host(launch):
    """They agree on all but their addresses. With loopback down, the reader lacks the owner's."""
    reader = launch(wrapper=container("--net"))
    with RDMABuffer(b"x", "local") as handle, pytest.raises(UnavailableError, match="another host"):
        reader.read(_of_another_process(handle, reader.identity()[1], "[::1]:1"))


@pytest.mark.filterwarnings("ignore::ferrule.buffer.FallbackWarning")
def test_a_loopback_handle_from_another_network_names_the_setting(launch):
    with (
        RDMABuffer(b"x") as handle,
        pytest.raises(UnavailableError, match="FERRULE_BUFFER_ADDRESS"),
    ):
        launch(wrapper=container("--net")).read(handle)


@pytest.mark.skipif(NEXT == "rdma", reason="this host has an RDMA device")
def test_no_rdma_device_is_explained_and_fails_only_when_forced(launch, tracing):
    reader = launch()
    reader.refuse_process_vm("readv")
    with RDMABuffer(b"x") as handle:
        assert len(reader.read_with_warnings(handle, 1)[1]) == 1
        assert "\nnot rdma: " in reader.explain(handle)
    with pytest.raises(UnavailableError, match="rdma backend was forced"):
        RDMABuffer(b"x", backend="rdma")


class Faulty(buffer.Backend):
    """Offers every buffer, and then fails as it is told."""

    name = "faulty"
    error = UnavailableError("no queue pair could be made")

    def __init__(self):
        self.attempts = 0
        self.revoked = []

    def expose(self, address, size, writable):
        return size

    def revoke(self, ticket):
        self.revoked.append(ticket)
        return True

    def read(self, ticket, offset, into, timeout):
        self.attempts += 1
        raise self.error

    write = read


@pytest.fixture
def faulty(monkeypatch):
    monkeypatch.setattr(_adapters, "automatic", list(_adapters.automatic))
    monkeypatch.setattr(_adapters, "by_name", dict(_adapters.by_name))
    monkeypatch.setattr(_peer, "_cache", _peer._Cache())
    backend = Faulty()
    buffer.register_backend(backend, before="local")
    return backend


def test_a_backend_that_fails_on_first_use_is_passed_over_once(faulty, monkeypatch):
    memory, seen = bytearray(LARGE), []
    # This warning comes from another thread, which `catch_warnings` does not cover with no GIL.
    monkeypatch.setattr(warnings, "warn", lambda *warning, **_: seen.append(warning))
    with RDMABuffer(pattern(LARGE)) as handle:
        assert handle.backend == "faulty"
        for _ in range(3):
            handle.read_into(memory).get()
        assert "not faulty: no queue pair" in handle.explain()
    assert (memory == pattern(LARGE), faulty.attempts, len(seen)) == (True, 1, 1)
    assert faulty.revoked == [LARGE]


def test_a_buffer_that_is_refused_leaves_the_owners_others_on_their_backend(faulty, monkeypatch):
    def read(size, offset, into, timeout):
        faulty.attempts += size > 1
        if size > 1:
            raise BufferRefusedError("it cannot be pinned.")
        into[:] = b"x"[: len(into)]

    faulty.read, seen = read, []
    monkeypatch.setattr(warnings, "warn", lambda message, *_, **__: seen.append(message))
    with RDMABuffer(b"x") as small, RDMABuffer(b"large") as large:
        one, five = bytearray(1), bytearray(5)
        both = RDMAAction().read_remote(one, small).read_remote(five, large)
        both.submit().get()
        assert (one + five, len(both.backends), "faulty" in both.backends) == (b"xlarge", 1, False)
        for _ in range(3):
            large.read_into(five).get()
        assert "\nnot faulty: it cannot be pinned" in large.explain()
        both.submit().get()
        assert (both.backends, faulty.attempts) == ({"faulty", large.backend}, 2)
        assert small.backend == "faulty"
    assert ["with a buffer of pid" in message for message in seen] == [True]


@pytest.mark.parametrize(("error", "warned"), [(UnavailableError, 1), (AbsentError, 0)])
def test_a_backend_that_the_owner_cannot_serve_is_reported_once(faulty, error, warned):
    def serve():
        raise error("memlock is too low")

    _adapters.by_name["faulty"].serve = serve
    with RDMABuffer(b"x") as handle, warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            handle.read_into(bytearray(1)).get()
        assert "not faulty: in the owner: memlock is too low" in handle.explain()
    assert ["memlock" in str(warning.message) for warning in seen] == [True] * warned


def test_a_forced_backend_that_fails_on_first_use_is_an_error(faulty):
    with (
        RDMABuffer(b"x", "faulty") as handle,
        pytest.raises(UnavailableError, match=r"forced.*queue pair"),
    ):
        handle.read_into(bytearray(1)).get()


def test_a_backends_own_exception_is_the_cause_of_a_transfer_error(faulty):
    faulty.error = KeyError("bug")
    with RDMABuffer(b"x") as handle, pytest.raises(buffer.TransferError, match="faulty") as caught:
        handle.read_into(bytearray(1)).get()
    assert caught.value.__cause__ is faulty.error


def test_bad_backends_are_refused(faulty):
    class Half(buffer.Backend):
        name = "half"
        expose = Faulty.expose

    class Late(Faulty):
        name = "late"

    for attempt, message in [
        (lambda: buffer.register_backend(object()), "not a ferrule.buffer.Backend"),
        (lambda: buffer.register_backend(Half), "must define revoke, read, write"),
        (lambda: buffer.register_backend(Faulty), "is taken"),
        (lambda: buffer.register_backend(Late, before="ib"), "must be one of faulty, local"),
        (lambda: RDMABuffer(b"x", "late"), "no backend 'late'.*local, rdma, tcp"),
    ]:
        with pytest.raises(buffer._errors.FerruleError, match=message):
            attempt()


def test_a_backend_forced_later_applies_to_a_handle_in_use(launch, configure, tracing):
    handle = launch().offer(10)
    for _ in range(2):
        handle.read_into(bytearray(10)).get()
    # Only tcp refuses an owner that does not encrypt.
    configure(buffer_backend="tcp", tcp_encrypt=True)
    with pytest.raises(UnavailableError, match="in the clear"):
        handle.read_into(bytearray(10)).get()
