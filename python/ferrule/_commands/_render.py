"""A report as lines of text. Ranks that are doing the same thing share their lines."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import IntEnum
from typing import Any, TypeVar

from ferrule._text import rank_ranges

T = TypeVar("T")
Json = dict[str, Any]

_MAX_RANGES, _MAX_LISTED = 6, 6


class Detail(IntEnum):
    """From the most lines to the fewest."""

    EVERY_RANK = 0
    STACKS = 1
    INNERMOST_FRAME = 2
    #: Ranks in the same endpoint are folded, wherever in it they are.
    ENDPOINTS = 3
    #: Only the procs' states.
    PROCS = 4


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1000:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.3g} TiB"


def duration(seconds: float) -> str:
    for limit, unit, length in ((120, "s", 1), (7200, "min", 60), (172_800, "h", 3600)):
        if seconds < limit:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds / 86400:.1f} days"


def table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def _spread(values: Iterable[Any], show: Callable[[Any], str]) -> str:
    known = [value for value in values if value is not None]
    return " to ".join(dict.fromkeys([show(min(known)), show(max(known))])) if known else ""


def _ranks(ranks: Iterable[int | None]) -> str:
    ranges = rank_ranges({rank for rank in ranks if rank is not None and rank >= 0})
    return ",".join(ranges[:_MAX_RANGES]) + ",..." * (len(ranges) > _MAX_RANGES)


def _name(procs: Sequence[Json]) -> str:
    return f"{procs[0]['mesh']} {_ranks(proc['rank'] for proc in procs)}".rstrip()


def _group(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _signature(proc: Json, detail: Detail) -> Hashable:
    if detail == Detail.EVERY_RANK:
        return str(proc["id"])
    # The reason of a death names the pid and the host.
    ending = proc["signal"], proc["exit_code"]
    reason = ending if ending != (None, None) else re.sub(r"\d+", "", proc["reason"])
    frames = {Detail.STACKS: None, Detail.INNERMOST_FRAME: 1}.get(detail, 0)
    actors = tuple(
        (actor["name"], actor["state"], actor["endpoint"], *actor["stack"][:frames])
        for actor in proc["actors"]
    )
    has_pause = bool(proc["breakpoints"])
    return proc["mesh"], proc["state"], reason, has_pause, detail < Detail.PROCS and actors


def _actor_lines(actors: Sequence[Json], detail: Detail) -> list[str]:
    """One actor, on each rank of a group."""
    first = actors[0]
    line = f"  {first['name']}: {first['state']}"
    if first["endpoint"]:
        line += f" in {first['endpoint']} for {_spread((a['seconds'] for a in actors), duration)}"
    if first["reason"]:
        line += f": {first['reason']}"
    if any(actor["waiting"] for actor in actors):
        line += f", {_spread((actor['waiting'] for actor in actors), str)} queued"
    lines = [line]
    if detail <= Detail.STACKS:
        lines += [f"    at {frame}" for frame in first["stack"]]
    elif first["stack"]:
        tops = Counter(actor["stack"][0] for actor in actors if actor["stack"])
        [(frame, number)] = tops.most_common(1)
        others = f" ({number} of them; the rest at {_count(len(tops) - 1, 'other line')})"
        lines.append(f"    at {frame}" + others * (len(tops) > 1))
    waits = _group(
        (wait for actor in actors for wait in actor["waits_for"]),
        lambda wait: (wait["name"], wait["endpoint"]),
    )
    for same in waits[:_MAX_LISTED]:
        who = f"{same[0]['name']} {_ranks(wait['rank'] for wait in same)}".rstrip()
        lines.append(f"    waits for {who}: {same[0]['endpoint']}")
    owed: Counter[str] = sum((Counter(actor["unanswered"]) for actor in actors), Counter())
    return lines + [f"    unanswered calls of {name}: {n}" for name, n in owed.items()]


def _group_lines(procs: Sequence[Json], detail: Detail) -> list[str]:
    first, hosts = procs[0], {proc["host"] for proc in procs}
    where = (
        f"pid {first['pid']}" if len(procs) == 1 and first["pid"] else _count(len(procs), "proc")
    )
    where += f" on {first['host'] if len(hosts) == 1 else _count(len(hosts), 'host')}"
    is_known = first["pid"] or first["state"] == "pending"
    facts = [where * bool(is_known), _spread((proc["memory"] for proc in procs), size)]
    if restarts := sum(proc["restarts"] for proc in procs):
        facts.append(_count(restarts, "restart"))
    line = (
        f"{_name(procs)} ({', '.join(filter(None, facts)) or 'on another host'}): {first['state']}"
    )
    if first["reason"]:
        whose = f"rank {first['rank']}: " if len(procs) > 1 else ""
        line += f": {whose}{first['reason'].splitlines()[0]}"
    lines = [line]
    if detail < Detail.PROCS:
        for actors in zip(*(proc["actors"] for proc in procs), strict=True):
            lines += _actor_lines(actors, detail)
        unsent: Counter[str] = sum((Counter(proc["unsent"]) for proc in procs), Counter())
        lines += [f"  {size(n)} wait for {who}" for who, n in unsent.most_common(_MAX_LISTED)]
    if first["breakpoints"]:
        lines.append("  in breakpoint(); attach with: ferrule debug")
    return lines


def _cycle_line(cycle: Sequence[Json]) -> str:
    steps = [f"{each['name']}.{each['endpoint']} on {_name([each['proc']])}" for each in cycle]
    if len(steps) > _MAX_LISTED:
        steps[_MAX_LISTED - 1 :] = [f"{len(steps) - _MAX_LISTED + 1} more"]
    return "DEADLOCK: " + " -> ".join([*steps, cycle[0]["name"]])


def _store_lines(store: Json) -> list[str]:
    volumes, capacity = store["volumes"], store["capacity"]
    use = size(store["bytes_stored"]) + (f" of {size(capacity)}" if capacity else "")
    line = f"store {store['name']}: {_count(store['keys'], 'key')}, {use} stored, "
    line += f"{size(store['bytes_allocated'])} allocated, {_count(len(volumes), 'volume')}"
    if dead := sum(not volume["alive"] for volume in volumes):
        line += f" ({dead} lost)"
    moved = [
        f"{word} {size(store[f'{key}_per_second'] or 0)}/s ({size(store[key])} in all)"
        for word, key in (("puts", "bytes_written"), ("gets", "bytes_read"))
    ]
    return [line, f"  {', '.join(moved)}"]


def render(report: Json, detail: Detail) -> list[str]:
    """What is wrong comes first, so that it is still there when a screen cuts off the rest."""
    procs, cycles = report["procs"], report["cycles"]
    states = Counter(proc["state"] for proc in procs)
    hosts = len({each["host"] for each in (*report["hosts"], *procs)} - {None})
    summary = ", ".join(f"{number:,} {state}" for state, number in states.most_common())
    lines = [f"job {report['job']} on {_count(hosts, 'host')}: {summary}"]
    shown = len(cycles) if detail == Detail.EVERY_RANK else 3
    lines += map(_cycle_line, cycles[:shown])
    if cycles[shown:]:
        lines.append(f"and {_count(len(cycles) - shown, 'more deadlock')}")
    for same in _group(report["hosts"], lambda host: host["state"]):
        if same[0]["state"] != "running":
            names = ", ".join(host["host"] for host in same[:_MAX_LISTED])
            lines.append(
                f"{_count(len(same), 'host')} {same[0]['state']} ({names}): {same[0]['reason']}"
            )
    for store in report["stores"]:
        lines += _store_lines(store)
    groups = _group(procs, lambda proc: _signature(proc, detail))
    if detail != Detail.EVERY_RANK:
        groups.sort(key=lambda same: same[0]["state"] == "running" and not same[0]["breakpoints"])
    lines.append("")
    return lines + [line for same in groups for line in _group_lines(same, detail)]


def fitted(report: Json, most_lines: int, least: Detail = Detail.PROCS) -> list[str]:
    """With as much detail as fits, but no less than `least`."""
    for detail in list(Detail)[Detail.STACKS : least + 1]:
        if len(lines := render(report, detail)) <= most_lines:
            break
    return lines
