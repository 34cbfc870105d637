"""The entry points of new processes: a proc, an agent on this host, and one on another."""

from ferrule._hosts.main._agent import run_agent
from ferrule._hosts.main._proc import run_proc, script_global
from ferrule._hosts.main._remote_agent import run_remote_agent

__all__ = ["run_agent", "run_proc", "run_remote_agent", "script_global"]
