"""The extension in one process with libraries that define the same symbols."""

import os
import re
import subprocess
import sys
from ctypes.util import find_library

import pytest
from system_packages import need

pytestmark = pytest.mark.slow

STEPS = {
    "ferrule": """
from ferrule._native import _testing, devices, transfer
from ferrule.buffer import TCPBuffer, TransferError
""",
    "others": """
import ctypes
usual = sys.getdlopenflags()
sys.setdlopenflags(os.RTLD_GLOBAL | os.RTLD_NOW)
import zmq
sys.setdlopenflags(usual)
verbs = ctypes.CDLL("libibverbs.so.1", os.RTLD_GLOBAL)
ctypes.CDLL("libstdc++.so.6", os.RTLD_GLOBAL)
""",
    "torch": "import torch\n",
    "use others": """
context = zmq.Context()
with context.socket(zmq.PAIR) as one, context.socket(zmq.PAIR) as other:
    other.connect(f"tcp://127.0.0.1:{one.bind_to_random_port('tcp://127.0.0.1')}")
    other.send(b"theirs")
    with TCPBuffer(one.recv()) as handle:
        handle.read_into(copy := bytearray(6)).get()
assert copy == b"theirs"
assert zmq.zmq_version() != dict(devices.linked())["libzmq"]
verbs.ibv_get_device_list(None)
assert "mlx5" in devices.rdma_providers()
""",
    # Each side unwinds through its own C++ library.
    "use torch": """
with TCPBuffer(torch.arange(4)) as handle:
    handle.read_into(copy := torch.zeros(4, dtype=torch.int64)).get()
assert copy.tolist() == [0, 1, 2, 3]
for error, call in (
    (RuntimeError, lambda: torch.ones(2) @ torch.ones(3)),
    (TransferError, _testing.provoke_cpp_exception),
):
    try:
        call()
        sys.exit("nothing was raised")
    except error:
        pass
""",
}


def run(*steps, **variables):
    program = "import os, sys\n" + "".join(STEPS[step] for step in steps)
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.torch
@pytest.mark.parametrize("order", [("torch", "ferrule"), ("ferrule", "torch")], ids="-".join)
def test_torch_works_in_either_order(order):
    run(*order, "use torch")


@pytest.mark.parametrize("order", [("others", "ferrule"), ("ferrule", "others")], ids="-".join)
def test_neither_binds_to_the_others_zmq_verbs_or_cpp_library(order, tmp_path):
    need(find_library("ibverbs"), "libibverbs1")
    tracing = {"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": str(tmp_path / "trace")}
    run(*order, "use others", LD_BIND_NOW="1", **tracing)
    trace = "".join(file.read_text() for file in tmp_path.iterdir())
    bindings = re.findall(r"binding file (.+) \[\d+\] to (.+) \[\d+\]: \w+ symbol `(.+)'", trace)
    ours = re.compile(r"ferrule/_native\.").search
    taken = {os.path.basename(to) for user, to, _ in bindings if ours(user) and not ours(to)}
    allowed = re.compile(r"(ld-linux|(lib)?python|lib(c|m|dl|rt|pthread|util|gcc_s)\.so)").match
    assert "libc.so.6" in taken
    assert [name for name in taken if not allowed(name)] == []
    assert {symbol for _, to, symbol in bindings if ours(to)} == {"PyInit__native"}
