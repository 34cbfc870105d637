"""Classes and a script's functions, which keep their identity and state from message to message.

cloudpickle sends a class with all its attributes, and a function with the globals that it uses,
every time. Taken as they come, these would rewind whatever the receiver has changed since. So each
attribute and global travels with a version, which only the process that defined it advances, and
only when its value there has changed. A receiver takes a value that it lacks or that is newer.
"""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from itertools import count
from threading import RLock
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary, ref

from ferrule._serialize._sharing import Path, follow, mutable_parts, replace

#: `__mp_main__` is the script's name in a child that multiprocessing has spawned.
SCRIPT_NAMES = ("__main__", "__mp_main__")
_ABOUT_SCRIPT = ("__name__", "__package__", "__file__")

#: Gives something that compares equal for as long as a value stays the same.
Fingerprint: TypeAlias = Callable[[object], object]
Versions: TypeAlias = dict[str, int]

_clock = count(1)
#: Held while state is merged, so that no thread sees a version before its value.
_lock = RLock()


def _new_lock() -> None:
    global _lock
    _lock = RLock()


os.register_at_fork(after_in_child=_new_lock)


class _Ledger:
    """The version of each name in one class or script."""

    def __init__(self, key: bytes, defined_here: bool) -> None:
        #: The same in every process of the job.
        self.key = key
        self.defined_here = defined_here
        self.versions: Versions = {}
        self._fingerprints: dict[str, object] = {}

    def versions_of(self, values: dict[str, Any], fingerprint: Fingerprint) -> Versions:
        if self.defined_here:
            for name, value in values.items():
                now = fingerprint(value)
                if name not in self.versions or self._fingerprints[name] != now:
                    self._fingerprints[name], self.versions[name] = now, next(_clock)
        return {name: self.versions.get(name, 0) for name in values}

    def news(
        self, values: dict[str, Any], versions: Versions, present: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Those of `values` to take. The process that defined them takes only what it lacks."""
        if self.defined_here:
            return {name: value for name, value in values.items() if name not in present}
        newer = {name: n for name, n in versions.items() if n > self.versions.get(name, -1)}
        self.versions.update(newer)
        return {name: values[name] for name in newer if newer[name] or name not in present}


class _Shared(NamedTuple):
    """What one global has in common with another, which was sent at some time."""

    other: str
    other_version: int
    #: Each shared object's path from the one, and from the other.
    paths: list[tuple[Path, Path]]


class Script:
    """The globals of a `__main__`: this process's own, or its one copy of another's."""

    def __init__(self, ledger: _Ledger, namespace: dict[str, Any]) -> None:
        self.ledger, self.namespace = ledger, namespace
        #: Where it was defined, by name: the version that was searched, and its `mutable_parts`.
        self._parts: dict[str, tuple[int, dict[int, Path]]] = {}
        self._shared: dict[str, dict[str, list[tuple[Path, Path]]]] = {}
        #: In a proc, by name: gives the object that arrived, even if the name has been rebound.
        self._arrived: dict[str, Callable[[], Any]] = {}
        _scripts[ledger.key] = _by_namespace[id(namespace)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        about = {name: self.namespace[name] for name in _ABOUT_SCRIPT if name in self.namespace}
        return _find_script, (self.ledger.key, about)

    def shared_by(self, versions: Versions, fingerprint: Fingerprint) -> dict[str, list[_Shared]]:
        """What each of these globals shares with the others that have been sent."""
        if not self.ledger.defined_here:
            return {}
        with _lock:
            changed = [n for n in versions if self._parts.get(n, (0,))[0] != versions[n]]
            others = {other for name in changed for other in self._search(name)} - versions.keys()
        for other in others:
            # Its version must show whether the shared objects have changed. If it can no longer
            # be pickled, that is no reason to refuse this message, which does not carry it.
            with suppress(Exception):
                self.ledger.versions_of({other: self.namespace[other]}, fingerprint)
        with _lock:
            return {
                name: [_Shared(o, self.ledger.versions[o], paths) for o, paths in shared.items()]
                for name in versions
                if (shared := self._shared.get(name))
            }

    def _search(self, name: str) -> list[str]:
        """Notes what the global shares with those searched earlier, and returns their names."""
        value = self.namespace.get(name)
        parts = mutable_parts(value)
        self._parts[name] = self.ledger.versions[name], parts
        for other in self._shared.pop(name, ()):
            del self._shared[other][name]
        for other, (_, theirs) in self._parts.items() if parts else ():
            if other == name:
                continue
            root, common = self.namespace.get(other), parts.keys() & theirs.keys()
            # The other may have changed since it was searched, and an `id` may have been reused.
            paths = [(parts[n], theirs[n]) for n in common if id(follow(root, theirs[n])) == n]
            if paths:
                self._shared.setdefault(name, {})[other] = paths
                self._shared.setdefault(other, {})[name] = [(b, a) for a, b in paths]
        return list(self._shared.get(name, ()))

    def merge(
        self, values: dict[str, Any], versions: Versions, shared: dict[str, list[_Shared]]
    ) -> None:
        news = self.ledger.news(values, versions, self.namespace)
        for name in news.keys() & shared.keys():
            for each in shared[name]:
                if each.other in self._arrived and each.other not in news:
                    news[name] = self._join(news[name], each)
        self.namespace.update(news)
        for name, value in news.items():
            self._note_arrival(name, value)

    def _join(self, new: Any, shared: _Shared) -> Any:
        """Makes a new global and an earlier one share objects as they do in the script."""
        earlier = self._arrived[shared.other]()
        found = [(follow(new, ours), follow(earlier, theirs)) for ours, theirs in shared.paths]
        pairs = [(a, b) for a, b in found if a is not b and type(a) is type(b)]
        if not pairs:
            return new
        if self.ledger.versions.get(shared.other, 0) >= shared.other_version:
            return replace(new, pairs)
        # The script has changed both, so the new copies are the ones to keep.
        joined = replace(earlier, [(b, a) for a, b in pairs])
        if self.namespace.get(shared.other) is earlier:
            self.namespace[shared.other] = joined
        self._note_arrival(shared.other, joined)
        return new

    def _note_arrival(self, name: str, value: Any) -> None:
        """It keeps nothing alive, so that deleting a global frees it."""
        try:
            self._arrived[name] = ref(value)
        except TypeError:
            # A builtin container can be found only for as long as it has that name.
            identity, get = id(value), self.namespace.get
            self._arrived[name] = lambda: get(name) if id(get(name)) == identity else None


_scripts: dict[bytes, Script] = {}
_by_namespace: dict[int, Script] = {}
#: In a proc: modules that are waiting to hold the first script that arrives.
_vacant_main: list[ModuleType] = []


def host_script_in(module: ModuleType) -> None:
    """Makes `module` this proc's `__main__`, so that `pickle` finds the script's classes there."""
    sys.modules.update(dict.fromkeys(SCRIPT_NAMES, module))
    _vacant_main.append(module)


def _find_script(key: bytes, about: dict[str, Any]) -> Script:
    with _lock:
        if key not in _scripts:
            namespace = vars(_vacant_main.pop()) if _vacant_main else {}
            namespace.update(about, __builtins__=builtins)
            Script(_Ledger(key, defined_here=False), namespace)
        return _scripts[key]


def _script_of(namespace: dict[str, Any]) -> Script | None:
    script = _by_namespace.get(id(namespace))
    if script is None and not _vacant_main:
        is_main = namespace is getattr(sys.modules.get("__main__"), "__dict__", None)
        if is_main or namespace.get("__name__") == "__mp_main__":
            with _lock:
                ledger = _Ledger(os.urandom(16), defined_here=True)
                script = _by_namespace.get(id(namespace)) or Script(ledger, namespace)
    return script


# The functions that have their closure and defaults. One may be found again before it has them.
_complete: WeakSet[FunctionType] = WeakSet()


def reduce_function(function: FunctionType, reduced: Any, fingerprint: Fingerprint) -> Any:
    """Changes cloudpickle's `reduced` so that a script's function uses the script's globals."""
    script = _script_of(function.__globals__)
    if script is None:
        return reduced
    make, (code, _, *args), (attributes, slots), _, _, fill = reduced
    used, name = slots["__globals__"], function.__qualname__
    if script.namespace.get(name) is function:
        used[name] = function
    versions = script.ledger.versions_of(used, fingerprint)
    version = versions[name] if used.get(name) is function else 0
    shared = script.shared_by(versions, fingerprint)
    state = script, used, versions, shared, fill, (attributes, {**slots, "__globals__": {}})
    found = script, name, version, make, code, args
    return _find_function, found, state, None, None, _fill_function


def _find_function(
    script: Script, name: str, version: int, make: Any, code: CodeType, args: list[Any]
) -> Any:
    """A top-level function is made once, so it stays the object that `pickle` finds by name."""
    known = script.namespace.get(name)
    if version and version == script.ledger.versions.get(name) and type(known) is FunctionType:
        if script.ledger.defined_here:
            _complete.add(known)
        if known.__code__ == code:
            return known
    return make(code, script.namespace, *args)


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    script, used, versions, shared, fill, rest = state
    with _lock:
        if function not in _complete:
            # cloudpickle would also replace `__builtins__`, in what may be the user's own module.
            own_builtins = script.namespace["__builtins__"]
            fill(function, rest)
            script.namespace["__builtins__"] = own_builtins
            _complete.add(function)
        script.merge(used, versions, shared)


_ledgers: WeakKeyDictionary[type, _Ledger] = WeakKeyDictionary()
_classes: WeakValueDictionary[bytes, type] = WeakValueDictionary()


def reduce_class(cls: type, reduced: Any, fingerprint: Fingerprint) -> Any:
    """Changes cloudpickle's `reduced` so that `cls` is one class, with one state, in each proc."""
    make, args, (attributes, slots), _, _, fill = reduced
    with _lock:
        if cls not in _ledgers:
            _ledgers[cls] = _Ledger(os.urandom(16), defined_here=True)
            _classes[_ledgers[cls].key] = cls
    if "__slots__" in attributes and not issubclass(cls, (Enum, tuple)):
        # cloudpickle would make the class without them. Its instances would then keep their state
        # in a `__dict__`, which the original class cannot take back. `NamedTuple` sets its own.
        metaclass, name, bases, body, *rest = args
        args = metaclass, name, bases, {**body, "__slots__": attributes["__slots__"]}, *rest
    ledger, binding = _ledgers[cls], None
    if cls.__module__ in SCRIPT_NAMES:
        name = cls.__qualname__
        _script_of(getattr(sys.modules.get("__main__"), "__dict__", {}))
        for script in list(_scripts.values()):
            if script.namespace.get(name) is cls:
                binding = script, script.ledger.versions_of({name: cls}, fingerprint)
    state = attributes, ledger.versions_of(attributes, fingerprint), slots, fill, binding
    return _find_class, (ledger.key, make, args), state, None, None, _fill_class


def _find_class(key: bytes, make: Callable[..., type], args: tuple[Any, ...]) -> type:
    cls = _classes.get(key)
    if cls is None:
        made = make(*args)
        with _lock:
            cls = _classes.setdefault(key, made)
            _ledgers.setdefault(cls, _Ledger(key, defined_here=False))
    return cls


def _fill_class(cls: type, state: tuple[Any, ...]) -> None:
    attributes, versions, slots, fill, binding = state
    with _lock:
        ledger = _ledgers[cls]
        if not ledger.defined_here and (news := ledger.news(attributes, versions, vars(cls))):
            fill(cls, (news, slots))
        if binding is not None:
            script, version = binding
            script.merge(dict.fromkeys(version, cls), version, {})
