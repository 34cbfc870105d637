"""Starting an agent on each host that a launcher provides.

| Module | Runs | Holds |
|---|---|---|
| `_allocator` | here | `RemoteAllocator`: reserve, start all hosts at once, release |
| `_launcher` | here | what a launcher must do |
| `_subprocess` | here | the ssh or srun that carries one host's handshake |
| `_bundle` | here | the files that are sent |
| `_handshake` | here | the client's side of one host's start |
| `_bootstrap` | there | the host's side: from a bare Python to `_hosts.main` |
| `_address_selection` | here | choosing the address that each host advertises |
"""

from ferrule.alloc._remote._allocator import RemoteAllocator
from ferrule.alloc._remote._bundle import INSTALL_FOLDER, Workspace, source_of
from ferrule.alloc._remote._launcher import (
    PYTHON_ARGS,
    HostEntry,
    Launcher,
    Reservation,
    node_count,
    python_program,
    string_list,
)
from ferrule.alloc._remote._subprocess import Subprocess

__all__ = [
    "INSTALL_FOLDER",
    "PYTHON_ARGS",
    "HostEntry",
    "Launcher",
    "RemoteAllocator",
    "Reservation",
    "Subprocess",
    "Workspace",
    "node_count",
    "python_program",
    "source_of",
    "string_list",
]
