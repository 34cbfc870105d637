"""A writer on the oldest torch and a reader on the newest, on two minor versions of Python."""

import os
import sys

import pytest
from store_kit import LONG, counting, distribute, on_all
from store_mixed_reader import Reader

from ferrule.alloc import ProcessAllocator

pytestmark = [pytest.mark.mixed, pytest.mark.torch]


@pytest.mark.skipif("MATRIX_NEWEST_PYTHON" not in os.environ, reason="needs the torch matrix")
def test_two_versions_of_torch_share_a_store(new_store, new_procs, make_group, torch, tmp_path):
    def rest():
        import torch

        dtypes = torch.bfloat16, torch.float16, torch.int64, torch.complex64
        return {n: torch.arange(5).to(dtype) for n, dtype in enumerate(dtypes)}

    def write():
        weight = distribute(counting((7, 6)), (3,), (0,))
        store.put_state_dict({"w": weight, "rest": rest(), "step": 4}, "model")

    with ProcessAllocator(python=os.environ["MATRIX_NEWEST_PYTHON"]).allocate() as hosts:
        procs = hosts.spawn_procs({"ranks": 2})
        readers = procs.spawn("readers", Reader, str(tmp_path / "group"))
        store = new_store(mesh=procs)
        on_all(make_group(new_procs(3)), write)

        python, newest = readers.versions.call().get(LONG).values()[0]
        assert python != sys.version_info[:2] and newest != torch.__version__
        expected = [(half.tolist(), 4) for half in counting((7, 6)).chunk(2, 1)]
        assert readers.pull.call(store.name).get(LONG).values() == expected
        reply = store.get_state_dict("reply")
        torch.testing.assert_close(reply, {n: tensor * 2 for n, tensor in rest().items()})
        store.shutdown()
