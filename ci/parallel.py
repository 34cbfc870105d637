"""How pytest spreads a suite over the cores."""

import os

# Tests spend part of their time waiting, so there is one worker more than there are cores.
WORKERS = min(len(os.sched_getaffinity(0)) + 1, 8)
# The tests of one file share fixtures that take long to make.
IN_PARALLEL = (f"--numprocesses={WORKERS}", "--dist=loadfile")
