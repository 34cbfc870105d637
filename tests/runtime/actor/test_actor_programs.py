"""Where classes come from, and what procs inherit."""

import ast
import glob
import os
import shutil
import subprocess
import sys
import textwrap

import pytest
from actor_kit import LONG, Worker

from ferrule.actor import (
    Actor,
    ActorStartError,
    endpoint,
    setup_torch_elastic_env,
)
from ferrule.alloc import LocalAllocator, ProcessAllocator

UNGUARDED = """
    print("main runs")
    FACTOR = 6
    def helper(x):
        return FACTOR // x  # the line that fails
    class Divider(Actor):
        @endpoint
        def divide(self, x):
            return helper(x)
    divider = this_host().spawn_procs().spawn("divider", Divider)
    print(divider.divide.call_one(2).get())
    try:
        divider.divide.call_one(0).get()
    except ActorError as error:
        print(error)
"""


@pytest.mark.parametrize("file", [None, "script.py"], ids=["python -c", "script"])
def test_classes_from_main_need_no_guard_and_show_their_source(programs, file):
    out, err = programs.run(UNGUARDED, file=file)
    assert out.startswith("main runs\n3\n")
    assert (out.count("main runs"), err) == (1, "")
    assert "return helper(x)" in out
    assert "return FACTOR // x  # the line that fails" in out


PLAIN_CODE = """
    import xml.dom.minicompat
    unused, calls = open(os.devnull), 0
    class Box:
        "Holds one value."
        kind = "box"
        def __init__(self, value): self.value = value
    def factorial(n: int = 4, *, times=1) -> int:
        global calls
        calls += 1
        return times if n < 2 else n * factorial(n - 1, times=times)
    def adder(k): return lambda x: x + k
    add_two = adder(2)
    class Plain(Worker):
        def __init__(self):
            super().__init__(5)
            self.unused = xml.dom.minicompat.__name__
        @endpoint
        def work(self, box):
            facts = factorial(), calls, add_two(self.total), self.unused, factorial.__annotations__
            return Box([*facts, type(box) is Box, box.kind, Box.__doc__])
    plain = this_host().spawn_procs().spawn("plain", Plain)
    box = plain.work.call_one(Box(0)).get()
    print(type(box) is Box, box.value)
"""


@pytest.mark.parametrize(
    "extra",
    [
        "class Extra: size = property(lambda self: 1)",
        "class Extra: __slots__ = ('size',)",
        "import dataclasses; Extra = dataclasses.make_dataclass('Extra', [('size', int, 1)])",
        "import typing; Extra = typing.TypeVar('Extra')",
    ],
    ids=["property", "slots", "dataclass", "TypeVar"],
)
def test_a_scripts_functions_and_classes_travel_whole(programs, extra):
    more = f"""    {extra}
    print(plain.run.call_one(lambda: Extra.__name__).get())
    box = plain.work.call_one(Box(0)).get()
    print(type(box) is Box, box.value[5])
    """
    out, _ = programs.run(PLAIN_CODE + more, file="script.py")
    hints = {"n": int, "return": int}
    facts = [24, 4, 7, "xml.dom.minicompat", hints, True, "box", "Holds one value."]
    assert out.splitlines() == [f"True {facts}", "Extra", "True True"]


CELLS = [
    """
from ferrule.actor import Actor, ActorError, endpoint, this_host
class Model(Actor):
    @endpoint
    def step(self, x):
        return 1 / x  # from the first cell
procs = this_host().spawn_procs({"gpus": 2})
models = procs.spawn("models", Model)
print(models.step.call(2).get().values(), (await models.step.call(4)).values())
""",
    """
try:
    await models.step.call(0)
except ActorError as error:
    print(error)
""",
    """
class Model(Actor):
    @endpoint
    def step(self, x):
        print("redefined")
await procs.spawn("models", Model).step.call(0)
await procs.stop()
""",
]


def check_cells(out):
    assert "[0.5, 0.5] [0.25, 0.25]" in out
    assert "return 1 / x  # from the first cell" in out
    assert "[procs 1] redefined" in out


