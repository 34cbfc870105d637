"""What `ferrule check` found. The fields are the keys of its JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from ferrule import _info


@dataclass
class Host:
    name: str
    kernel: str
    #: Bytes, or `None` for no limit.
    memlock: int | None
    #: Yama's, or `None` without Yama.
    ptrace_scope: int | None
    #: Ferrule's and NCCL's that are set.
    variables: dict[str, str]
    #: What `ferrule info --json` prints there.
    info: dict[str, Any]
    #: Where its buffers are served.
    address: str
    #: Such as a variable that is no setting.
    notes: list[str]
    #: The settings whose values a job would refuse.
    problems: list[str]

    @property
    def gpus(self) -> int:
        return len(self.info["cuda"].get("devices", ()))


@dataclass
class Trial:
    """One backend between two procs."""

    backend: str
    #: "unavailable" is no fault: the reason says what the backend lacks.
    status: Literal["ok", "unavailable", "failed"]
    reason: str = ""
    path: str = ""
    #: Gigabytes a second.
    read: float | None = None
    write: float | None = None
    link: float | None = None
    #: Such as a port that carried nothing, and why.
    notes: list[str] = field(default_factory=list)


@dataclass
class Pair:
    """A reader's memory and an owner's: each "host", or "gpu N"."""

    reader: str
    reader_memory: str
    owner: str
    owner_memory: str
    #: The backend that a buffer takes when none is named, or `None` if none works.
    chosen: str | None = None
    #: What `explain()` says of that choice.
    explanation: str = ""
    trials: list[Trial] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.chosen is not None and all(trial.status != "failed" for trial in self.trials)


@dataclass
class Blocked:
    """A path that a job needs, and that does not work."""

    source: str
    target: str
    kind: Literal["messages", "buffers"]
    reason: str


@dataclass
class Report:
    size: int
    #: What did not start, or ended the checks early.
    errors: list[str] = field(default_factory=list)
    #: This process's own host, if there are `errors`.
    client: Host | None = None
    hosts: list[Host] = field(default_factory=list)
    #: How many were tried.
    paths: int = 0
    blocked: list[Blocked] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    #: "ok", why it failed, or `None` if an earlier failure left it untried.
    store: str | None = None

    def failures(self) -> list[str]:
        settings = sum(len(host.problems) for host in self.hosts)
        pairs = sum(not pair.ok for pair in self.pairs)
        found = {
            "not every host was checked": self.errors,
            f"{settings} bad setting{'s' * (settings != 1)}": settings,
            f"{len(self.blocked)} of {self.paths} paths": self.blocked,
            f"{pairs} of {len(self.pairs)} checks, with {self.size} bytes in each transfer": pairs,
            "the store": self.store not in ("ok", None),
        }
        return [words for words, failed in found.items() if failed]


def blocked_line(path: Blocked) -> str:
    return f"FAILED: {path.kind} from {path.source} to {path.target}: {path.reason}"


def host_lines(host: Host, role: str = "host") -> Iterator[str]:
    memlock = "unlimited" if host.memlock is None else f"{host.memlock >> 10} KiB"
    scope = "none" if host.ptrace_scope is None else host.ptrace_scope
    yield f"{role} {host.name}, at {host.address}"
    yield f"  {'linux':<10} {host.kernel}, memlock {memlock}, ptrace_scope {scope}"
    yield from (f"  {line}" for line in _info.lines(host.info))
    for index, (name, value) in enumerate(sorted(host.variables.items())):
        yield f"  {'' if index else 'variables':<10} {name}={value}"
    yield from (f"  {'note':<10} {note}" for note in host.notes)
    yield from (f"  {'FAILED':<10} {problem}" for problem in host.problems)


def _rate(value: float | None) -> str:
    return f"{'-' if value is None else f'{value:.3f}' if value < 1 else f'{value:.1f}':>7}"


def _end(host: str, memory: str) -> str:
    return f"{host} ({'host memory' if memory == 'host' else memory})"


def pair_lines(pair: Pair) -> Iterator[str]:
    fastest = next((trial.backend for trial in pair.trials if trial.status == "ok"), None)
    failure = "a buffer that names no backend fails" if fastest else "no backend works"
    verdict = f"uses {pair.chosen}" if pair.chosen else f"FAILED: {failure}"
    reader, owner = _end(pair.reader, pair.reader_memory), _end(pair.owner, pair.owner_memory)
    yield f"{reader} reads and writes {owner}: {verdict}"
    yield f"  {'GB/s':<6}{'read':>7}{'write':>7}{'link':>7}  path"
    for trial in pair.trials:
        rates = "".join(map(_rate, (trial.read, trial.write, trial.link)))
        words = {"ok": trial.path, "unavailable": "not used: ", "failed": "FAILED: "}[trial.status]
        first, *others = (words + trial.reason).splitlines()
        yield f"  {trial.backend:<6}{rates}  {first}"
        yield from (f"{'':31}{line}" for line in (*others, *trial.notes))
    # The rows explain the choice, unless a faster backend than the chosen one works.
    if fastest != pair.chosen:
        yield from (f"  {line}" for line in pair.explanation.splitlines())
