"""Any history of puts, deletes, repairs and deaths: the journal gives back the same directory."""

import itertools
import pickle
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.store import StoreError
from ferrule.store._controller import recovery
from ferrule.store._controller.directory import Directory
from ferrule.store._controller.intake import Intake
from ferrule.store._controller.journal import SESSIONS, replay
from ferrule.store._controller.repair import Repairer
from ferrule.store._controller.versions import Session
from ferrule.store._controller.waitlist import NotYet
from ferrule.store._errors import PutAgainError
from ferrule.store._protocol import Claim, Offer, PutItem, Sharding

RANKS = 2


class Rig:
    """A controller without its actor. A part's table, and its memory, hold its writer's step."""

    def __init__(self):
        self.ids, self.memory, self.journal, self.dead = itertools.count(1), {}, [], set()
        self.journal = [
            (SESSIONS, n + 1, Session(0, 0.0, True, "a", "proc").record()) for n in range(RANKS)
        ]
        #: By rank: its put that is under way. By rank and key: its puts that have succeeded.
        self.open, self.steps = {}, Counter()
        self.start()

    def start(self):
        first = next(self.ids) << 20
        self.directory = Directory([(host, "") for host in "aabc"], None, 2, 2, first)
        for index in self.dead:
            self.directory.pools[index].lose()
        recovery.restore(self.directory, replay(self.journal))
        self.intake, self.repairer = Intake(self.directory), Repairer(self.directory)
        self.journal = []
        self.write(recovery.snapshot(self.directory))
        self.repairer.check_everything()

    def write(self, entries):
        self.journal += pickle.loads(pickle.dumps(entries))
        self.directory.journal.clear()

    def make_segments(self):
        for segment in self.directory.ledger.segments.values():
            segment.ready = True

    def reserve(self, rank, key, ticket):
        step = self.steps[rank, key] + 1
        sharded, label = key != "whole", step if key == "labelled" else None
        offer = Offer(64, b"%d" % step, Claim(1, (rank,), 1) if sharded else None)
        item = PutItem(
            key, label, Sharding(b"", {1: RANKS}, rank, RANKS) if sharded else None, [offer]
        )
        try:
            reserved = self.intake.reserve(
                self.directory.sessions[rank + 1], ticket, rank, [item], 60
            )
        except NotYet as wait:
            self.make_segments()
            reserved = wait.retry()
        self.open[rank] = key, ticket, offer.table, reserved.locations[0][0]

    def advance(self, rank, key):
        """Begins a put, or finishes the one that is under way."""
        if rank not in self.open:
            return self.reserve(rank, key, next(self.ids))
        key, ticket, content, location = self.open.pop(rank)
        for copy in location.every_copy() if location else ():
            self.memory[copy.segment, copy.offset] = content
        try:
            self.intake.commit(self.directory.sessions[rank + 1], ticket, rank)
            self.steps[rank, key] += 1
        except PutAgainError:
            self.reserve(rank, key, ticket)

    def repair(self):
        self.repairer.plan()
        self.make_segments()
        for repair in self.repairer.take_ready():
            for old, new, _ in repair.copies():
                self.memory[new.segment, new.offset] = self.memory[old.segment, old.offset]
            self.repairer.finish(repair, True)

    def lose(self, index):
        self.dead.add(index)
        self.directory.pools[index].lose()
        self.directory.placement.forget_choices()
        self.repairer.check_everything()

    def parts(self):
        """By key, and by version or draft: each committed part's content, wherever it lies."""
        found = {}
        for key, history in self.directory.histories.items():
            groups = {version.number: version.parts for version in history.kept}
            groups |= {name: draft.committed() for name, draft in history.drafts.items()}
            for name, parts in groups.items():
                assert len({part.table for part in parts}) <= 1, "two steps were joined"
                for part in parts:
                    places = sorted(slot.place[1::2] for slot in part.living_slots())
                    assert all(self.memory[place] == part.table for place in places)
                    found.setdefault((key, name), []).append(places)
        return {name: sorted(parts) for name, parts in found.items()}


EVENTS = ["advance"] * 10 + ["restart"] * 2 + ["repair", "lose", "delete", "give up"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(EVENTS), st.integers(0, 11)), min_size=30, max_size=60))
def test_a_new_controller_has_the_same_parts_and_joins_no_two_steps(events):
    rig, gave_up = Rig(), False
    for event, number in events:
        rank, key = number % RANKS, ("whole", "labelled", "counted")[number % 3]
        try:
            if event == "advance":
                rig.advance(rank, key)
            elif event == "restart":
                before = rig.parts()
                rig.start()
                assert rig.parts() == before
            elif event == "repair":
                rig.repair()
            elif event == "lose" and not rig.dead:
                rig.lose(number % 4)
            elif event == "delete":
                rig.directory.delete(rig.directory.sessions[1], [key], False)
            elif event == "give up" and rank in rig.open:
                # The program goes on to its next step, so its later shards belong to no round.
                key, ticket, _, _ = rig.open.pop(rank)
                rig.steps[rank, key] += 1
                gave_up = True
                rig.intake.abort(rig.directory.sessions[rank + 1], ticket)
        except StoreError:
            assert gave_up
        rig.write(rig.directory.journal)
        rig.parts()
    for _ in range(3):
        rig.repair()
    assert rig.directory.stats()["degraded"] == []
