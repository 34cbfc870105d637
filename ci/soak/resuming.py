"""A whole job that is ended again and again, and each time resumes from its store's folder.

`python -m ci.soak.resuming FOLDER` is the job. It says which version it found, and which it saved.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import count

from ci.soak import stored, usage
from ci.soak.values import HANG_TIMEOUT, WrongValueError
from ferrule import store

_NAME = "resumed"
#: Each step puts these in this order.
_PLACES = [stored.Place(_NAME, kind, kind) for kind in stored.WRITERS]


def _job(path: str) -> None:
    store.initialize(replicas=2, path=path, store_name=_NAME).get(HANG_TIMEOUT)
    keys, rng = store.keys(store_name=_NAME).get(HANG_TIMEOUT), random.Random()
    found = [stored.fetch(place, rng) if place.key in keys else 0 for place in _PLACES]
    print("found", *found, flush=True)
    for version in count(max(found) + 1):
        for place in _PLACES:
            for part in range(stored.WRITERS[place.kind]):
                stored.publish(place, version, part)
        if version == max(found) + 1 or rng.random() < 0.1:
            store.flush(store_name=_NAME).get(HANG_TIMEOUT)
            print("saved", version, flush=True)


def check_versions(found: list[int], saved: int) -> None:
    """The folder must show one moment: within a step, earlier keys are never behind later ones."""
    if min(found) < saved or found != sorted(found, reverse=True) or len(set(found)) > 2:
        raise WrongValueError(f"the folder has the versions {found}, and {saved} was saved")


def resume_often(restarts: int, seed: int) -> Counter[str]:
    """Says how the jobs were ended."""
    rng, saved, endings = random.Random(f"{seed} restarts"), 0, Counter[str]()
    others = set(usage.take())
    with tempfile.TemporaryDirectory(prefix="soak") as path:
        for _ in range(restarts + 1):
            command = [sys.executable, "-m", "ci.soak.resuming", path]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
                assert job.stdout is not None
                try:
                    lines = [job.stdout.readline(), job.stdout.readline()]
                    if not lines[1].startswith("saved"):
                        raise WrongValueError(f"the job did not resume; it printed {lines}")
                    check_versions(list(map(int, lines[0].split()[1:])), saved)
                    procs = usage.take().keys() - others
                    time.sleep(rng.uniform(0, 0.5))
                    ending = rng.choice(["jobs killed whole", "jobs whose driver was killed"])
                    for pid in procs if ending == "jobs killed whole" else ():
                        with suppress(ProcessLookupError):
                            os.kill(pid, signal.SIGKILL)
                finally:
                    job.kill()
                saved = int([*lines, *job.stdout][-1].split()[1])
            endings[ending] += 1
    endings[ending] -= 1
    return endings


if __name__ == "__main__":
    _job(sys.argv[1])
