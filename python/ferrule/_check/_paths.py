"""Whether every host and the client can reach each other, and whether a store then works."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ferrule import FerruleError, Future, store
from ferrule._check._probe import PATH_SIZE, STORE_NAME, Probe, cause
from ferrule._check._report import Blocked
from ferrule.actor import ProcMesh, get_or_spawn_controller
from ferrule.buffer import RDMABuffer

#: Seconds that a proc may take to start, to import torch or to fill its memory.
PATIENCE = 300.0
#: The most owners that a reader tries at once, and so the most readers that try an owner.
_AT_ONCE = 32
_KINDS: tuple[Literal["messages", "buffers"], ...] = "messages", "buffers"


class Party(NamedTuple):
    """A host, or the client. An owner calls nobody, so two parties never wait for each other."""

    name: str
    reader: Probe
    owner: Probe


def client_party() -> Party:
    ends = [get_or_spawn_controller(f"ferrule.check.{end}", Probe) for end in ("reader", "owner")]
    return Party("the client", *(end.get(PATIENCE) for end in ends))


def _offered(call: Future[RDMABuffer | str]) -> RDMABuffer | str:
    try:
        return call.get(PATIENCE)
    except FerruleError as error:
        return cause(error)


def _death_of(party: Party) -> str:
    try:
        party.owner.echo.call_one(b"").get(PATIENCE)
    except FerruleError as error:
        return cause(error)
    return ""


def try_paths(parties: list[Party], timeout: float) -> list[tuple[tuple[int, int], Blocked]]:
    """Sends a message and reads a buffer from each party to each other one.

    Returns:
        The paths that fail, each with the indices of its source and its target.
    """
    calls = [party.owner.offer.call_one(None, PATH_SIZE, 0, "tcp") for party in parties]
    offers, size = list(map(_offered, calls)), len(parties)
    reasons: dict[tuple[int, int], tuple[str, str]] = {}
    for first in range(1, size, _AT_ONCE):
        asked = []
        for source, party in enumerate(parties):
            ends, targets = [], []
            for step in range(first, min(first + _AT_ONCE, size)):
                target = (source + step) % size
                if isinstance(offer := offers[target], str):
                    reasons[source, target] = (f"not tried, for lack of a buffer. {offer}", offer)
                else:
                    ends.append((source, target))
                    targets.append((parties[target].owner, offer))
            if targets:
                asked.append((ends, party.reader.reach.call_one(targets, timeout)))
        for ends, call in asked:
            try:
                reasons.update(zip(ends, call.get(PATIENCE + 2 * timeout), strict=True))
            except FerruleError as error:
                reasons.update(dict.fromkeys(ends, (cause(error), cause(error))))
    failed = sorted(ends for ends, both in reasons.items() if any(both))
    # The network is to blame only if the owner still runs.
    deaths = {target: _death_of(parties[target]) for target in {target for _, target in failed}}
    return [
        ((near, far), Blocked(parties[near].name, parties[far].name, kind, deaths[far] or reason))
        for near, far in failed
        for kind, reason in zip(_KINDS, reasons[near, far], strict=True)
        if reason
    ]


def try_store(volumes: ProcMesh, parties: list[Party]) -> str:
    """Each party puts a value, and gets the next one's. Returns why that failed, or else ""."""
    readers = list(enumerate(party.reader for party in parties))
    try:
        store.initialize(mesh=volumes, store_name=STORE_NAME).get(PATIENCE)
        for call in [reader.put.call_one(seed) for seed, reader in readers]:
            call.get(PATIENCE)
        for call in [reader.get.call_one((seed + 1) % len(readers)) for seed, reader in readers]:
            call.get(PATIENCE)
        store.shutdown(STORE_NAME).get(PATIENCE)
    except FerruleError as error:
        return cause(error)
    return ""
