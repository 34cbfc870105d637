"""The last check of the build: with no torch, one process reads and writes another's buffer."""

import importlib.util
import os
import pickle
import subprocess
import sys

from ferrule.buffer import TCPBuffer

SIZE = 3 << 20


def peer() -> None:
    buffer = pickle.load(sys.stdin.buffer)
    seen = bytearray(SIZE)
    buffer.read_into(seen).get()
    buffer.write_from(seen[::-1]).get()


def owner() -> None:
    if importlib.util.find_spec("torch"):
        sys.exit("This environment has torch, so it proves nothing.")
    sent = os.urandom(SIZE)
    memory = bytearray(sent)
    buffer = TCPBuffer(memory)
    subprocess.run([sys.executable, __file__, "peer"], input=pickle.dumps(buffer), check=True)
    buffer.drop().get()
    if memory != sent[::-1]:
        sys.exit("The peer did not write back the bytes that it read.")
    print(f"another process read and wrote {SIZE} bytes of this one's buffer")


if __name__ == "__main__":
    peer() if sys.argv[1:] == ["peer"] else owner()
