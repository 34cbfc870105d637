"""The state actor: output, logging and status."""

import gc
import logging
import os
import sys

import pytest
from actor_kit import LONG, Worker, until
from hypothesis import given
from hypothesis import strategies as st

from ferrule._hosts._thread_agent import _ThreadAgent
from ferrule._hosts.logs._lines import MAX_LINE, Lines
from ferrule.actor import SupervisionError, current_rank
from ferrule.alloc import Allocator, LocalAllocator, ProcessAllocator


class Terminal:
    def __init__(self, capsys):
        self._capsys, self.out, self.err = capsys, "", ""

    def read(self):
        # Not readouterr(), which loses what another thread writes while it empties the buffer.
        self.out, self.err = sys.stdout.getvalue(), sys.stderr.getvalue()
        return self


@pytest.fixture
def terminal(capsys):
    return Terminal(capsys)


@pytest.fixture(params=["process", "local"])
def any_host(request, host):
    if request.param == "process":
        yield host
    else:
        with LocalAllocator().allocate() as hosts:
            yield hosts


def test_output_has_its_rank_and_is_shown_before_stop_returns(any_host, terminal):
    class Talker(Worker):
        def __cleanup__(self, exc):
            print("bye", current_rank().rank, end="")

    procs = any_host.spawn_procs({"n": 2}, name="talk")
    talkers = procs.spawn("talkers", Talker)
    talkers.run.broadcast(lambda: (print("one\ntwo"), print("oh", file=sys.stderr)))
    procs.stop().get(LONG)
    terminal.read()
    for rank in range(2):
        lines = [line for line in terminal.out.splitlines() if line.startswith(f"[talk {rank}] ")]
        assert [line[9:] for line in lines] == ["one", "two", f"bye {rank}"]
        assert f"[talk {rank}] oh\n" in terminal.err
    assert procs.logs(rank=1, tail=1).get(LONG) == "bye 1\n"
    assert procs.logs(tail=1).get(LONG) == "[talk 0] bye 0\n[talk 1] bye 1\n"
    assert procs.logs(tail=0).get(LONG) == ""
    assert [p.state for p in procs.status().get(LONG)] == ["stopped"] * 2


def test_output_is_flushed_before_the_client_exits(programs):
    out, err = programs.run("""
        import ferrule
        ferrule.configure(stop_timeout=LONG)
        workers = this_host().spawn_procs({"n": 2}).spawn("workers", Worker)
        workers.run.broadcast(print, "x\\n" * 999 + "end")
    """)
    assert (out.count("] x\n"), out.count("] end\n"), err) == (1998, 2, "")


def test_eight_ranks_print_10000_lines_each_and_one_aborts(host, terminal):
    def chatter():
        import resource

        for number in range(10_000):
            sys.stdout.write(f"{number}\n")
        if current_rank().rank == 5:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()

    with host.spawn_procs({"n": 8}, name="p") as procs:
        errors = []
        for future in procs.spawn("workers", Worker).run.stream(chatter):
            try:
                future.get(LONG)
            except SupervisionError as error:
                errors.append(error)
    assert [(error.rank, error.signal) for error in errors] == [(5, 6)]
    assert "9999" in errors[0].output
    shown = {f"[p {rank}": [] for rank in range(8)}
    for line in terminal.read().out.splitlines():
        start, _, text = line.partition("] ")
        shown[start].append(text)
    assert list(shown.values()) == [list(map(str, range(10_000)))] * 8


def test_odd_output_is_shown_while_the_call_runs(host, terminal, latch):
    def write(latch):
        import ctypes

        ctypes.CDLL(None).puts(b"from C")
        os.write(1, b"not \xff\xfe UTF-8\n")
        os.system("echo from a child")
        print("\x1b]0;title\x07\x1b[2J\x1b[31mred\x1b[0m")
        print("no newline", end="")
        for percent in (10, 55):
            print(f"\r{percent}%", end="", file=sys.stderr)
        until(latch.exists)

    with host.spawn_procs(name="p") as proc:
        running = proc.spawn("worker", Worker).run.call_one(write, latch)
        until(lambda: "no newline" in terminal.read().out and "55%" in terminal.err)
        assert not running.done()
        latch.touch()
    assert terminal.out.splitlines()[:4] == [
        "[p 0] from C",
        r"[p 0] not \xff\xfe UTF-8",
        "[p 0] from a child",
        "[p 0] \\x1b]0;title\\x07\x1b[31mred\x1b[0m",
    ]


