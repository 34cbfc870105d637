"""Runs a compile once fewer than FERRULE_JOBS others of this build are running.

    slot.py COMMAND...

A backend may start as many compiles as it likes, and those that do not fit in memory wait here.
A slot is a lock on a file in FERRULE_SLOTS, which the command inherits and holds until it ends.
"""

import fcntl
import os
import sys
import time


def _take(path: str) -> bool:
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return False
    os.set_inheritable(fd, True)
    return True


def main() -> None:
    # Removed, so that a compiler that runs another, as nvcc does, needs no second slot.
    folder = os.environ.pop("FERRULE_SLOTS")
    slots = [f"{folder}/slot-{number}" for number in range(int(os.environ["FERRULE_JOBS"]))]
    while not any(map(_take, slots)):
        time.sleep(0.02)
    os.execv(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
