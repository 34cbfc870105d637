"""A survey's answers as the document that `ferrule status --json` prints."""

from __future__ import annotations

import os
from collections.abc import Iterable
from time import monotonic
from typing import Any, TypeAlias

from ferrule._commands._jobs import LocalJob
from ferrule._commands._survey import Answers
from ferrule._future import error_of, succeeded
from ferrule._hosts import ProcSummary, is_suspended
from ferrule._messaging import route_to
from ferrule._runtime import interpret_activity, resident_bytes

Json: TypeAlias = dict[str, Any]

_SUSPENDED = "it is suspended, by a signal or a debugger"
_PROC: Json = {"reason": "", "host": None, "pid": None, "restarts": 0, "memory": None}
_PROC |= {"signal": None, "exit_code": None, "actors": [], "unsent": {}, "breakpoints": []}
_ACTOR: Json = {"id": None, "rank": None, "endpoint": None, "seconds": None, "reason": ""}
_ACTOR |= {"stack": [], "waiting": 0, "unanswered": {}, "waits_for": [], "blocked": False}


class Report:
    """One look at a job. Rates and cycles need two, so they come from `compare`."""

    def __init__(self, job: LocalJob, answers: Answers) -> None:
        self._taken_at = monotonic()
        self._sections: dict[str, Json] = {}
        procs = [self._other(job, id, reply) for id, (_, reply) in answers.others.items()]
        hosts = {a.address.host_id: census.host for a, census in answers.censuses()}
        for summary, reply in answers.procs.values():
            if not summary.dismissed:
                procs.append(self._spawned(summary, reply, hosts.get(summary.address.host_id)))
        procs.sort(key=lambda proc: (proc["mesh"] != "client", proc["mesh"], proc["rank"] or 0))
        self.document: Json = {
            "job": job.id,
            "hosts": list(_hosts(answers)),
            "procs": procs,
            "cycles": [],
            "stores": _stores(self._sections.values()),
        }
        self._waits = {
            actor["id"]: {**actor, "proc": {"mesh": proc["mesh"], "rank": proc["rank"]}}
            for proc in procs
            for actor in proc["actors"]
            if actor["blocked"] and actor["waits_for"]
        }

    def _entry(self, id: str, known: Json, account: Json) -> Json:
        self._sections[id] = account.get("sections", {})
        entry = {"id": id, **_PROC, **known}
        entry.update((key, value) for key, value in account.items() if key in (*_PROC, "state"))
        entry["actors"] = [{**_ACTOR, **actor} for actor in entry["actors"]]
        return entry

    def _other(self, job: LocalJob, id: str, reply: Any) -> Json:
        account = interpret_activity(reply)
        known: Json = {"mesh": "client" if id == job.root.id else "process", "rank": None}
        if account.get("is_meshed"):
            known.update(mesh="ranks", rank=account["rank"])
        for local in (each for each in job.processes if each.address.id == id):
            known.update(host=os.uname().nodename, pid=local.pid, memory=resident_bytes(local.pid))
            if account["state"] == "unresponsive" and is_suspended(local.pid):
                account["reason"] = _SUSPENDED
        return self._entry(id, known, account)

    def _spawned(self, proc: ProcSummary, reply: Any, host: str | None) -> Json:
        known = {"mesh": proc.mesh, "rank": proc.rank, "host": host, "pid": proc.pid or None}
        known.update(restarts=proc.address.restarts, memory=proc.memory)
        if (end := proc.exit_info) is None:
            account = interpret_activity(reply)
            if account["state"] == "unresponsive" and proc.suspended:
                account["reason"] = _SUSPENDED
            elif account["state"] == "unresponsive" and proc.pending:
                account.update(state="pending", reason=proc.pending)
        else:
            account = {"state": "failed", "reason": end.reason}
            account.update(signal=end.signal, exit_code=end.exit_code)
        return self._entry(proc.address.id, known, account)

    def needs_second_look(self) -> bool:
        return bool(self.document["stores"] or find_cycles(self._graph(self)))

    def _graph(self, earlier: Report) -> dict[str, list[str]]:
        """The waits of actors that take no message meanwhile, and that lasted since `earlier`.

        Processes answer at different moments, so one look could join waits that never coincided.
        """
        graph = {}
        for id, actor in self._waits.items():
            before = earlier._waits.get(id)
            if before is not None and before["since"] == actor["since"]:
                lasting = {(wait["id"], wait["call"]) for wait in before["waits_for"]}
                graph[id] = [w["id"] for w in actor["waits_for"] if (w["id"], w["call"]) in lasting]
        return graph

    def compare(self, earlier: Report) -> None:
        self.document["cycles"] = [
            [
                {key: self._waits[id][key] for key in ("id", "name", "rank", "endpoint", "proc")}
                for id in ids
            ]
            for ids in find_cycles(self._graph(earlier))
        ]
        seconds = self._taken_at - earlier._taken_at
        for store in self.document["stores"]:
            section = f"store client {store['name']}"
            for key in ("bytes_written", "bytes_read"):
                # Process by process, since the total falls when one of them ends.
                moved = sum(
                    max(0, now[section][key] - then.get(section, {}).get(key, 0))
                    for id, now in self._sections.items()
                    if section in now and (then := earlier._sections.get(id)) is not None
                )
                store[f"{key}_per_second"] = round(moved / seconds)


def public(document: Json) -> Json:
    """Without what only serves to compare two looks."""

    def actor(fields: Json) -> Json:
        waits = [{k: v for k, v in wait.items() if k != "call"} for wait in fields["waits_for"]]
        return {**{k: v for k, v in fields.items() if k != "since"}, "waits_for": waits}

    procs = [{**proc, "actors": list(map(actor, proc["actors"]))} for proc in document["procs"]]
    return {**document, "procs": procs}


def _hosts(answers: Answers) -> Iterable[Json]:
    for member, reply in answers.agents.values():
        if succeeded(reply):
            yield {"host": reply.get().host, "state": "running", "reason": ""}
        else:
            route, error = route_to(member.address.host_id), error_of(reply)
            yield {
                "host": route[0][0] if route else os.uname().nodename,
                "state": "lost" if error else "unresponsive",
                "reason": str(error or "its agent does not answer"),
            }


def _stores(sections: Iterable[Json]) -> list[Json]:
    """A controller reports as "store NAME", and each client as "store client NAME"."""
    every = list(sections)
    stores = []
    for found in (value for each in every for value in each.values() if "volumes" in value):
        clients = [each[key] for each in every if (key := f"store client {found['name']}") in each]
        store = dict(found)
        for key in ("bytes_written", "bytes_read"):
            store.update({key: sum(client[key] for client in clients), f"{key}_per_second": None})
        stores.append(store)
    return stores


def find_cycles(graph: dict[str, list[str]]) -> list[list[str]]:
    """Cycles that share no actor. Each actor waits for the next, and the last for the first."""
    cycles: list[list[str]] = []
    done: set[str] = set()
    for first in graph:
        # The path from `first`, with the edges of each actor that are yet to be followed.
        path = {} if first in done else {first: iter(graph[first])}
        while path:
            last = next(reversed(path))
            target = next(path[last], None)
            if target is None:
                done.add(path.popitem()[0])
            elif target in path:
                ids = list(path)
                cycles.append(ids[ids.index(target) :])
                for _ in cycles[-1]:
                    done.add(path.popitem()[0])
            elif target in graph and target not in done:
                path[target] = iter(graph[target])
    return cycles
