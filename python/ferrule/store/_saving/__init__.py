"""A store's folder. docs/store-format.md defines its files, which every later release must open.

| Module | Holds |
|---|---|
| `actor` | the saver: a client of the store, in a proc of its own, that never imports torch |
| `writing`, `loading` | one version from the volumes to its files, and back |
| `folder` | the order of writes that keeps the folder whole; its lock; checksums |
| `manifest`, `tensor_file` | the two formats |
"""

from ferrule.store._saving.actor import Saver

__all__ = ["Saver"]
