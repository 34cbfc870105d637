"""Reads and writes of three sizes, on one host and over tcp, beside the peers and the floors."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec

from benchmarks.harness import OverStarts, Row

STARTS = 5
SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "256 MiB": 256 << 20}
ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
PEERS = {"NIXL": "nixl_cu12", "Mooncake": "mooncake", "Monarch": "monarch"}
BOTH = ("local", "tcp")


@dataclass(frozen=True)
class Setup:
    """One way to run a system. Where a system has several, each case shows its best."""

    name: str
    #: The backends whose rows it stands in.
    backends: tuple[str, ...]
    #: A module of this package, and its first argument.
    program: tuple[str, str]
    environment: Mapping[str, str] = field(default_factory=dict)
    starts: int = STARTS


def _nixl_over_tcp(segment: str) -> Setup:
    """UCX's default segments of 8 and 64 KiB make a large read four times slower."""
    sizes = {"UCX_TCP_TX_SEG_SIZE": segment, "UCX_TCP_RX_SEG_SIZE": segment}
    return Setup("NIXL", ("tcp",), ("one_start", "NIXL"), {"UCX_TLS": "tcp", **sizes})


SETUPS = [
    Setup("Ferrule", ("local",), ("one_start", "local")),
    Setup("NIXL", ("local",), ("one_start", "NIXL")),
    Setup("Ferrule", ("tcp",), ("one_start", "tcp")),
    _nixl_over_tcp("256k"),
    _nixl_over_tcp("1m"),
    Setup(
        "Mooncake",
        BOTH,
        ("one_start", "Mooncake"),
        {"MC_TCP_ENABLE_CONNECTION_POOL": "1", "MC_TCP_SLICE_SIZE": str(4 << 20)},
    ),
    Setup("Monarch", BOTH, ("monarch_peer", "1"), starts=3),
    Setup("Monarch", BOTH, ("monarch_peer", "4"), starts=3),
    Setup("one system call", ("local",), ("one_start", "process_vm"), starts=3),
    Setup("memcpy", ("local",), ("one_start", "memcpy"), starts=3),
    Setup("raw TCP", ("tcp",), ("one_start", "raw TCP"), starts=3),
]


def _start(setup: Setup) -> dict[str, float]:
    """The seconds of each case, such as "read 4096", from fresh processes."""
    module, argument = setup.program
    command = [sys.executable, "-m", f"{__package__}.{module}", argument, *map(str, SIZES.values())]
    done = subprocess.run(
        [*ISOLATED, *command],
        env={**os.environ, **setup.environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    if done.returncode:
        raise RuntimeError(f"{setup.name} failed:\n{done.stdout}{done.stderr}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _measure() -> dict[tuple[str, str], dict[str, OverStarts]]:
    """Each system's seconds, by backend and case. The systems take turns."""
    missing = [name for name, module in PEERS.items() if find_spec(module) is None]
    for name in missing:
        print(f"{name} is not installed, so its figures are left out.", file=sys.stderr)
    runs: list[tuple[Setup, list[dict[str, float]]]]
    runs = [(setup, []) for setup in SETUPS if setup.name not in missing]
    for turn in range(STARTS):
        for setup, starts in runs:
            if turn < setup.starts:
                starts.append(_start(setup))
    best: dict[tuple[str, str], dict[str, OverStarts]] = defaultdict(dict)
    for setup, starts in runs:
        for case in starts[0]:
            figure = OverStarts(start[case] for start in starts)
            for backend in setup.backends:
                systems = best[backend, case]
                systems[setup.name] = min(figure, systems.get(setup.name, figure))
    return best


def rows() -> Iterator[Row]:
    seconds = _measure()
    for backend in BOTH:
        for label, size in SIZES.items():
            unit, factor = ("ms", 1e3) if size > 1 << 20 else ("µs", 1e6)
            for way in ("read", "write"):
                figures = seconds[backend, f"{way} {size}"]
                others = {name: figure.times(factor) for name, figure in figures.items()}
                ours = others.pop("Ferrule")
                rivals = [others[name] for name in ("NIXL", "Mooncake") if name in others]
                met = ours <= min(rivals) if len(rivals) == 2 else None
                case, goal = f"{backend}, {way} {label}", "no slower than NIXL or Mooncake"
                yield Row(case, unit, ours, others, goal, met)
