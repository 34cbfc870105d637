"""The entry points of new processes: a proc, an agent on this host, and one on another.

`_template` is that of a template, which alone imports it. `_fork_hazards` and `_variable_use` tell
it who can be forked, and `_seeds` and `_listing` make each fork what a fresh proc would be.
"""

from ferrule._hosts.main._agent import run_agent
from ferrule._hosts.main._proc import run_proc, script_global
from ferrule._hosts.main._remote_agent import run_remote_agent

__all__ = ["run_agent", "run_proc", "run_remote_agent", "script_global"]
