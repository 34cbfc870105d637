"""One soak: a rehearsal, a count at rest, the long round, and another count."""

import os
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Sequence

import ferrule
import ferrule.actor
from ci.labs.network import Host
from ci.soak import census
from ci.soak.faults import SILENCE, LinkFaults, ProcFaults
from ci.soak.plays import Lane
from ci.soak.stage import Stage
from ci.soak.values import PATIENCE
from ferrule import store

_LANES = 3
#: Longer than Ferrule keeps an idle connection or thread.
_SETTLE = 13
_Part = Lane | ProcFaults | LinkFaults
_Count = tuple[dict[int, census.Usage], dict[str, census.Allocated]]


def _say(text: str) -> None:
    print(f"soak: {text}", file=sys.stderr, flush=True)


def _round(stage: Stage, parts: Sequence[_Part], seconds: float) -> list[str]:
    """Gives the failures. The first one ends the round."""
    stop, failures = threading.Event(), []

    def repeat(part: _Part) -> None:
        try:
            while not stop.wait(part.play()):
                pass
        except BaseException:
            failures.append(traceback.format_exc())
            stop.set()

    stage.add_mortals()
    threads = [threading.Thread(target=repeat, args=[part], daemon=True) for part in parts]
    for thread in threads:
        thread.start()
    stop.wait(seconds)
    stop.set()
    for thread in threads:
        thread.join(5 * PATIENCE)
        if thread.is_alive():
            stack = traceback.format_stack(sys._current_frames()[thread.ident or 0])
            failures.append("A thread hangs at:\n" + "".join(stack))
    if not failures:
        stage.remove_mortals()
    return failures


def _empty(stage: Stage, lanes: Sequence[Lane]) -> None:
    name = stage.steady_store.name
    store.delete_batch(store.keys(store_name=name).get(PATIENCE), store_name=name).get(PATIENCE)
    for lane in lanes:
        lane.forget_keys()
    _count(stage)


def _count(stage: Stage) -> _Count:
    for proc in stage.steady:
        proc.player.rest.call_one(stage.steady_store.name).get(PATIENCE)
    procs = [*stage.steady, *stage.steady_store.volumes]
    allocated = {proc.name: proc.echo.trim.call_one().get(PATIENCE) for proc in procs}
    allocated["the client"] = census.give_back_memory()
    return census.take(), allocated


def _leaks(stage: Stage, start: _Count) -> list[str]:
    before, allocated_before = start
    names = {proc.pid: proc.name for proc in [*stage.steady, *stage.steady_store.volumes]}
    names[os.getpid()] = "the client"
    deadline = time.monotonic() + PATIENCE
    while True:
        after, allocated = _count(stage)
        gained = census.gains(allocated_before, allocated)
        found = census.leaks(before, after, names) + census.kept(gained)
        for proc in stage.steady:
            if held := proc.player.registered.call_one().get(PATIENCE):
                found.append(f"{proc.name} still has {held} buffers")
        if held := store.stats(stage.steady_store.name).get(PATIENCE)["bytes_stored"]:
            found.append(f"the store has no key, but holds {held} bytes")
        if not found or time.monotonic() > deadline:
            _say(f"before: {census.summary(before)}")
            _say(f"after:  {census.summary(after)}")
            _say(f"most growth: {census.growth(before, after, names)}")
            malloc, objects = map(max, zip(*gained.values(), strict=True))
            _say(f"most gained in use: {malloc >> 10} KiB from malloc; {objects} small objects")
            return found
        time.sleep(2)


def _orphans(before: set[int]) -> list[str]:
    deadline = time.monotonic() + PATIENCE
    while (left := (now := census.take()).keys() - before) and time.monotonic() < deadline:
        time.sleep(0.2)
    return [f"{now[pid].command} (pid {pid}) outlives its job" for pid in left]


def soak(hosts: Sequence[Host], workers: Sequence[str], seconds: float, seed: int) -> list[str]:
    """Gives the failures."""
    ferrule.configure(host_timeout=SILENCE, tcp_peer_timeout=SILENCE, store_pool_seconds=2)
    # Deaths are the soak's own doing, and each call that one fails is judged.
    ferrule.actor.unhandled_fault_hook = lambda failure: None
    census.unmap_what_is_freed()
    outset = set(census.take())
    stage = Stage(hosts, workers)
    lanes = [Lane(stage, number, seed) for number in range(_LANES)]
    proc_faults = ProcFaults(stage, seed)
    parts: list[_Part] = [*lanes, proc_faults]

    _say("rehearsing")
    lanes[0].rehearse()
    proc_faults.rehearse()
    if failures := _round(stage, parts, 3):
        return failures
    _empty(stage, lanes)
    time.sleep(_SETTLE)
    before = _count(stage)

    _say(f"playing for {seconds:g} s with seed {seed}")
    parts += [LinkFaults(stage, seed)] if hosts else []
    failures = _round(stage, parts, seconds)
    tally = sum((part.tally for part in parts), Counter[str]())
    _say("; ".join(f"{what} {times}" for what, times in sorted(tally.items())))
    if failures:
        return failures
    _empty(stage, lanes)
    failures = _leaks(stage, before)
    stage.close()
    return failures + _orphans(outset)
