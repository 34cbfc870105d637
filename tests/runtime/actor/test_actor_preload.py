"""Procs that are forked from a template: they are as fresh ones, or else they are fresh ones."""

import os
import random
import signal
import sys
import textwrap

import pytest
from actor_kit import LONG, Worker, is_running, read_proc, until

from ferrule.actor import (
    ActorError,
    ActorStartError,
    SupervisionError,
    setup_torch_elastic_env,
)
from ferrule.alloc import LocalAllocator, ProcessAllocator

AFRESH = "ferrule: started afresh, not forked, because "


@pytest.fixture(scope="module")
def host(subreapers):
    """Of this file's own, since templates outlast their procs."""
    with ProcessAllocator().allocate() as hosts:
        yield hosts


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes the module `warm`, which notes the process that imported it."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(source=""):
        text = "import os, sys\nIMPORTER = os.getpid()\n" + textwrap.dedent(source)
        (tmp_path / "warm.py").write_text(text)
        return ["warm"]

    return write


def evaluate(procs, expression):
    """On each proc. It imports nothing: a name in it is a module that is loaded already."""
    workers = procs.spawn("workers", Worker)
    return list(workers.run.call(lambda: eval(expression, {**sys.modules})).get(LONG).values())


def forked(procs):
    return evaluate(procs, "warm.IMPORTER != os.getpid()")


def template_of(procs):
    [pid] = set(evaluate(procs, "warm.IMPORTER"))
    return pid


def test_a_host_imports_once_for_all_procs_and_later_meshes(host, module):
    preload = module("print('importing'); print('a warning', file=sys.stderr)")
    options = {"preload": preload, "bootstrap": lambda: print("warm" in sys.modules)}
    with host.spawn_procs({"n": 35}, **options) as many, host.spawn_procs(**options) as later:
        assert forked(many) == [True] * 35 and template_of(many) == template_of(later)
        assert len(set(evaluate(many, "os.getpid()"))) == 35
        assert [each.pid for each in later.status().get(LONG)] == evaluate(later, "os.getpid()")
        lines = many.logs(rank=34).get(LONG).splitlines()
        assert sorted(lines) == ["True", "a warning", "importing"]


def surroundings():
    import faulthandler
    import logging
    import resource
    import threading

    def own(name):
        return read_proc("self", name).decode()

    def kind(fd):
        return os.readlink(f"/proc/self/fd/{fd}").partition(":")[0], os.get_inheritable(fd)

    status = dict(line.split(":", 1) for line in own("status").splitlines())
    mark = os.environ["FERRULE_PROC"]
    return {
        "variables": {**os.environ, "FERRULE_PROC": ""},
        "of a child": sorted(os.popen("env").read().replace(mark, "").splitlines()),
        "listed": sorted(own("environ").replace(mark, "").rstrip("\0").split("\0")),
        "titles": (own("comm"), own("cmdline").rstrip("\0"), sys.argv, sys.orig_argv),
        "folders": (os.getcwd(), sys.path),
        "descriptors": [kind(fd) for fd in range(5)],
        "streams": [(s.seekable(), s.encoding, s.write_through) for s in (sys.stdout, sys.stderr)],
        "signals": [status[key] for key in ("SigBlk", "SigIgn", "SigCgt", "SigPnd")],
        "handlers": [str(signal.getsignal(number)).partition(" at ")[0] for number in range(1, 32)],
        "limits": (status["Cpus_allowed"], resource.getrlimit(resource.RLIMIT_NOFILE)),
        "family": (os.getppid(), os.getpgrp() == os.getpid(), os.getsid(0)),
        "main thread": threading.main_thread().native_id == os.getpid(),
        "hooks": (sys.breakpointhook.__name__, faulthandler.is_enabled(), logging.root.level),
        "importers": [type(finder).__name__ for finder in sys.meta_path],
        "patched": (type(os.environ).__name__, hasattr(random.seed, "__wrapped__")),
    }


def pipes_and_sockets(pid):
    links = [os.path.realpath(f"/proc/{pid}/fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd")]
    return {os.path.basename(link) for link in links if "pipe:" in link or "socket:" in link}


