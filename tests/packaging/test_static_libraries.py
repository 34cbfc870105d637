"""The built archives, used as any project would use them."""

import json
import platform
import re
import subprocess
import zipfile
from pathlib import Path

import pytest

from ferrule_tools import pins
from ferrule_tools.sources.archive import unpack
from ferrule_tools.sources.fetch import fetch

pytestmark = pytest.mark.slow
PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture(scope="module")
def shell(build_environ):
    """Runs a command with the runtime's compiler and static libraries."""

    def run(*command):
        done = subprocess.run(command, env=build_environ, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def rdma_source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rdma-core")
    unpack(fetch(pins.source("rdma-core")), folder)
    return folder


@pytest.fixture(scope="module")
def mlx5_length(shell, rdma_source):
    # Configuring publishes the provider's private headers. The code comes from the built archive.
    build = rdma_source / "configured"
    options = ["-DENABLE_RESOLVE_NEIGH=0", "-DNO_PYVERBS=1", "-DNO_MAN_PAGES=1"]
    python = f"-DPYTHON_EXECUTABLE={shell('sh', '-c', 'echo $PYO3_PYTHON').strip()}"
    shell("cmake", "-S", rdma_source, "-B", build, python, *options)
    shell("ninja", "-C", build, "kern-abi")
    (archive,) = re.findall(r"-L(\S+)", shell("pkg-config", "--libs", "libibverbs"))
    (symbol,) = set(re.findall(r"\w+_mlx5_qp_fill_wr_pfns", shell("nm", f"{archive}/libibverbs.a")))
    includes = [f"-I{build}/include", f"-I{rdma_source}/providers/mlx5"]
    options = [f"-Dmlx5_qp_fill_wr_pfns={symbol}", "-libverbs", "-o", build / "mlx5_length"]
    shell("cc", PROGRAMS / "mlx5_length.c", *includes, *options)
    return build / "mlx5_length"


@pytest.mark.parametrize("gib", [1, 2, 4, 5])
def test_mlx5_keeps_the_length_of_a_memory_list_in_64_bits(shell, mlx5_length, gib):
    assert int(shell(mlx5_length, str(gib))) == gib << 30


def test_pkg_config_alone_links_every_provider(shell, rdma_source, tmp_path):
    (tmp_path / "list.c").write_text(
        "#include <infiniband/verbs.h>\nint main(void) { return !ibv_get_device_list(0); }"
    )
    flags = shell("pkg-config", "--cflags", "--libs", "libibverbs").split()
    shell("cc", tmp_path / "list.c", *flags, "-o", tmp_path / "list")
    linked = set(re.findall(r"\bverbs_provider_(\w+)", shell("nm", tmp_path / "list")))
    linked -= {"all", "none"}
    assert linked == {provider.name for provider in (rdma_source / "providers").iterdir()}
    assert len(linked) == 18


def test_libzmq_has_close_on_exec_keepalive_and_libsodium(shell, tmp_path):
    flags = shell("pkg-config", "--cflags", "--libs", "libzmq").split()
    shell("cc", PROGRAMS / "zmq_features.c", *flags, "-o", tmp_path / "features")
    seen = json.loads(shell(tmp_path / "features"))
    assert seen.pop("opened") >= 5
    sodium = pins.source("libsodium").version
    assert seen == {"inheritable": 0, "kept_alive": 1, "curve": 1, "sodium": sodium}


@pytest.mark.parametrize(
    ("project", "members"),
    [
        ("rdma-core", ["libibverbs.a", "infiniband/verbs.h", "libibverbs.pc", "COPYING.BSD_MIT"]),
        ("libzmq", ["libzmq.a", "libsodium.a", "zmq.h", "libzmq.pc", "COPYING.LESSER", "LICENSE"]),
    ],
)
def test_each_is_a_wheel_of_its_own(tools, checkout, tmp_path, project, members):
    wheel = Path(tools("wheel", checkout / "build" / project, "-o", tmp_path).stdout.strip())
    assert (
        f"-{pins.source(project).version}-py3-none-manylinux2014_{platform.machine()}" in wheel.name
    )
    names = zipfile.ZipFile(wheel).namelist()
    assert [m for m in members if not any(name.endswith(f"/{m}") for name in names)] == []
