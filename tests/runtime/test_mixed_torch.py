"""One store between two torches. This process has the matrix's oldest, and a proc its newest."""

import os
import sys

import pytest

import ferrule
from ferrule import store
from ferrule.actor import Actor, endpoint
from ferrule.alloc import ProcessAllocator

pytestmark = [pytest.mark.mixed, pytest.mark.torch]

LONG = 240
DTYPES = ["float32", "bfloat16", "float16", "int64", "uint8", "bool", "complex64"]


def release(version):
    return tuple(map(int, version.split(".")[:2]))


def described(tensor):
    return str(tensor.dtype), tuple(tensor.shape), tensor.tolist()


def model(torch):
    return torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.BatchNorm1d(512))


class Newest(Actor):
    def __init__(self):
        import torch

        self.torch = torch

    @endpoint
    def versions(self):
        return str(self.torch.__version__), sys.prefix

    @endpoint
    def read(self, key):
        return described(store.get(key).get(LONG))

    @endpoint
    def load(self, key, version):
        state = model(self.torch).state_dict()
        store.get_state_dict(key, state, version=version, wait=LONG).get(LONG)
        return {name: described(tensor) for name, tensor in state.items()}

    @endpoint
    def write(self, key, dtype):
        store.put(key, self.torch.tensor([0.5, 2.0]).to(getattr(self.torch, dtype))).get(LONG)


@pytest.fixture(scope="module")
def newest_proc():
    python = os.environ.get("MATRIX_NEWEST_PYTHON")
    if not python:
        pytest.skip("needs a second torch, which the matrix names in MATRIX_NEWEST_PYTHON")
    with ProcessAllocator(python=python).allocate() as host:
        yield host.spawn_procs({"procs": 1})


@pytest.fixture(scope="module")
def newest(newest_proc, torch):
    actor = newest_proc.spawn("newest", Newest)
    version, prefix = actor.versions.call_one().get(LONG)
    assert release(version) > release(torch.__version__) and prefix != sys.prefix
    return actor


@pytest.fixture(scope="module", params=["oldest", "newest"], autouse=True)
def volume_on(request, newest_proc):
    store.initialize(mesh=newest_proc if request.param == "newest" else None).get(LONG)
    yield
    store.shutdown().get(LONG)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_newest_reads_what_the_oldest_wrote(dtype, newest, torch):
    tensor = torch.arange(12).reshape(3, 4).to(getattr(torch, dtype)).t()
    store.put(dtype, tensor).get(LONG)
    assert newest.read.call_one(dtype).get(LONG) == described(tensor)


def test_the_newest_follows_the_oldests_weights(newest, torch):
    for version in (1, 2):
        state = model(torch).state_dict()
        loading = newest.load.call_one("weights", version)
        store.put_state_dict(state, "weights", version=version).get(LONG)
        assert loading.get(LONG) == {name: described(tensor) for name, tensor in state.items()}


def test_the_oldest_reads_what_the_newest_wrote(newest):
    newest.write.call_one("back", "bfloat16").get(LONG)
    assert described(store.get("back").get(LONG)) == ("torch.bfloat16", (2,), [0.5, 2.0])


def test_a_dtype_that_the_oldest_lacks_is_named(newest, torch):
    if hasattr(torch, "float8_e4m3fn"):
        pytest.skip("needs a torch without float8")
    newest.write.call_one("narrow", "float8_e4m3fn").get(LONG)
    with pytest.raises(ferrule.FerruleError, match="float8_e4m3fn"):
        store.get("narrow").get(LONG)