def test_a_forked_proc_is_like_a_fresh_one(host, module, tmp_path, monkeypatch):
    preload = module("""
        import signal
        OWN = {name: value for name, value in os.environ.items() if name.startswith("WARM_")}
        os.environ["SET_BY_IMPORT"] = "yes"
        sys.path.append("/added/by/import")
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    """)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    own = [{"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": "1,2,3"}, {"RANK": "2"}]
    options = {"name": "twins", "env": lambda point: {"OMP_NUM_THREADS": "1", **own[point.rank]}}
    with (
        host.spawn_procs({"n": 3}, preload=preload, **options) as forks,
        host.spawn_procs({"n": 3}, lambda: __import__("warm"), **options) as fresh,
    ):
        seen, expected = (
            list(procs.spawn("workers", Worker).run.call(surroundings).get(LONG).values())
            for procs in (forks, fresh)
        )
        assert seen == expected
        assert forked(forks) == [True] * 3
        held = [*map(pipes_and_sockets, [template_of(forks), *evaluate(forks, "os.getpid()")])]
        assert len(set.union(*held)) == sum(map(len, held))


GENERATORS = {
    "random": ("import random", "random.seed(7)", "random.random()"),
    "numpy": ("import numpy.random", "numpy.random.seed(7)", "numpy.random.rand()"),
    "torch": ("import torch", "torch.manual_seed(7)", "torch.rand(1, dtype=float).item()"),
}


@pytest.mark.parametrize("name", ["random", "numpy"])
def test_a_generator_gets_a_new_seed_unless_the_import_gave_it_one(host, module, name):
    pytest.importorskip(name)
    load, seed, draw = GENERATORS[name]
    with host.spawn_procs({"n": 2}, preload=module(load)) as procs:
        assert len(set(evaluate(procs, draw))) == 2 and forked(procs) == [True, True]
    with (
        host.spawn_procs({"n": 2}, preload=module(f"{load}; {seed}")) as procs,
        host.spawn_procs(bootstrap=lambda: __import__("warm")) as fresh,
    ):
        assert evaluate(procs, draw) == evaluate(fresh, draw) * 2 and forked(procs) == [True, True]


@pytest.mark.parametrize(
    ("name", "get", "put"),
    [("random", "getstate", "setstate"), ("numpy.random", "get_state", "set_state")],
)
def test_a_generator_that_is_seeded_and_put_back_gets_a_new_seed(host, module, name, get, put):
    pytest.importorskip(name)
    source = f"import {name} as r; state = r.{get}(); r.seed(0); r.random(); r.{put}(state)"
    with host.spawn_procs({"n": 2}, preload=module(source)) as procs:
        assert len(set(evaluate(procs, "warm.r.random()"))) == 2 and forked(procs) == [True, True]


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize("generator", ["torch.default_generator", "torch.Generator()"])
def test_a_seed_that_torch_chose_is_not_shared(host, module, generator):
    preload = module(f"import torch; own = {generator}; own.seed()")
    with host.spawn_procs({"n": 2}, preload=preload) as procs:
        assert len(set(evaluate(procs, "warm.own.initial_seed()"))) == 2
        assert "an unseeded torch generator" in procs.logs().get(LONG)


def test_a_modules_own_generators_and_keys_are_renewed_too(host, module):
    preload = module("""
        import copy, multiprocessing, random
        unseeded, seeded = random.Random(), random.Random(7)
        copied = copy.deepcopy(seeded)
    """)
    draws = "warm.unseeded.random(), warm.seeded.random(), warm.copied.random()"
    with host.spawn_procs({"n": 2}, preload=preload) as procs:
        one, other = evaluate(procs, f"{draws}, bytes(multiprocessing.current_process().authkey)")
        assert [a == b for a, b in zip(one, other, strict=True)] == [False, True, True, False]
        assert one[1] == random.Random(7).random() and forked(procs) == [True, True]


@pytest.mark.torch
@pytest.mark.slow
def test_torch_has_its_own_seed_and_working_threads_in_each_fork(host, module):
    def env(point):
        return {"OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": str(point.rank), "RANK": "0"}

    load, _, draw = GENERATORS["torch"]
    work = "torch.get_num_threads(), (torch.ones(300, 300) @ torch.ones(300, 300)).sum().item()"
    with (
        host.spawn_procs({"n": 2}, preload=module(load), env=env) as procs,
        host.spawn_procs(bootstrap=lambda: __import__("torch"), env=env) as fresh,
    ):
        assert forked(procs) == [True, True], procs.logs().get(LONG)
        assert len(set(evaluate(procs, draw))) == 2
        assert evaluate(procs, work) == evaluate(fresh, work) * 2