def test_logging_folding_silence_and_the_bounded_tail(host, terminal, configure):
    def log(text):
        logging.getLogger("train").debug("debug %s", text)
        logging.getLogger("train").info("info %s", text)

    configure(log_tail=5)
    with host.spawn_procs({"n": 3}, name="p") as procs:
        workers = procs.spawn("workers", Worker)
        workers.run.call(log, "first").get(LONG)
        procs.logging_option(level=logging.DEBUG).get(LONG)
        workers.run.call(log, "second").get(LONG)

        procs.logging_option(stream_to_client=False).get(LONG)
        workers.run.call(print, "\n".join(f"quiet {n}" for n in range(50))).get(LONG)
        assert procs.logs(rank=2).get(LONG).split("\n") == [
            *(f"quiet {n}" for n in range(45, 50)),
            "",
        ]

        procs.logging_option(aggregate_window_sec=10 * LONG).get(LONG)
        workers.run.call(lambda: print(f"same\nrank {current_rank().rank}")).get(LONG)
    terminal.read()
    assert sorted(terminal.out.splitlines()) == [
        "[p 0-2] same",
        *(f"[p {rank}] rank {rank}" for rank in range(3)),
    ]
    assert [line for line in terminal.err.splitlines() if line.startswith("[p 1]")] == [
        "[p 1] INFO:train:info first",
        "[p 1] DEBUG:train:debug second",
        "[p 1] INFO:train:info second",
    ]


def test_folded_lines_appear_when_their_window_ends(procs, spawn, terminal):
    procs.logging_option(aggregate_window_sec=0.05).get(LONG)
    try:
        spawn(procs).run.call(print, "soon").get(LONG)
        until(lambda: "] soon\n" in terminal.read().out)
    finally:
        procs.logging_option().get(LONG)


@given(st.lists(st.sampled_from([b"a", b"\n", b"\r", "é".encode(), b"\xff", b"\x1b"])), st.data())
def test_lines_do_not_depend_on_how_the_bytes_were_cut(pieces, data):
    whole = b"".join(pieces)
    cut, lines = data.draw(st.integers(0, len(whole))), Lines()
    in_parts = lines.feed(whole[:cut]) + lines.feed(whole[cut:], final=True)
    assert in_parts == Lines().feed(whole, final=True)
    assert all(line.isprintable() for line in in_parts)


def test_output_without_newlines_takes_bounded_memory():
    lines = Lines()
    got = [line for _ in range(50) for line in lines.feed(b"x" * 5000)]
    assert max(map(len, [*got, lines.unfinished])) <= MAX_LINE
    assert sum(map(len, got)) + len(lines.unfinished) == 250_000


@pytest.mark.parametrize("base", [LocalAllocator, ProcessAllocator])
def test_each_allocator_starts_its_own_state_actor_before_any_proc(base):
    started = []

    class Watched(base):
        def start_state_actor(self, agents):
            started.append(super().start_state_actor(agents))
            return started[-1]

    assert issubclass(base, Allocator)
    with Watched().allocate() as hosts:
        ((address, _),) = started
        hosts.initialized.get(LONG)
        from ferrule.actor import this_proc

        assert (address.id == this_proc().id) == (base is LocalAllocator)
        proc = hosts.spawn_procs()
        pid = proc.spawn("worker", Worker).pid.call_one().get(LONG)
        assert (pid == os.getpid()) == (base is LocalAllocator)
        (status,) = proc.status().get(LONG)
        assert (status.state, status.pid, status.host) == ("running", pid, os.uname().nodename)
        assert [actor.name for actor in status.actors] == ["worker"]


def test_ended_procs_are_kept_for_as_many_as_ran_at_once(monkeypatch):
    monkeypatch.setattr("ferrule._hosts.logs._retention.AT_LEAST", 2)
    with LocalAllocator().allocate() as hosts:

        def run(count):
            with hosts.spawn_procs({"n": count}) as procs:
                procs.logging_option(stream_to_client=False).get(LONG)
                procs.spawn("workers", Worker).run.call(print, "bye").get(LONG)
            return procs

        def kept(meshes):
            return [procs.logs().get(LONG).count("bye") for procs in meshes]

        assert kept([run(1) for _ in range(4)]) == [0, 0, 1, 1]
        assert kept([run(5), run(1)]) == [4, 1]
        inbox = hosts._members[0].inbox
        [agent] = [a for a in gc.get_objects() if type(a) is _ThreadAgent and a.inbox == inbox]
        assert len(agent.records) == 5

        with hosts.spawn_procs() as owner:
            owner.spawn("owner", Worker).run.call_one(
                lambda: hosts.spawn_procs().initialized.get(LONG)
            ).get(LONG)
            assert len(agent._owners) == 1
        until(lambda: not agent._owners)


def test_a_new_window_does_not_wait_for_the_old_one(programs):
    out, _ = programs.run("""
        procs = this_host().spawn_procs()
        worker = procs.spawn("worker", Worker)
        for window, line in (LONG * 9, "first"), (0.1, "second"):
            procs.logging_option(aggregate_window_sec=window).get()
            worker.run.call_one(print, line).get()
        sys.stdout = open("shown", "w")
        worker.run.call_one(print, "third").get()
        until(lambda: "third" in open("shown").read())
    """)
    assert "first" in out + (programs.folder / "shown").read_text()
