"""`ferrule check`: moves verified bytes over each backend, and says which path they took.

| Module | Runs in | Holds |
|---|---|---|
| `_command` | the client | the options, the hosts, and the order of the checks |
| `_probe` | two procs of each host | the two ends of a transfer, and what its counters show |
| `_report` | the client | the results, and their text |
"""

from ferrule._check._command import add_arguments, run

__all__ = ["add_arguments", "run"]
