"""Hosts and the procs on them: an allocation in the client, and an agent on each host.

| Module | Runs in | Holds |
|---|---|---|
| `_allocation` | the client | the life of one allocation, and printing its output |
| `_notebook` | the client | showing that output under the right cell |
| `_requests` | any spawner | asking agents to start, stop and describe procs |
| `_keeper`, `_place` | any spawner | watching its procs, and restarting them |
| `_environment` | any spawner | what a new proc inherits |
| `_this_host`, `_python` | the client | an agent that is a child process, and its interpreter |
| `_agent`, `_record`, `_census` | the agent | what every agent does, keeps and reports |
| `_process_agent`, `_thread_agent` | the agent | procs as processes, and as threads |
| `_new_proc` | the agent | a proc that has no process yet |
| `_preload` | any spawner, procs | the modules to import first, and who can share a template |
| `_templates`, `_template_protocol` | the agent | the processes that procs are forked from |
| `_launch` | both | starting a child process |
| `_ptracer` | the client, procs | admitting the allocation's procs under Yama |
| `logs/` | the state actor | collecting output and exit statuses |
| `main/` | new processes | their entry points |
"""

from ferrule._hosts._allocation import Allocation, Placement, state_actor_beside, state_actor_here
from ferrule._hosts._census import Census, ProcSummary, is_suspended
from ferrule._hosts._environment import ProcOverrides, checked_variables, child_environ
from ferrule._hosts._keeper import spawn_places
from ferrule._hosts._launch import AGENT_INBOX, CLIENT_INBOX, NETWORK_INBOX, module_command
from ferrule._hosts._place import MeshPlan
from ferrule._hosts._preload import checked_modules, pack_bootstrap
from ferrule._hosts._ptracer import admit_agent
from ferrule._hosts._python import find_python
from ferrule._hosts._requests import (
    Host,
    ask_state,
    by_agent,
    check_spawned,
    proc_statuses,
    stop_procs,
)
from ferrule._hosts._this_host import ThisHost
from ferrule._hosts._thread_agent import ThreadHost
from ferrule._hosts.logs import LogQuery

__all__ = [
    "AGENT_INBOX",
    "CLIENT_INBOX",
    "NETWORK_INBOX",
    "Allocation",
    "Census",
    "Host",
    "LogQuery",
    "MeshPlan",
    "Placement",
    "ProcOverrides",
    "ProcSummary",
    "ThisHost",
    "ThreadHost",
    "admit_agent",
    "ask_state",
    "by_agent",
    "check_spawned",
    "checked_modules",
    "checked_variables",
    "child_environ",
    "find_python",
    "is_suspended",
    "module_command",
    "pack_bootstrap",
    "proc_statuses",
    "spawn_places",
    "state_actor_beside",
    "state_actor_here",
    "stop_procs",
]
