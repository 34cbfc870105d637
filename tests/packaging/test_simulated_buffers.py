"""What buffers ask of the CUDA driver, as ci/labs/simulated_gpu.cpp counts it."""

import ctypes
import functools
import os
import random
import sys
import time
import warnings

import cloudpickle
import pytest

from ci.nvidia import simulated_driver
from ferrule import configure
from ferrule.actor import Actor, endpoint, this_host
from ferrule.buffer import BufferDroppedError, GpuMemory, RDMAAction, RDMABuffer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
cloudpickle.register_pickle_by_value(sys.modules[__name__])
PATIENCE = 120
MIB = 1 << 20


class Runner(Actor):
    @endpoint
    def run(self, function, *args):
        return function(self, *args)


def simulate(library, folder):
    os.environ["SIMULATED_GPU"] = str(folder)
    ctypes.CDLL(library)
    warnings.simplefilter("error")


@pytest.fixture
def pair(build_environ, tmp_path):
    """An owner and a reader, each of which runs `function(self, *args)`."""
    bootstrap = functools.partial(simulate, simulated_driver(build_environ), tmp_path)
    with this_host().spawn_procs({"gpus": 2}, bootstrap=bootstrap) as procs:
        runners = procs.spawn("runners", Runner)

        def run(rank, *call):
            return runners.slice(gpus=rank).run.call_one(*call).get(PATIENCE)

        yield functools.partial(run, 0), functools.partial(run, 1)


def count(self, name):
    return ctypes.CDLL("libcuda.so.1").simulated_count(name.encode())


def wait_for_count(self, name, wanted):
    while count(self, name) != wanted:
        time.sleep(0.05)


def pattern(size, seed=0):
    return random.Random(seed).randbytes(size)


def offer(self, size, backend=None, seed=0):
    self.memory = GpuMemory(0, size)
    self.memory.store(pattern(size, seed))
    return RDMABuffer(self.memory, backend)


def held(self):
    return self.memory.load()


def read(self, handle, gpu=0):
    if gpu is None:
        handle.read_into(memory := bytearray(handle.size())).get()
        return bytes(memory)
    handle.read_into(memory := GpuMemory(gpu, handle.size())).get()
    return memory.load()


def write(self, handle, data, gpu=0):
    (memory := GpuMemory(gpu, len(data))).store(data)
    handle.write_from(memory).get()


def test_a_mapping_is_opened_once_and_closed_after_the_drop(pair):
    owner, reader = pair
    with owner(offer, 1000) as handle:
        assert [reader(read, handle) for _ in range(3)] == [pattern(1000)] * 3
        assert (reader(count, "opens"), reader(count, "imports")) == (1, 1)

    def is_refused(self):
        with pytest.raises(BufferDroppedError):
            read(self, handle)

    reader(is_refused)
    reader(wait_for_count, "imports", 0)


def test_the_cache_of_mappings_can_be_turned_off(pair):
    owner, reader = pair
    reader(lambda self: configure(cuda_ipc_cache=False))
    with owner(offer, 1000) as handle:
        assert [reader(read, handle) for _ in range(2)] == [pattern(1000)] * 2
        assert (reader(count, "opens"), reader(count, "imports")) == (2, 0)


def test_new_memory_at_an_old_address_is_not_read_through_the_old_mapping(pair):
    owner, reader = pair

    def replace(self, handle, seed):
        handle.drop().get()
        address = self.memory._block.address
        del self.memory
        return offer(self, 1000, None, seed), self.memory._block.address == address

    handle, reuses = owner(offer, 1000), []
    for seed in range(4):
        assert reader(read, handle) == pattern(1000, seed)
        handle, reused = owner(replace, handle, seed + 1)
        reuses.append(reused)
    assert any(reuses)


def test_a_state_dicts_worth_of_buffers_moves_in_one_action(pair):
    """A process has only 32 leases with an owner at once."""
    owner, reader = pair

    def read_all(self, handles):
        action, memories = RDMAAction(), [GpuMemory(0, 100) for _ in handles]
        for memory, handle in zip(memories, handles, strict=True):
            action.read_remote(memory, handle)
        action.submit().get()
        return [memory.load() for memory in memories]

    handles = [owner(offer, 100, None, seed) for seed in range(40)]
    assert reader(read_all, handles) == [pattern(100, seed) for seed in range(40)]


