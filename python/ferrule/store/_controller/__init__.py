"""The controller: the one actor that knows which versions exist, and where their bytes are.

| Module | Holds |
|---|---|
| `actor` | the actor, its lock, and its requests |
| `volumes` | its messages to volumes |
| `waitlist` | requests that wait for a version or for memory |
| `directory` | keys, and the requests that read or delete them |
| `intake`, `admission` | a put's reserve and commit; whether a put is accepted |
| `versions`, `rounds`, `tiling` | a key's versions; which shards belong together |
| `pool`, `process` | each volume's memory; what is known of a client |
| `placement`, `repair` | which volumes get a part's copies; making a lost one again |
| `journal`, `recovery` | what is recorded for the next controller; rebuilding from that |
| `saving` | what the store's folder still lacks |

Only `actor`, `volumes` and `journal` do I/O. The rest is plain state, used under the actor's lock.
"""

from ferrule.store._controller.actor import Controller, Policy
from ferrule.store._controller.journal import JournalHolder

__all__ = ["Controller", "JournalHolder", "Policy"]
