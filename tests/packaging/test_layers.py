"""The runtime's imports point one way only, as docs/architecture.md says.

Every import counts: at the top of a module, inside a function, and under `TYPE_CHECKING`.
"""

import ast
from graphlib import CycleError, TopologicalSorter

import pytest

from ferrule_tools.config import read_toml

# Each package may import those before it, and the modules at the top of `ferrule`.
LAYERS = [
    *("_native", "_torch", "_serialize", "_messaging", "_runtime", "_hosts", "_commands"),
    *("actor", "alloc", "buffer", "collective", "store", "integrations"),
]
# These use less than their place allows: a buffer works between any two processes, with no job.
ONLY = {"buffer": {"_native", "_torch"}}
# The command line and the alias `ferrule.rdma` stand on top of all the layers.
ON_TOP = {"__main__", "_check", "_info", "rdma"}
# `ferrule.actor.attach_to_workers` is an alias, which only type checkers import this way.
ALIAS = ("ferrule.actor", "ferrule.alloc")
FUTURE_FIELDS = {"_done", "_error", "_value", "_wait", "_watch", "_run_callbacks"}
CRATES_BELOW = {
    "copy": {"process"},
    "ring": {"segment"},
    "channel": {"ring"},
    "transfer": {"copy", "process", "segment", "zmq-sys"},
    "rdma": {"transfer", "verbs-sys", "cuda-dl"},
    "gpu": {"transfer", "cuda-dl"},
    "torch-bridge": {"pyo3"},
}


def modules(folder):
    """Each module's syntax tree, by name."""
    found = {}
    for file in folder.rglob("*.py"):
        name = ".".join(file.relative_to(folder).with_suffix("").parts)
        found[name.removesuffix(".__init__")] = ast.parse(file.read_text())
    assert found, folder
    return found


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape this check"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def graph_of(trees):
    """The modules of Ferrule that each module imports."""

    def module_of(name):
        if name.startswith("ferrule._native"):
            return "ferrule._native"
        return name if name in trees else name.rpartition(".")[0]

    graph = {}
    for name, tree in trees.items():
        used = {module_of(each) for each in imported(tree) if each.split(".")[0] == "ferrule"}
        graph[name] = {each for each in used if (name, each) != ALIAS}
    return graph


def cycle_in(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def private_imports(graph):
    """A private module is for the package that holds it, and for that one's subpackages."""
    for name, used in graph.items():
        for other in used:
            parts = other.split(".")
            for depth, part in enumerate(parts):
                holder = ".".join(parts[:depth])
                if part.startswith("_") and not f"{name}.".startswith(f"{holder}."):
                    yield name, other


def upward_imports(graph):
    for name, used in graph.items():
        layer = f"{name}.".split(".")[1]
        if layer in ON_TOP:
            continue
        # The modules at the top of `ferrule` are the first layer, with `_native` and `_torch`.
        below = ONLY.get(layer, LAYERS[: LAYERS.index(layer)] if layer in LAYERS else LAYERS[:2])
        for other in used:
            if f"{other}.".split(".")[1] in {*LAYERS, *ON_TOP} - {layer, *below}:
                yield name, other


@pytest.fixture(scope="module")
def trees(checkout):
    return modules(checkout / "python")


def test_no_module_is_in_a_cycle(trees):
    assert cycle_in(graph_of(trees)) is None


def test_no_package_imports_a_private_module_of_another(trees):
    assert list(private_imports(graph_of(trees))) == []


def test_a_package_imports_only_those_below_it(trees, checkout):
    folders = {path.parent.name for path in checkout.glob("python/ferrule/*/__init__.py")}
    assert folders <= {*LAYERS, *ON_TOP}, "give the new package its place in LAYERS"
    assert list(upward_imports(graph_of(trees))) == []


def test_these_checks_see_an_import_inside_a_function():
    sources = {
        "ferrule.actor": "",
        "ferrule.actor._a": "def f():\n from ferrule.alloc._b import x",
        "ferrule.alloc._b": "if TYPE_CHECKING:\n from ferrule.actor import _a",
    }
    graph = graph_of({name: ast.parse(source) for name, source in sources.items()})
    assert set(cycle_in(graph)) == {"ferrule.actor._a", "ferrule.alloc._b"}
    assert len(list(private_imports(graph))) == 2
    assert list(upward_imports(graph)) == [("ferrule.actor._a", "ferrule.alloc._b")]


def test_a_future_is_used_only_through_its_interface(trees):
    reaches = [
        f"{name}:{node.lineno}"
        for name, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in FUTURE_FIELDS
        if name != "ferrule._future" and ast.unparse(node.value) not in ("self", "super()")
    ]
    assert reaches == []


def test_no_private_module_of_the_standard_library_is_used(trees):
    used = {(name, each) for name, tree in trees.items() for each in imported(tree)}
    assert {pair for pair in used if pair[1][0] == "_" and pair[1][1] != "_"} == set()


def test_the_manual_lists_every_thread(trees, checkout):
    started = {
        node.args[0].value
        for tree in trees.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("start_thread", "in_thread")
        if isinstance(node.args[0], ast.Constant)
    }
    rows = (checkout / "docs/architecture.md").read_text().partition("| Thread | In |")[2]
    listed = "".join(row.split("|")[1] for row in rows.partition("\n\n")[0].splitlines()[1:])
    assert started and {name for name in started if f"`{name}`" not in listed} == set()


def test_the_toolchain_and_the_runtime_do_not_know_each_other(checkout):
    for folder, other in (("build/scripts", "ferrule"), ("python", "ferrule_tools")):
        trees = modules(checkout / folder).values()
        assert other not in {name.split(".")[0] for tree in trees for name in imported(tree)}


def test_a_crate_uses_only_those_below_it(checkout):
    manifests = {path.parent.name: path for path in checkout.glob("crates/*/Cargo.toml")}
    del manifests["bindings"]
    for crate, manifest in manifests.items():
        needs = read_toml(manifest).get("dependencies", {})
        ours = {n.removeprefix("ferrule-") for n in needs if n.startswith(("ferrule-", "pyo3"))}
        assert ours <= CRATES_BELOW.get(crate, set()), crate
