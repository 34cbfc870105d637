"""The controller: the one actor that knows which versions exist, and where their bytes are.

| Module | Holds |
|---|---|
| `actor` | the actor, its lock, and all messages to and from it |
| `waitlist` | requests that wait for a version or for memory |
| `directory` | keys, and the requests that read or delete them |
| `intake`, `admission` | a put's reserve and commit; whether a put is accepted |
| `versions`, `rounds`, `tiling` | a key's versions; which shards belong together |
| `pool`, `process` | each volume's memory; what is known of a client |

Only `actor` has threads or does I/O. The rest is plain state, used under its lock.
"""

from ferrule.store._controller.actor import Controller

__all__ = ["Controller"]
