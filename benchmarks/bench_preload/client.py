"""`client.py PROCS HOW [torch]` starts a mesh, from a template if HOW is "forked".

Once every actor has replied it prints the ids of the agent's children, and waits for a line.
"""

import os
import sys
from pathlib import Path

from ferrule.actor import Actor, endpoint, this_host

count, how, *modules = sys.argv[1:]


class Worker(Actor):
    @endpoint
    def agent(self) -> int:
        if modules:
            import torch

            torch.ones(4) + 1
        return os.getppid()


procs = this_host().spawn_procs({"n": int(count)}, preload=modules if how == "forked" else None)
[agent] = set(procs.spawn("workers", Worker).agent.call().get().values())
lists = Path(f"/proc/{agent}/task").glob("*/children")
print(*(pid for each in lists for pid in each.read_text().split()), flush=True)
input()
if "started afresh" in (output := procs.logs().get()):
    sys.exit(f"These procs were not forked:\n{output}")
