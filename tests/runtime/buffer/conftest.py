"""Tests that take `backend` run once for each. FERRULE_TEST_BACKENDS=a,b chooses which.

The variant `mapped` is `local` on memory from `allocate`, which `offer` and `zeros` then give.
"""

import functools
import os
import subprocess
import sys
import tempfile

import pytest
from buffer_peers import Peer, address_of, use

import ferrule
from ferrule.buffer import RDMABuffer, allocate, is_rdma_available

ELSEWHERE = os.environ.get("FERRULE_TEST_PEER")


def _variants():
    if chosen := os.environ.get("FERRULE_TEST_BACKENDS"):
        return chosen.split(",")
    documented = pytest.param("procmem", marks=pytest.mark.slow)
    return ["local", "mapped", "tcp", "curve", documented, *(["rdma"] * is_rdma_available())]


_PROBE = """
import ctypes, os, sys
word, size = ctypes.c_size_t(), ctypes.c_size_t
here, there = (size * 2)(ctypes.addressof(word), 1), (size * 2)(int(sys.argv[1]), 1)
libc = ctypes.CDLL(None, use_errno=True)
if libc.process_vm_readv(os.getppid(), here, size(1), there, size(1), size(0)) != 1:
    print(os.strerror(ctypes.get_errno()))
"""


@functools.cache
def _refusal():
    """Why a child may not read its parent's memory: Yama forbids it, and qemu-user lacks it."""
    memory = bytearray(1)
    command = [sys.executable, "-S", "-c", _PROBE, str(address_of(memory))]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def _need_tracing():
    if _refusal():
        pytest.skip(f"needs process_vm_readv: {_refusal()}")


@pytest.fixture
def tracing():
    _need_tracing()


@pytest.fixture(scope="module", params=_variants())
def variant(request, tmp_path_factory):
    chosen = "FERRULE_TEST_BACKENDS" in os.environ
    if request.param in ("local", "mapped", "procmem") and not chosen:
        _need_tracing()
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
def zeros(variant):
    """Makes memory for a buffer of this process."""
    return allocate if variant == "mapped" else bytearray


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
