"""Prints which backend a job's processes use with each other, and whether a stranger can read them.

test_rdma_lab.py runs it under `kernel.yama.ptrace_scope=1`, without CAP_SYS_PTRACE.
"""

import ctypes
import errno
import json
import os
import warnings

from ferrule.actor import Actor, endpoint, this_host
from ferrule.buffer import FallbackWarning, RDMABuffer


def offer():
    memory = bytearray(b"weights")
    return RDMABuffer(memory), os.getpid(), ctypes.addressof(ctypes.c_char.from_buffer(memory))


def backend_of(handle):
    warnings.simplefilter("ignore", FallbackWarning)
    handle.read_into(copy := bytearray(7)).get()
    assert copy == b"weights"
    return handle.backend


class Member(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)


def what_a_stranger_gets(pid, address):
    """The stranger is a child of the client, which is as near to the job as one can be."""
    if (child := os.fork()) == 0:
        byte, size = ctypes.c_char(), ctypes.c_size_t
        here, there = (size * 2)(ctypes.addressof(byte), 1), (size * 2)(address, 1)
        libc = ctypes.CDLL(None, use_errno=True)
        moved = libc.process_vm_readv(pid, here, size(1), there, size(1), size(0))
        os._exit(0 if moved == 1 else ctypes.get_errno())
    return errno.errorcode.get(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), "the bytes")


with this_host().spawn_procs({"gpus": 2}) as procs:
    members = procs.spawn("members", Member)
    owner, reader = (members.slice(gpus=rank).run.call_one for rank in (0, 1))
    (theirs, *their_place), (ours, *our_place) = owner(offer).get(), offer()
    found = {
        "proc reads proc": reader(backend_of, theirs).get(),
        "proc reads client": reader(backend_of, ours).get(),
        "client reads proc": backend_of(theirs),
        "stranger reads proc": what_a_stranger_gets(*their_place),
        "stranger reads client": what_a_stranger_gets(*our_place),
    }
print(json.dumps(found))