def test_cells_that_run_inside_a_running_loop(programs):
    """As a kernel runs them: from a coroutine, with their source in linecache alone."""
    out, _ = programs.run(f"""
        import ast, asyncio, linecache
        async def kernel():
            for number, cell in enumerate({CELLS!r}):
                name = f"/no/such/kernel/{{number}}.py"
                linecache.cache[name] = (len(cell), None, cell.splitlines(True), name)
                code = compile(cell, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if running := eval(code, globals()):
                    await running
        asyncio.run(kernel())
    """)
    check_cells(out)


@pytest.mark.slow
def test_a_jupyter_kernel(tmp_path, monkeypatch):
    pytest.importorskip("ipykernel", reason="needs ipykernel")
    from jupyter_client import KernelManager

    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(cwd=tmp_path)
    client, shown = manager.blocking_client(), []
    try:
        client.start_channels()
        client.wait_for_ready(LONG)
        for cell in CELLS:
            reply = client.execute_interactive(cell, timeout=LONG, output_hook=shown.append)
            assert reply["content"]["status"] == "ok", reply["content"]
        for cell in (CELLS[0], CELLS[2].partition("await")[0]):
            client.execute_interactive(cell, timeout=LONG, output_hook=lambda message: None)
        for _ in range(5):
            own = []
            cell = "await procs.spawn('models', Model).step.call(0);"
            client.execute_interactive(cell, timeout=LONG, output_hook=own.append)
            assert "".join(m["content"].get("text", "") for m in own).count("redefined") == 2
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    check_cells("".join(message["content"].get("text", "") for message in shown))


def test_a_long_tmpdir_with_spaces(programs, tmp_path):
    folder = tmp_path / ("a b " * 50)
    folder.mkdir()
    source = "print(this_host().spawn_procs().spawn('w', Worker).add.call_one().get())"
    assert programs.run(source, env={"TMPDIR": str(folder)}) == ("1\n", "")


