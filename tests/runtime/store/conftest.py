import gc
import itertools
import os
import subprocess
import sys
import textwrap

import pytest
from store_kit import LONG, Store, Worker, join_group, on_all

import ferrule
import ferrule.actor
from ferrule.actor import current_rank, this_host

_numbers = itertools.count()


@pytest.fixture(scope="session")
def shared_stores():
    stores = Store("mapped"), Store("unmapped")
    for starting in [store.start("initialize", 2) for store in stores]:
        starting.get(LONG)
    yield stores
    for stopping in [store.start("shutdown") for store in stores]:
        stopping.get(LONG)


@pytest.fixture
def store(shared_stores):
    """An empty store whose memory this process maps."""
    if any(each.stats()["readers"] for each in shared_stores):
        # An earlier test's view holds its version for as long as a cycle keeps it.
        gc.collect()
    yield shared_stores[0]
    shared_stores[0].delete_batch([*shared_stores[0].keys(), *_incomplete(shared_stores[0])])


def _incomplete(store):
    return [draft["key"] for draft in store.stats()["incomplete"]]


@pytest.fixture(params=["shm", "buffers"])
def any_store(request, shared_stores, store):
    """An empty store, once mapped and once reached as a client on another host would."""
    if request.param == "shm":
        yield store
        return
    ferrule.configure(store_shared_memory=False, buffer_backend="tcp")
    yield shared_stores[1]
    ferrule.configure(store_shared_memory=None, buffer_backend=None)
    shared_stores[1].delete_batch([*shared_stores[1].keys(), *_incomplete(shared_stores[1])])


@pytest.fixture
def new_store():
    stores = []

    def start(*args, **kwargs):
        store = Store(f"own{next(_numbers)}")
        store.initialize(*args, **kwargs)
        stores.append(store)
        return store

    yield start
    for stopping in [store.start("shutdown", save=False) for store in stores]:
        stopping.exception(LONG)


@pytest.fixture
def new_procs():
    """Procs that a test may kill."""
    meshes = []

    def start(count=1):
        meshes.append(this_host().spawn_procs({"ranks": count}))
        return meshes[-1]

    yield start
    for stopping in [mesh.stop() for mesh in meshes]:
        stopping.get(LONG)


@pytest.fixture(scope="session")
def shared_procs():
    with this_host().spawn_procs({"ranks": 2}) as procs:
        yield procs


@pytest.fixture(scope="session")
def workers(shared_procs):
    """Two procs that no test may harm, and that never import torch."""
    return shared_procs.spawn("workers", Worker)


@pytest.fixture(scope="session")
def make_group(tmp_path_factory):
    """Makes the procs of a mesh one gloo process group."""

    def make(procs):
        ranks, path = procs.spawn("ranks", Worker), tmp_path_factory.mktemp("group") / "file"
        on_all(ranks, lambda size: join_group(path, current_rank().rank, size), len(procs))
        return ranks

    return make


@pytest.fixture
def run_program(tmp_path):
    def run(source, prefix=(), launcher=()):
        (tmp_path / "program.py").write_text(textwrap.dedent(source))
        path = filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")])
        done = subprocess.run(
            [*prefix, sys.executable, *launcher, "program.py"],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(path)},
            capture_output=True,
            text=True,
            timeout=LONG,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run
