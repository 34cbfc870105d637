"""Actors that start together, and where and with what they start."""

import os
import random
import signal
import threading

import pytest
from actor_kit import LONG, Worker

from ferrule.actor import (
    Actor,
    ActorError,
    ActorMesh,
    ActorStartError,
    SPMDActor,
    context,
    default_bootstrap_cmd,
    endpoint,
    this_proc,
)
from ferrule.alloc import LocalAllocator

ACTOR = """
from ferrule.actor import Actor, endpoint
{at_top}
class A(Actor):
    def __init__(self, argument=None):
        {in_init}
    @endpoint
    def ping(self):
        return 1
"""
REAL = [
    "from ferrule.store import get",
    "import ferrule.buffer",
    "import asyncio.subprocess",
    "from concurrent.futures import process",
    "import multiprocessing.pool",
    "import email.mime.multipart",
    "import importlib; importlib.import_module('tangle.left')",
    "from tangle.right import VALUE",
    "from tangle import VALUE",
]


@pytest.fixture
def tangle(tmp_path):
    """A package that, like torch, imports its own modules while it loads, and takes its time."""
    (tmp_path / "tangle").mkdir()
    top = "import time; time.sleep(0.1)\nfrom tangle.left import VALUE\nimport tangle.right\n"
    (tmp_path / "tangle/__init__.py").write_text(top + "LAST = tangle.right.VALUE\n")
    (tmp_path / "tangle/left.py").write_text("import time; time.sleep(0.02); VALUE = 1\n")
    (tmp_path / "tangle/right.py").write_text("from tangle.left import VALUE\n")


def start_in_random_orders(programs, imports, rounds):
    generator = random.Random(0)
    for number, line in enumerate(imports):
        at_top, in_init = (line, "pass") if generator.random() < 0.5 else ("", line)
        source = ACTOR.format(at_top=at_top, in_init=in_init)
        (programs.folder / f"module{number}.py").write_text(source)
    orders = [generator.sample(range(len(imports)), len(imports)) for _ in range(rounds)]
    source = f"""
        for order in {orders}:
            classes = [__import__(f"module{{number}}").A for number in order]
            with this_host().spawn_procs() as procs:
                meshes = [procs.spawn("a", cls, classes[0]) for cls in classes]
                print(sum(mesh.ping.call_one().get() for mesh in meshes))
    """
    # Python's own exit with torch loaded can outlast the default on a loaded machine.
    out, err = programs.run(source, env={"FERRULE_STOP_TIMEOUT": str(LONG)})
    assert (out, err) == (f"{len(imports)}\n" * rounds, "")


def test_actors_start_together_in_any_order_whatever_they_import(programs, tangle):
    start_in_random_orders(programs, REAL, rounds=4)


@pytest.mark.torch
@pytest.mark.slow
def test_actors_that_import_parts_of_torch_start_together(programs):
    imports = ["from torch.utils.data import DataLoader", "import torch.nn.functional"]
    start_in_random_orders(programs, [*imports, "import torch.distributed.checkpoint"], rounds=1)


def test_constructors_of_one_proc_can_wait_for_each_other(host):
    class Meeting(Actor):
        def __init__(self):
            vars(os).setdefault("barrier", threading.Barrier(2)).wait(LONG)

    with host.spawn_procs() as proc:
        meshes = [proc.spawn(name, Meeting) for name in "ab"]
        assert [mesh.initialized.get(LONG) for mesh in meshes] == [None, None]


def test_a_bootstrap_can_call_an_actor_that_it_spawned(host):
    def bootstrap():
        os.environ["SUM"] = str(this_proc().spawn("helper", Worker, 1).add.call_one(2).get())

    with host.spawn_procs(bootstrap=bootstrap) as proc:
        assert proc.spawn("worker", Worker).run.call_one(os.getenv, "SUM").get(LONG) == "3"


def at_start(name):
    with open("/proc/self/environ") as file:
        return dict(pair.partition("=")[::2] for pair in file.read().split("\0")).get(name)


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"env": {"ROLE": "x"}}, ["x", "x"]),
        ({"env": lambda point: {"ROLE": str(point["gpus"])}}, ["0", "1"]),
        ({"bootstrap_command": default_bootstrap_cmd().with_env({"ROLE": "y"})}, ["y", "y"]),
        (
            {
                "bootstrap_command": lambda p: default_bootstrap_cmd().with_env(
                    {"ROLE": "z" * p.rank}
                )
            },
            ["", "z"],
        ),
    ],
)
def test_a_mesh_has_its_own_environment_from_the_start(host, options, seen):
    with host.spawn_procs({"gpus": 2}, **options) as procs:
        assert procs.spawn("w", Worker).run.call(at_start, "ROLE").get(LONG).values() == seen
    assert "ROLE" not in os.environ


