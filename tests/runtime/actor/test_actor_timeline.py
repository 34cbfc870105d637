"""The setting `trace`: one file with every call and transfer of a job."""

import json
from collections import Counter
from itertools import pairwise

import pytest
from actor_kit import LONG

from ferrule._runtime import _trace


def read_trace(path):
    """Its slices, and its arrows as pairs of them. It checks what Perfetto needs of both."""
    document = json.loads(path.read_text())
    events = document["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    slices = [e for e in events if e["ph"] == "X"]
    rows, ends = {}, {}
    for event in slices:
        event["process"] = names[event["pid"], None]
        event["row"] = names[event["pid"], event["tid"]]
        rows.setdefault((event["pid"], event["tid"]), []).append(event)
    for row in rows.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(row))
    starts = {(e["pid"], e["tid"], e["ts"]): e for e in slices}
    for event in (e for e in events if e["ph"] in "sf"):
        ends.setdefault(event["id"], []).append(starts[event["pid"], event["tid"], event["ts"]])
    assert all(caller["ts"] < callee["ts"] for caller, callee in ends.values())
    assert all(text.isprintable() for text in [*names.values(), *(e["name"] for e in slices)])
    return slices, list(ends.values()), document["otherData"]


def test_calls_and_transfers_of_every_process_are_in_one_file(programs, tmp_path):
    source = """
        import asyncio, subprocess
        from ferrule.buffer import RDMABuffer

        class Relay(Actor):
            @concurrent_endpoint
            async def forward(self, workers):
                await asyncio.sleep(0.05)
                return await workers.add.call()

        procs = this_host().spawn_procs({"gpus": 2}, name="gpus")
        workers = procs.spawn("workers", Worker)
        relay = procs.slice(gpus=0).spawn("re\\x1b[31mlay", Relay)
        for call in [relay.forward.call_one(workers) for _ in range(3)]:
            call.get()
        for call in [workers.slice(gpus=0).echo.call_one(n) for n in range(100)]:
            call.get()
        buffer = RDMABuffer(bytearray(4096))
        workers.slice(gpus=1).run.call_one(lambda: buffer.read_into(bytearray(4096)).get()).get()
        workers.fail.call("no").exception()

        def is_flushed():
            command = [sys.executable, "-m", "ferrule", "trace", str(os.getpid()), "-o", "now.json"]
            subprocess.run(command, capture_output=True)
            return os.path.exists("now.json") and open("now.json").read().count("workers.fail") == 3

        until(is_flushed)
        procs.restart(1).get()
        workers.note.broadcast(1)
        os.chdir("/")
    """
    programs.run(source, env={"FERRULE_TRACE": "trace.json"})
    slices, arrows, other = read_trace(tmp_path / "trace.json")
    drawn = Counter((a["process"].partition(" on")[0], b["row"][:16], a["name"]) for a, b in arrows)
    for rank in (0, 1):
        assert drawn["gpus 0", f"workers (rank {rank})", "workers.add"] == 3
        assert drawn["client", f"workers (rank {rank})", "workers.fail"] == 1
        assert drawn["client", f"workers (rank {rank})", "workers.note"] == 1
    assert drawn["client", "workers (rank 0)", "workers.echo"] == 100
    forwards = [b for a, b in arrows if a["name"] == "re\\x1b[31mlay.forward"]
    assert len(forwards) == 3 and all(run["dur"] >= 40_000 for run in forwards)
    [transfer] = [each for each in slices if each["row"] == "transfers"]
    assert transfer["process"].startswith("gpus 1") and transfer["args"]["bytes"] == 4096
    assert sum(each["name"] == "workers.__init__" for each in slices) == 3
    assert other == {"dropped_events": 0} and read_trace(tmp_path / "now.json")[1]


def test_the_oldest_events_give_way(programs, tmp_path):
    source = """
        import ferrule
        ferrule.configure(trace="trace.json", trace_events=400)
        worker = this_host().spawn_procs().spawn("worker", Worker)
        for _ in range(3000):
            worker.add.call_one().get()
        worker.rank.call_one().get()
    """
    _, errors = programs.run(source)
    slices, arrows, other = read_trace(tmp_path / "trace.json")
    assert 300 <= len(slices) <= 400 and arrows[-1][1]["name"] == "worker.rank"
    assert other["dropped_events"] == 6003 - len(slices) and "trace_events" in errors


def test_a_file_that_cannot_be_written_is_refused_at_the_start(programs):
    source = "this_host().spawn_procs()"
    for value, reason in (
        ("missing/trace.json", "a folder that exists"),
        ("1", "name of the file"),
    ):
        assert reason in programs.run(source, env={"FERRULE_TRACE": value}, status=1)[1]


def test_nothing_is_recorded_when_it_is_off(proc, spawn):
    def count():
        from ferrule import _timeline

        return len(_timeline.events)

    assert spawn(proc).run.call_one(count).get(LONG) == count() == 0


@pytest.mark.parametrize("seconds", [-90, 0, 90])
def test_another_hosts_clock_is_measured(proc, monkeypatch, seconds):
    time_ns = _trace.time_ns
    monkeypatch.setattr(_trace, "time_ns", lambda: time_ns() - seconds * 10**9)
    offset = _trace.clock_offset(proc._controls()[0])
    assert round(offset / 1e10) == seconds / 10 and (seconds or offset == 0)
