"""The directory as entries of the journal, and back again.

| Section | Name | Record |
|---|---|---|
| `STORE` | a setting | its value |
| `VOLUMES` | an index | see `Volumes.record` |
| `SESSIONS` | a session's id | `Session.record` |
| `OUTCOMES`, session | a request's number | its error, or `True` |
| `HISTORY`, key | a version's number | `Version.record`. Only the newest `keep` count. |
| | `"label"`, writer | the highest label that this writer has put |
| | `"sharded"` | the number of the last version that was put in shards, and when |
| `DRAFT`, key, label, round | `"draft"` | `Draft.record` |
| | a claim | that shard's writer, and its `Part.record` |
| `ROUNDS`, key | `"rounds"`, or a session's id | `Rounds.records` |

Gets, views and unfinished puts are not recorded, and may still be using any slot of the old
controller's. So a new one never reuses a slot of those segments, and frees each once it is empty.
"""

from __future__ import annotations

from typing import Any

from ferrule.store._controller.directory import Directory
from ferrule.store._controller.journal import (
    DRAFT,
    HISTORY,
    OUTCOMES,
    ROUNDS,
    SESSIONS,
    STORE,
    Entry,
    Sections,
)
from ferrule.store._controller.rounds import Rounds
from ferrule.store._controller.versions import Draft, Part, Session, Version, WriterId


def settings(directory: Directory) -> list[Entry]:
    """What `add_volumes` can change."""
    spills = directory.placement.may_spill
    return [(STORE, "capacity", directory.capacity), (STORE, "may_spill", spills)]


def snapshot(directory: Directory) -> list[Entry]:
    entries = settings(directory)
    for id, session in directory.sessions.items():
        entries.append((SESSIONS, id, session.record()))
        entries += [((OUTCOMES, id), number, it) for number, it in session.outcomes.items()]
    for key, history in directory.histories.items():
        entries += [((HISTORY, key), version.number, version.record()) for version in history.kept]
        if history.labels or history.last_sharded >= 0:
            entries += history.sharding_entries(key)
        for draft in history.drafts.values():
            entries += draft.entries(draft.committed())
    for key, rounds in directory.rounds.items():
        entries += [((ROUNDS, key), *named) for named in rounds.records()]
    return entries


def restore(directory: Directory, sections: Sections) -> None:
    """Fills a directory that has its pools, and nothing else."""
    _Restorer(directory).run(sections)


class _Restorer:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._ended: dict[int, Session] = {}

    def run(self, sections: Sections) -> None:
        directory, settings = self._directory, sections.get(STORE, {})
        directory.capacity = settings.get("capacity", directory.capacity)
        directory.placement.may_spill |= settings.get("may_spill", False)
        for id, record in sections.get(SESSIONS, {}).items():
            session = directory.sessions[id] = Session(id, *record)
            session.outcomes = sections.get((OUTCOMES, id), {})
        for section, records in sections.items():
            if isinstance(section, tuple) and records:
                if section[0] == HISTORY:
                    self._history(section[1], records)
                elif section[0] == DRAFT:
                    self._draft(*section[1:], records=records)
                elif section[0] == ROUNDS:
                    key = section[1]
                    directory.rounds[key] = Rounds.restored(key, records, self._session)

    def _session(self, id: int) -> Session:
        session = self._directory.sessions.get(id) or self._ended.get(id)
        if session is None:
            session = self._ended[id] = Session(id, 0.0, True)
            session.alive = False
        return session

    def _writer(self, number: int) -> WriterId:
        """The reverse of `writer_number`."""
        return number if number >= 0 else self._session(-number)

    def _part(self, record: Any, claim: Any = None, writer_id: WriterId | None = None) -> Part:
        table, nbytes, writer, places = record
        pools, session = self._directory.pools, self._session(writer)
        slots = [pools[volume].adopt(*place, nbytes) for volume, *place in places]
        return Part(slots, table, claim, session if writer_id is None else writer_id, session)

    def _history(self, key: str, records: dict[Any, Any]) -> None:
        history = self._directory.history(key)
        numbers = sorted(name for name in records if isinstance(name, int))
        for number in numbers[-self._directory.keep :]:
            parts, *fields = records[number]
            version = Version(number, [self._part(part) for part in parts])
            version.committed_at, version.layout, version.saved_as, version.damage = fields
            self._directory.has_damage |= bool(version.damage)
            history.kept.append(version)
        history.last_sharded, history.last_sharded_at = records.get("sharded", (-1, 0.0))
        for name, label in records.items():
            if isinstance(name, tuple):
                history.labels[self._writer(name[1])] = label

    def _draft(self, key: str, label: int | None, round: int, *, records: dict[Any, Any]) -> None:
        sharding, began = records.pop("draft")
        draft = Draft(key, label, round, sharding, self._directory.journal)
        draft.began = began
        for claim, (writer, record) in records.items():
            part = self._part(record, claim, self._writer(writer))
            draft.expect(part)
            draft.commit(part)
        if draft.claims:
            self._directory.history(key).drafts[label, round] = draft