def test_a_bad_environment_is_refused(host):
    for env, error in ({"A": 1}, TypeError), (["A"], TypeError), ({"A=B": ""}, ValueError):
        with pytest.raises(error):
            host.spawn_procs(env=env)
    with pytest.raises(TypeError, match="default_bootstrap_cmd"):
        host.spawn_procs(bootstrap_command="python")
    with LocalAllocator().allocate() as hosts, pytest.raises(ValueError, match="threads"):
        hosts.spawn_procs(env={"A": "1"})


class OnMain(Worker):
    run_on_main_thread = True

    def __init__(self):
        super().__init__()
        signal.signal(signal.SIGUSR1, lambda *_: self.seen.append("signal"))

    def __cleanup__(self, exc):
        print("cleaned up on", threading.current_thread().name)


class AsyncOnMain(OnMain):
    @endpoint
    async def nothing(self):
        pass


@pytest.mark.parametrize("cls", [OnMain, AsyncOnMain])
def test_an_actor_can_have_the_main_thread(host, faults, cls):
    with host.spawn_procs() as proc:
        first = proc.spawn("first", cls)
        first.run.call_one(signal.raise_signal, signal.SIGUSR1).get(LONG)
        assert first.notes.call_one().get(LONG) == ["signal"]
        with pytest.raises(ActorStartError, match="first has this proc's main thread"):
            proc.spawn("second", cls).initialized.get(LONG)
        first.stop().get(LONG)
        assert proc.spawn("third", cls).add.call_one().get(LONG) == 1
    assert proc.logs().get(LONG).count("cleaned up on MainThread") == 2
    with pytest.raises(ActorStartError, match="only a process from spawn_procs"):
        this_proc().spawn("here", cls).initialized.get(LONG)


def test_an_actor_knows_its_name_its_creator_and_its_procs(procs, proc, spawn):
    def facts():
        me = context().actor_instance
        ids = [me.proc_mesh.flatten("n").slice(n=n).id for n in range(4)]
        return me.actor_id.actor_name, me.creator.name, me.creator.proc.id, me.proc_mesh.sizes, ids

    def create():
        return procs.spawn("child", Worker).slice(dp=1, tp=0).run.call_one(facts).get()

    ids = [procs.flatten("n").slice(n=n).id for n in range(4)]
    found = spawn(proc).run.call_one(create).get(LONG)
    assert found == ("child", "worker", proc.id, procs.sizes, ids)
    assert ActorMesh[Worker].__args__ == (Worker,)


def test_a_script_for_torchrun_runs_in_a_mesh(host, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os, sys\n"
        "names = 'RANK LOCAL_RANK GROUP_RANK WORLD_SIZE MASTER_PORT'.split()\n"
        "print(__name__, *map(os.getenv, names), sys.argv[1])\n"
        "sys.exit(int(sys.argv[1]))\n"
    )
    with host.spawn_procs({"hosts": 2, "gpus": 2}, env={"PYTHONPATH": str(tmp_path)}) as procs:
        ranks = procs.spawn("ranks", SPMDActor)
        ip, port = ranks.slice(hosts=0, gpus=0).get_host_port.call_one(None).get(LONG)
        assert all(ranks.main.call(ip, port, [str(script), "0"]).get(LONG).values())
        assert procs.logs(rank=2).get(LONG) == f"__main__ 2 0 1 4 {port} 0\n"
        with pytest.raises(ActorError, match=r"sys.exit\(3\)"):
            ranks.main.call(ip, port, ["-m", "train", "3"]).get(LONG)
        with pytest.raises(ActorError, match="script_args must be"):
            ranks.main.call(ip, port, ["-m"]).get(LONG)


CHILDREN = """
    import multiprocessing as mp
    class Inner(Actor):
        @endpoint
        def hello(self): return "hello"
    from ferrule import store
    def grandchild(worker): worker.add.call_one(store.get("amount").get()).get()
    def child(worker, method):
        worker.add.call_one(1).get()
        assert find_controller("named").get().add.call_one().get()
        with this_host().spawn_procs() as procs:
            assert procs.spawn("inner", Inner).hello.call_one().get() == "hello"
    def run(method, target, *args):
        process = mp.get_context(method).Process(target=target, args=args)
        process.start()
        process.join()
        return process.exitcode
    if __name__ == "__main__":
        get_or_spawn_controller("named", Worker).get()
        store.initialize().get()
        store.put("amount", 10).get()
        procs = this_host().spawn_procs()
        worker = procs.spawn("worker", Worker)
        print(run("spawn", child, worker, "spawn"), run("forkserver", child, worker, "forkserver"))
        print(procs.spawn("parent", Worker).run.call_one(run, "spawn", grandchild, worker).get())
        print(worker.add.call_one(0).get())
"""


def test_children_of_multiprocessing_belong_to_the_job(programs):
    client = programs.start(CHILDREN, file="script.py")
    assert client.communicate(timeout=LONG) == ("0 0\n0\n12\n", "")


def test_green_threads_are_refused(programs):
    _, err = programs.run(
        """
        import types
        sys.modules["gevent.monkey"] = types.SimpleNamespace(is_module_patched=lambda name: True)
        this_host()
        """,
        status=1,
    )
    assert "needs real threads" in err
