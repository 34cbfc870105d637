"""Imports point downward only, as docs/architecture.md says."""

import ast
import re

import pytest

from ci.manual import block
from ferrule_tools.config import read_toml

# What each package may import, besides the private modules at the top of `ferrule`.
BELOW = {
    "store": {"buffer", "actor", "alloc"},
    "collective": {"actor", "alloc"},
    "buffer": set(),
    "actor": {"alloc"},
    "alloc": {"actor"},
}
CRATES_BELOW = {
    "copy": {"process"},
    "transfer": {"copy", "process", "zmq-sys"},
    "rdma": {"transfer", "verbs-sys", "cuda-dl"},
    "gpu": {"transfer", "cuda-dl"},
    "torch-bridge": {"pyo3"},
}


def imported(folder):
    files = list(folder.rglob("*.py"))
    assert files, folder
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape this check"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", BELOW)
def test_a_package_imports_only_those_below_it(checkout, package):
    names = imported(checkout / "python/ferrule" / package)
    used = {name.split(".")[1] for name in names if name.startswith("ferrule.")}
    assert used & BELOW.keys() <= {package, *BELOW[package]}


def test_the_manual_draws_no_package_below_one_that_imports_it():
    rows = [re.sub(r"\(.*?\)", "", row) for row in block("architecture.md", "collective").lines]
    height = {name: -number for number, row in enumerate(rows) for name in row.split()}
    for package, below in BELOW.items():
        assert all(height[name] <= height[package] for name in below), package


def test_the_toolchain_and_the_runtime_do_not_know_each_other(checkout):
    for folder, other in (("build/scripts", "ferrule"), ("python", "ferrule_tools")):
        assert other not in {name.split(".")[0] for name in imported(checkout / folder)}


def test_a_crate_uses_only_those_below_it(checkout):
    manifests = {path.parent.name: path for path in checkout.glob("crates/*/Cargo.toml")}
    del manifests["bindings"]
    for crate, manifest in manifests.items():
        needs = read_toml(manifest).get("dependencies", {})
        ours = {n.removeprefix("ferrule-") for n in needs if n.startswith(("ferrule-", "pyo3"))}
        assert ours <= CRATES_BELOW.get(crate, set()), crate