@pytest.mark.torch
@pytest.mark.slow
def test_torch_keeps_the_seed_that_the_import_gave_it(host, module, torch):
    load, seed, draw = GENERATORS["torch"]
    first = torch.rand(1, dtype=float, generator=torch.Generator().manual_seed(7)).item()
    with host.spawn_procs({"n": 2}, preload=module(f"{load}; {seed}")) as procs:
        assert evaluate(procs, draw) == [first, first] and forked(procs) == [True, True]


@pytest.mark.parametrize(
    ("source", "why"),
    [
        (
            "import threading as t; t.Thread(None, t.Event().wait, 'poll', daemon=True).start()",
            "the import starts the thread 'poll'",
        ),
        ("import faulthandler as f; f.dump_traceback_later(1e6)", "starts a native thread"),
        ("log = open(__file__)", "warm.py open"),
        ("os.dup2(2, 1)", "replaces descriptor 1"),
        ("import mmap; counter = mmap.mmap(-1, 8)", "as shared memory"),
        ("os.posix_spawnp('sleep', ['sleep', '1000'], os.environ)", "starts a process"),
        ("import signal; signal.alarm(1000)", "sets an alarm"),
        ("import tempfile; folder = tempfile.TemporaryDirectory()", "a temporary folder"),
        ("import random; salt = random.random()", "draws from random with no seed"),
        ("import numpy; salt = numpy.random.rand()", "draws from numpy.random"),
        ("import numpy; own = numpy.random.default_rng()", "an unseeded numpy generator"),
        ("import numpy; numpy.random.seed()", "an unseeded numpy generator"),
        ("import numpy; own = numpy.random.SeedSequence()", "an unseeded numpy generator"),
        ("import copy, random; own = copy.copy(random.Random())", "copies an unseeded generator"),
        ("import ferrule.actor; ferrule.actor.this_proc()", "the import uses actors"),
        ("if 'template' in os.environ['FERRULE_PROC']: os._exit(3)", "exited with status 3"),
    ],
    ids=lambda text: text[-20:],
)
def test_an_import_that_cannot_be_shared_is_made_afresh_and_that_is_said(host, module, source, why):
    if "numpy" in source:
        pytest.importorskip("numpy")
    with host.spawn_procs(preload=module(source)) as proc:
        assert forked(proc) == [False]
        [notice] = [line for line in proc.logs().get(LONG).splitlines() if AFRESH in line]
        assert why in notice


@pytest.mark.parametrize("source", ["os.getenv('RANK')", "dict(os.environ)"])
def test_a_variable_that_the_import_reads_is_never_another_ranks(host, module, source):
    preload = module(f"SEEN = {source}")
    options = {"env": lambda point: {"RANK": "001"[point.rank]}}
    with host.spawn_procs({"n": 3}, preload=preload, **options) as procs:
        seen = evaluate(procs, "warm.SEEN")
        assert [each["RANK"] if isinstance(each, dict) else each for each in seen] == list("001")
        assert forked(procs) == [True, True, False]
        assert f"{AFRESH}the import uses RANK" in procs.logs(rank=2).get(LONG)


def test_ranks_share_a_template_only_if_their_other_variables_agree(host, module):
    options = {"env": lambda point: {"OMP_NUM_THREADS": "11223"[point.rank]}}
    with host.spawn_procs({"n": 5}, preload=module(), **options) as procs:
        a, b, c, d, _ = evaluate(procs, "warm.IMPORTER")
        assert a == b != c == d and forked(procs) == [True] * 4 + [False]
        assert b"OMP_NUM_THREADS=2\0" in read_proc(c, "environ")
        assert "has the same OMP_NUM_THREADS" in procs.logs(rank=4).get(LONG)


def test_a_module_that_was_edited_is_imported_again(host, module):
    with host.spawn_procs(preload=module("VERSION = 1")) as first:
        old = template_of(first)
        with host.spawn_procs(preload=module("VERSION = 22")) as second:
            assert evaluate(second, "warm.VERSION") == [22] and forked(second) == [True]
        assert not is_running(old) and evaluate(first, "warm.VERSION") == [1]