@pytest.mark.parametrize("kind", [b"D", b"F"], ids=["descriptors", "fabric handles"])
def test_expandable_segments_are_mapped_in_pieces(pair, kind):
    owner, reader = pair

    def expand(self):
        allocator = ctypes.CDLL("libcuda.so.1").simulated_allocator
        allocator(ctypes.c_char(kind), ctypes.c_size_t(8192))

    def descriptors(self):
        folder = "/proc/self/fd/"
        targets = [os.path.realpath(folder + name) for name in os.listdir(folder)]
        return [target for target in targets if target.startswith(os.environ["SIMULATED_GPU"])]

    owner(expand)
    # More pieces than one request exports.
    size = 70 * 8192 + 5
    with owner(offer, size) as handle:
        assert reader(read, handle) == pattern(size)
        reader(write, handle, pattern(size, 1))
        assert owner(held) == pattern(size, 1)
        assert (reader(count, "opens"), owner(descriptors), reader(descriptors)) == (1, [], [])
        # GPU 1 is no peer of GPU 0, so it copies through the mapping that GPU 0 has.
        assert reader(read, handle, 1) == pattern(size, 1)
    reader(wait_for_count, "imports", 0)
    assert (owner(count, "handles"), reader(count, "handles")) == (0, 0)


def test_a_read_into_host_memory_makes_no_context_on_the_owners_gpu(pair):
    owner, reader = pair
    with owner(offer, MIB + 3) as handle:
        assert reader(read, handle, None) == pattern(MIB + 3)
        assert reader(count, "inits") == 0
        reader(lambda self: GpuMemory(1, 1) and None)
        reader(lambda self: handle.write_from(pattern(MIB + 3, 1)).get())
        assert owner(held) == pattern(MIB + 3, 1)
        assert (reader(count, "context 0"), reader(lambda self: handle.backend)) == (0, "local")
        # A context that the reader has anyway is used.
        reader(lambda self: GpuMemory(0, 1) and None)
        assert (reader(read, handle, None), reader(count, "opens")) == (pattern(MIB + 3, 1), 1)


ROWS, PITCH, WIDTH = 1000, 300, 100


def double_a_column(self, handle, gpu):
    """Reads the left third of each row, and writes it over the middle third."""
    memory = bytearray(ROWS * WIDTH) if gpu is None else GpuMemory(gpu, ROWS * WIDTH)
    block = {"shape": (ROWS, WIDTH), "strides": (PITCH, 1)}
    RDMAAction().read_remote(memory, handle, 0, **block).submit().get()
    RDMAAction().write_remote(handle, memory, WIDTH, **block).submit().get()


def doubled():
    data = pattern(ROWS * PITCH)
    rows = [data[at : at + PITCH] for at in range(0, len(data), PITCH)]
    return b"".join(2 * row[:WIDTH] + row[2 * WIDTH :] for row in rows)


@pytest.mark.parametrize(("backend", "gpu"), [("tcp", None), ("local", 0)])
def test_a_strided_block_is_one_copy_and_one_wait(pair, backend, gpu, tmp_path):
    owner, reader = pair
    copier = owner if backend == "tcp" else reader
    with owner(offer, ROWS * PITCH, backend) as handle:
        before = [copier(count, name) for name in ("copies", "waits")]
        reader(double_a_column, handle, gpu)
        assert [copier(count, name) for name in ("copies", "waits")] == [n + 2 for n in before]
        assert owner(held) == doubled()
    (tmp_path / "refuse-pitch").touch()
    with owner(offer, ROWS * PITCH, backend) as handle:
        reader(double_a_column, handle, gpu)
        assert owner(held) == doubled()


def test_staging_copies_one_buffer_while_the_gpu_copies_the_other(pair):
    owner, _ = pair
    with owner(offer, 9 * MIB + 1):
        uploading = owner(count, "overlaps")
        assert owner(held) == pattern(9 * MIB + 1)
        assert (uploading, owner(count, "overlaps") - uploading) == (3, 4)
