"""Tests that take `backend` run once for each. FERRULE_TEST_BACKENDS=a,b chooses which."""

import os
import tempfile

import pytest
from buffer_peers import Peer, use

import ferrule
from ferrule.buffer import RDMABuffer, is_rdma_available

ELSEWHERE = os.environ.get("FERRULE_TEST_PEER")


def _variants():
    if chosen := os.environ.get("FERRULE_TEST_BACKENDS"):
        return chosen.split(",")
    return ["local", "tcp", "curve", "procmem", *(["rdma"] if is_rdma_available() else [])]


def _may_trace():
    """Whether a child may read its parent's memory, which Yama forbids to all but root."""
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope") as file:
            scope = int(file.read())
    except FileNotFoundError:
        return True
    return scope == 0 or (scope < 3 and os.geteuid() == 0)


@pytest.fixture
def tracing():
    if not _may_trace():
        pytest.skip("kernel.yama.ptrace_scope forbids one process to read another's memory")


@pytest.fixture(scope="module", params=_variants())
def variant(request, tmp_path_factory):
    chosen = "FERRULE_TEST_BACKENDS" in os.environ
    if request.param in ("local", "procmem") and not chosen and not _may_trace():
        pytest.skip("kernel.yama.ptrace_scope forbids one process to read another's memory")
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "procmem":
            # A killed owner leaves that backend's lock files behind.
            patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("locks")))
            patch.setattr(tempfile, "tempdir", None)
        yield request.param
    ferrule.configure(tcp_encrypt=None)


@pytest.fixture(scope="module")
def backend(variant):
    return use(variant)


@pytest.fixture(scope="module")
def peer(variant, backend):
    """One for the module. A test that stops or kills a peer takes `new_peer`."""
    shared = Peer(variant, elsewhere=ELSEWHERE)
    yield shared
    shared.close()


@pytest.fixture
def launch():
    started = []

    def start(*args, **kwargs):
        started.append(Peer(*args, **kwargs))
        return started[-1]

    yield start
    for peer in started:
        peer.close()


@pytest.fixture
def new_peer(launch, variant, backend):
    return lambda: launch(variant, elsewhere=ELSEWHERE)


@pytest.fixture
def register(backend):
    """Makes buffers of this process, and drops them afterwards."""
    made = []

    def make(data, **options):
        made.append(RDMABuffer(data, backend, **options))
        return made[-1]

    yield make
    for handle in made:
        handle.drop().get()


@pytest.fixture
def configure():
    changed = set()

    def change(**settings):
        changed.update(settings)
        ferrule.configure(**settings)

    yield change
    ferrule.configure(**dict.fromkeys(changed))