def test_a_death_is_reported_and_a_restart_forks_again_even_without_the_template(
    host, module, faults
):
    with host.spawn_procs({"n": 2}, preload=module(), max_restarts=1) as procs:
        setup_torch_elastic_env(procs)
        worker, template = procs.spawn("worker", Worker).slice(n=1), template_of(procs)
        daemon = int(worker.run.call_one(_start_daemon).get(LONG))
        with pytest.raises(SupervisionError, match="exited with status 5"):
            worker.run.call_one(os._exit, 5).get(LONG)
        assert faults.get(timeout=LONG).rank == 1
        assert worker.run.call_one(os.getenv, "RANK").get(LONG) == "1"
        assert template_of(procs) == template and not is_running(daemon)

        os.kill(template, signal.SIGKILL)
        until(lambda: not os.path.exists(f"/proc/{template}"))
        procs.restart(0).get(LONG)
        importers = evaluate(procs, "warm.IMPORTER")
        assert importers[0] != template == importers[1] and forked(procs) == [True, True]


def _start_daemon():
    return os.popen("setsid env -i sleep 1000 >/dev/null 2>&1 & echo $!").read()


def test_procs_that_wait_for_a_stuck_import_say_so_and_can_be_stopped(host, module, tmp_path):
    preload = module(f"""
        os.symlink(str(IMPORTER), "{tmp_path}/importer")
        __import__("time").sleep(1000)
    """)
    procs = host.spawn_procs({"n": 2}, preload=preload)
    until((tmp_path / "importer").is_symlink)
    template = int(os.readlink(tmp_path / "importer"))
    with host.spawn_procs(preload=[]) as other:
        assert evaluate(other, "1 + 1") == [2]
    status = procs.status().get(LONG)[1]
    assert (status.state, status.pid) == ("pending", None)
    assert status.reason == f"it waits for its template (pid {template}) to import warm"
    procs.stop(timeout=0).get(LONG)
    assert [each.state for each in procs.status().get(LONG)] == ["stopped"] * 2
    until(lambda: not is_running(template))


def test_a_template_ends_with_its_job_and_with_its_agent(programs, subreapers):
    (programs.folder / "stuck.py").write_text(
        "import os, time; os.kill(os.getppid(), 9); time.sleep(1000)"
    )
    assert programs.run("this_host().spawn_procs(preload=['json']).initialized.get()") == ("", "")
    client = programs.start("this_host().spawn_procs(preload=['stuck']).initialized.exception()")
    client.communicate(timeout=LONG)
    until(lambda: not programs.alive())


def test_a_forked_proc_serves_buffers_and_has_children(host, threads_after_fork):
    def offer():
        from ferrule.buffer import RDMABuffer

        os.offered = RDMABuffer(bytearray(b"weights"))
        return os.offered

    def read(handle):
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context

        handle.read_into(target := bytearray(7)).get(LONG)
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(bytes, target).result(LONG)

    with host.spawn_procs({"n": 2}, preload=["ferrule.buffer", "ferrule.store"]) as procs:
        workers = procs.spawn("workers", Worker)
        handle = workers.slice(n=0).run.call_one(offer).get(LONG)
        assert workers.slice(n=1).run.call_one(read, handle).get(LONG) == b"weights"
        assert procs.logs().get(LONG) == ""


def test_a_module_that_cannot_be_imported_fails_the_procs_start(host, module):
    with host.spawn_procs(preload=[*module("raise KeyError('slow')"), "tocrh"]) as proc:
        with pytest.raises(ActorError, match=r"preload names 'tocrh', and .* has no such module"):
            proc.initialized.get(LONG)
        with pytest.raises(ActorStartError, match="tocrh"):
            proc.spawn("worker", Worker).add.call_one().get(LONG)
    with host.spawn_procs(preload=["warm"]) as proc, pytest.raises(ActorError, match=r"warm\.py"):
        proc.initialized.get(LONG)


@pytest.mark.parametrize(
    ("preload", "error", "words"),
    [
        ("torch", TypeError, "a list of module names"),
        (True, TypeError, "a list of module names"),
        ([os], TypeError, "takes names"),
        (["flash-attn"], ValueError, "'flash-attn', which is no module's name"),
        ([".relative"], ValueError, "no module's name"),
        (["__main__"], ValueError, "do not run the script"),
    ],
)
def test_what_is_no_list_of_names_is_refused_at_once(host, preload, error, words):
    with pytest.raises(error, match=words):
        host.spawn_procs(preload=preload)


def test_procs_that_are_threads_just_import(module):
    with LocalAllocator().allocate() as hosts:
        assert forked(hosts.spawn_procs(preload=module())) == [False]
    del sys.modules["warm"]
