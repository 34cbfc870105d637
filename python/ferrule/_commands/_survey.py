"""Asking every agent and process of a job at once, so that no silent one holds up the others."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from ferrule._future import Future, is_settled, succeeded, time_left
from ferrule._hosts import Census, ProcSummary
from ferrule._messaging import Address, Link, Member, control_of, link_to
from ferrule._runtime import ACTIVITY_TIMEOUT


class Answers:
    """Each future may have failed, or be unanswered."""

    def __init__(self) -> None:
        #: By the agent's node and inbox.
        self.agents: dict[tuple[str, str], tuple[Member, Future[Census]]] = {}
        #: By the id of each process that no agent started.
        self.others: dict[str, tuple[Address, Future[dict[str, Any]]]] = {}
        #: By place: its latest process, and unless that has ended its account.
        self.procs: dict[str, tuple[ProcSummary, Future[dict[str, Any]] | None]] = {}

    def censuses(self) -> list[tuple[Member, Census]]:
        return [(agent, reply.get()) for agent, reply in self.agents.values() if succeeded(reply)]


class Survey:
    def __init__(self, members: Iterable[Member]) -> None:
        self._members = list(members)
        #: The questions that were not answered in time. They are not asked or waited for again.
        self._overdue: dict[tuple[str, str, str], Future[Any]] = {}
        self._arrivals: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._open: dict[tuple[str, str, str], Future[Any]] = {}

    def take(self, accounts: bool = True) -> Answers:
        """Without `accounts`, the procs themselves are not asked."""
        answers, self._arrivals = Answers(), SimpleQueue()
        self._visit(answers, self._members, accounts)
        # Each answer gives the rest more time, so a large job is not taken for a silent one.
        deadline = monotonic() + ACTIVITY_TIMEOUT
        while self._open:
            try:
                self._arrivals.get(timeout=time_left(deadline))()
            except Empty:
                break
            deadline = monotonic() + ACTIVITY_TIMEOUT
        self._overdue.update(self._open)
        self._open = {}
        return answers

    def _ask(self, link: Link, endpoint: str, then: Callable[[Any], object]) -> Future[Any]:
        key, arrivals = (link.address.id, link.inbox, endpoint), self._arrivals
        if (overdue := self._overdue.get(key)) is not None and not is_settled(overdue):
            return overdue
        self._overdue.pop(key, None)
        reply = self._open[key] = link.ask(endpoint)

        def arrived() -> None:
            self._open.pop(key, None)
            if succeeded(reply):
                then(reply.get())

        reply.add_done_callback(lambda _: arrivals.put(arrived))
        return reply

    def _visit(self, answers: Answers, members: Iterable[Member], accounts: bool) -> None:
        def follow(account: dict[str, Any]) -> None:
            self._visit(answers, account.get("members", ()), accounts)

        def count(census: Census) -> None:
            self._visit(answers, census.members, accounts)
            for proc in census.procs:
                place, known = proc.address.place_id, answers.procs.get(proc.address.place_id)
                if known is None or known[0].address.restarts < proc.address.restarts:
                    account = None
                    if accounts and proc.exit_info is None:
                        control = control_of(proc.address, proc.mesh, proc.rank)
                        account = self._ask(control, "inspect", follow)
                    answers.procs[place] = proc, account

        for member in members:
            address = member.address
            if member.agent is None and address.id not in answers.others:
                control = control_of(address, "The process")
                answers.others[address.id] = address, self._ask(control, "inspect", follow)
            elif member.agent is not None and (address.node, member.agent) not in answers.agents:
                agent = link_to(address, member.agent, "The agent")
                answers.agents[address.node, member.agent] = (
                    member,
                    self._ask(agent, "census", count),
                )
