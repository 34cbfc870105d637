"""`ferrule check`: moves verified bytes over each backend, and says which path they took.

| Module | Runs in | Holds |
|---|---|---|
| `_command` | the client | the options, the hosts, and the order of the checks |
| `_paths` | the client | who must reach whom, and the trial of a store |
| `_probe` | two procs of each host, and the client | the two ends of each check |
| `_host` | the same | a host's limits and settings |
| `_report` | the client | the results, and their text |
"""

from ferrule._check._command import add_arguments, run

__all__ = ["add_arguments", "run"]
