"""A store on a lab's client, and a job with a subscriber on each of its other hosts.

The functions here run on the hosts, through `Client.call`. `traffic` and `limit_rate` run outside.
"""

import hashlib
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from ci.labs.client import Client
from ci.labs.network import Host
from ferrule import store

T = TypeVar("T")
KEY = "policy"
#: What a host keeps between calls.
held = SimpleNamespace()


def traffic(host: Host) -> tuple[int, int]:
    """The bytes that its network interface has received and sent."""
    lines = Path(f"/proc/{host.pid}/net/dev").read_text().splitlines()
    [counters] = [line.partition(":")[2].split() for line in lines if "eth0:" in line]
    return int(counters[0]), int(counters[8])


def limit_rate(host: Host, rate: str | None) -> None:
    """Of what it sends, in `tc`'s units."""
    if rate is None:
        host.run("tc", "qdisc", "del", "dev", "eth0", "root")
    else:
        limits = "rate", rate, "burst", "512kb", "latency", "50ms"
        host.run("tc", "qdisc", "replace", "dev", "eth0", "root", "tbf", *limits)


def on_each(clients: Sequence[Client], function: Callable[..., T], *args: Any) -> list[T]:
    """At the same time."""
    with ThreadPoolExecutor(len(clients)) as threads:
        return list(threads.map(lambda client: client.call(function, *args), clients))


def digest(state: dict[str, Any]) -> str:
    hashed = hashlib.sha256()
    for name in sorted(state):
        hashed.update(state[name])
    return hashed.hexdigest()


def serve(keep: int = 1) -> str:
    store.initialize(keep=keep).get()
    return store.address().get()


def make_weights(mebibytes: int) -> None:
    """Tensors of 1 MiB, with 16 bits in each element."""
    held.random = np.random.default_rng(0)
    held.state = {
        f"layer{n}": held.random.integers(0, 1 << 16, (512, 1024), np.uint16)
        for n in range(mebibytes)
    }


def step(share: float) -> str:
    """Moves that share of the elements up or down by one, and publishes them. Gives the digest."""
    for tensor in held.state.values():
        flat = tensor.reshape(-1)
        chosen: Any = slice(None)
        if share < 1:
            chosen = held.random.choice(flat.size, int(flat.size * share), replace=False)
        flat[chosen] += held.random.choice(np.array([1, 0xFFFF], np.uint16), flat[chosen].size)
    store.put_state_dict(held.state, KEY).get()
    return digest(held.state)


def subscribe(address: str) -> None:
    """It fills arrays of `uint16`."""
    warnings.simplefilter("error")
    store.connect(address).get()
    entries = store.describe(KEY).get()
    held.state = {name: np.ones(entry.shape, np.uint16) for name, entry in entries.items()}
    held.subscriber = store.Subscriber(KEY, held.state)


def pull() -> tuple[float, int]:
    """The seconds, and the bytes that it says it moved."""
    start = time.perf_counter()
    moved = held.subscriber.pull().get().bytes_moved
    return time.perf_counter() - start, moved


def get() -> float:
    start = time.perf_counter()
    store.get_state_dict(KEY, held.state).get()
    return time.perf_counter() - start


def held_digest() -> str:
    return digest(held.state)
