"""Keeping a reader's tensors up to date with a key. docs/architecture.md follows a pull.

| Module | Runs in | Holds |
|---|---|---|
| `subscriber` | the reader | the public class, and the steps of a pull |
| `contents` | the reader | a version's entries by name; `describe` |
| `places`, `names` | the reader | `Place`; where each entry goes, checked |
| `destination`, `reading` | the reader | its tensors; the copies into them |
| `relay_link` | the reader | finding or starting this host's relay |
| `layout`, `boxes`, `messages` | both | where bytes are stored; blocks; what the two exchange |
| `relay` | the relay | its process, and its subscribers |
| `mirror` | the relay | this host's copy of a key |
| `update` | the relay | bringing that copy to a version |
| `peers` | the relay | serving other hosts' relays, and asking them |
"""

from ferrule.store._sync.contents import Entry, describe
from ferrule.store._sync.places import Place
from ferrule.store._sync.subscriber import PullResult, Subscriber

__all__ = ["Entry", "Place", "PullResult", "Subscriber", "describe"]