def test_importing_starts_nothing_and_loads_nothing_heavy():
    source = """
        import os, sys
        before = set(sys.modules), os.listdir("/proc/self/task")
        import ferrule.actor, ferrule.alloc
        assert os.listdir("/proc/self/task") == before[1]
        print([name for name in sys.modules if name not in before[0]])
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    heavy = {"asyncio", "cloudpickle", "inspect", "logging", "numpy", "ray", "torch"}
    assert heavy.isdisjoint(ast.literal_eval(done.stdout))
    assert done.stderr == ""


def test_procs_inherit_their_surroundings_and_run_bootstrap_first(host, tmp_path, monkeypatch):
    class Looker(Actor):
        def __init__(self):
            self.saw = os.environ["BOOTED"], os.environ["LATE"], os.getcwd(), sys.stdin.read()

        @endpoint
        def look(self):
            return self.saw

    async def bootstrap():
        from ferrule.actor import current_rank

        os.environ["BOOTED"] = str(current_rank()["gpus"])

    monkeypatch.setenv("LATE", "set after the agent started")
    monkeypatch.chdir(tmp_path)
    with host.spawn_procs(per_host={"gpus": 2}, bootstrap=bootstrap) as procs:
        seen = procs.spawn("lookers", Looker).look.call().get(LONG).values()
        assert procs.initialized.get(LONG) is None
    assert seen == [(str(n), "set after the agent started", str(tmp_path), "") for n in range(2)]


def other_python():
    pyenv = os.environ.get("PYENV_ROOT", os.path.expanduser("~/.pyenv"))
    for minor in {10, 11, 12, 13, 14} - {sys.version_info[1]}:
        name = f"python3.{minor}"
        for path in [*glob.glob(f"{pyenv}/versions/*/bin/{name}"), shutil.which(name)]:
            if path and subprocess.run([path, "-V"], capture_output=True).returncode == 0:
                return path, f"3.{minor}"
    pytest.skip("needs a Python of another version")


def check_mismatch(proc, theirs, faults):
    class ByValue(Actor):
        @endpoint
        def answer(self):
            return 42

    mesh = proc.spawn("by-value", ByValue)
    said = faults.get(timeout=LONG).report()
    assert f"Python 3.{sys.version_info[1]} " in said
    assert f"Python {theirs} " in said
    assert "Move it into a module" in said
    with pytest.raises(ActorStartError, match=f"Python {theirs} "):
        mesh.initialized.get(LONG)
    assert proc.spawn("importable", Worker).add.call_one(2).get(LONG) == 2


def test_code_for_another_version_is_refused_at_spawn(host, faults):
    pretend = "import ferrule._serialize._code as code; code._PYTHON = '3.99'"
    with host.spawn_procs() as proc:
        proc.spawn("worker", Worker).run.call_one(exec, pretend, {}).get(LONG)
        check_mismatch(proc, "3.99", faults)


@pytest.mark.slow
def test_procs_of_another_python_that_has_no_ferrule(faults):
    python, version = other_python()
    with ProcessAllocator(python=python).allocate() as hosts:
        check_mismatch(hosts.spawn_procs(), version, faults)


def test_the_variables_of_torch_distributed(programs):
    # In a job of its own: one that has met other hosts gives its address on their network.
    out, _ = programs.run("""
        from ferrule.actor import setup_torch_elastic_env_async
        names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT".split()
        procs = this_host().spawn_procs({"a": 1, "b": 2})
        setup_torch_elastic_env_async(procs, master_port=1234).get()
        seen = procs.spawn("w", Worker).run.call(lambda: [os.environ[n] for n in names]).get()
        print(list(seen.values()))
    """)
    assert ast.literal_eval(out) == [[r, "2", r, "2", "127.0.0.1", "1234"] for r in "01"]
    with LocalAllocator().allocate() as hosts, pytest.raises(ValueError, match="threads"):
        setup_torch_elastic_env(hosts.spawn_procs())


@pytest.mark.torch
def test_torch_distributed_starts_in_a_mesh(host, torch, monkeypatch):
    def all_reduce(tensor):
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_reduce(tensor.mul_(dist.get_rank() + 1))
        dist.destroy_process_group()
        return tensor

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with host.spawn_procs({"gpus": 2}) as procs:
        setup_torch_elastic_env(procs)
        sums = procs.spawn("ranks", Worker).run.call(all_reduce, torch.ones(3)).get(LONG)
    assert [total.tolist() for total in sums.values()] == [[3.0] * 3] * 2


TYPED = """
from typing_extensions import assert_type
from ferrule.actor import *

class Counter(Actor):
    @endpoint
    def add(self, k: int, *, twice: bool = False) -> int:
        return k
    @concurrent_endpoint
    async def name(self) -> str:
        return ""
    @endpoint(explicit_response_port=True)
    def later(self, port: Port[bytes], n: int) -> None: ...

async def main() -> None:
    mesh = this_host().spawn_procs({"gpus": 2}).spawn("c", Counter)
    one = mesh.slice(gpus=0)
    assert_type(one.add.call_one(1, twice=True).get(), int)
    assert_type(await one.name.call_one(), str)
    assert_type(one.later.call_one(1).get(), bytes)
    assert_type(mesh.add.call(1).get(), ValueMesh[int])
    assert_type(mesh.add.choose(1), Future[int])
    assert_type(next(mesh.add.stream(1)), Future[int])
    one.add.call_one("1")  # wrong: arg-type
    one.add.call_one()  # wrong: call-arg
    mesh.add.broadcast(1, thrice=True)  # wrong: call-arg
    one.sub.call_one(1)  # wrong: attr-defined
"""


@pytest.mark.slow
def test_type_checkers_see_through_calls(tmp_path):
    pytest.importorskip("mypy", reason="needs mypy")
    (tmp_path / "typed.py").write_text(TYPED)
    # Optional imports inside Ferrule would make mypy read all of torch.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\n[mypy-torch.*,ray.*,numpy.*]\nfollow_imports=skip\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", "typed.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    errors = [line for line in done.stdout.splitlines() if ": error:" in line]
    assert [(int(line.split(":")[1]), line.rpartition("[")[2][:-1]) for line in errors] == [
        (number, line.partition("# wrong: ")[2])
        for number, line in enumerate(TYPED.split("\n"), 1)
        if "# wrong" in line
    ], done.stdout + done.stderr
