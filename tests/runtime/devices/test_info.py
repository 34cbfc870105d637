"""`ferrule info`, and what it says of devices that cannot be used."""

import json
import os
import re
import subprocess
import sys

import pytest

import ferrule
from ferrule._native import devices

no_gpu = pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="needs a machine with no GPU")


@pytest.fixture
def sysfs(tmp_path):
    """libibverbs and Ferrule both read this folder, for want of a kernel with such devices."""
    (tmp_path / "sys").mkdir()
    return tmp_path / "sys"


@pytest.fixture
def info(tmp_path, sysfs):
    # It also spares each test the seconds that the real one takes to import.
    (tmp_path / "torch.py").write_text("raise OSError('libtorch.so is missing')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))

    def run(*arguments, wrapper=(), **variables):
        env = {**os.environ, "PYTHONPATH": path, "SYSFS_PATH": str(sysfs), **variables}
        command = [*wrapper, sys.executable, "-m", "ferrule", "info", *arguments]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout) if arguments else done.stdout

    return run


def add_device(sysfs, name, driver, node_type="1: CA", uverbs=None):
    device = sysfs / "class/infiniband" / name
    (device / "device").mkdir(parents=True)
    (device / "device/driver").symlink_to(f"../../bus/pci/drivers/{driver}")
    (device / "node_type").write_text(f"{node_type}\n")
    if uverbs:
        entry = sysfs / "class/infiniband_verbs" / uverbs
        entry.mkdir(parents=True)
        (entry.parent / "abi_version").write_text("6\n")
        for file, text in {"ibdev": name, "abi_version": "1", "dev": "231:255"}.items():
            (entry / file).write_text(f"{text}\n")


def test_the_report_has_what_is_linked_and_why_the_rest_is_missing(info):
    report = info("--json")
    assert report["version"] == ferrule.__version__
    assert list(report["linked"]) == ["rdma-core", "libzmq", "libsodium", "libc++"]
    assert all(re.fullmatch(r"\d+(\.\d+)+", version) for version in report["linked"].values())
    rdma = report["rdma"]
    assert len(rdma["providers"]) >= 18
    assert {"bnxt_re", "efa", "irdma", "mlx4", "mlx5", "rxe"} <= set(rdma["providers"])
    assert (rdma["available"], rdma["devices"]) == (False, [])
    assert "load the NIC's kernel driver" in rdma["reason"]
    assert "OSError: libtorch.so is missing" in report["torch"]["reason"]


@no_gpu
def test_a_missing_driver_and_nccl_are_named_with_the_fix(info, tmp_path):
    text = info(FERRULE_NCCL_LIBRARY=str(tmp_path / "nowhere"))
    assert re.search(r"^cuda +no: .*(libcuda\.so\.1.*Install the driver|nvidia-smi)", text, re.M)
    assert re.search(r"^nccl +no: .*nowhere.*pip install nvidia-nccl-cu12", text, re.M)


@pytest.mark.torch
def test_torch_is_reported(torch):
    from ferrule import _info

    (line,) = _info._describe_torch(_info._torch())
    assert line.startswith(f"{torch.__version__}, built")


def test_each_device_that_cannot_be_used_has_its_reason(info, sysfs):
    add_device(sysfs, "rdmap0s6", "efa", "7: unspecified", "uverbs250")
    add_device(sysfs, "mlx5_0", "mlx5_core")
    add_device(sysfs, "mlx5_1", "mlx5_core", uverbs="uverbs251")
    add_device(sysfs, "\x1b[2Jodd", "odd")
    rdma = info("--json")["rdma"]
    found = {device["name"]: (device["driver"], *device["problems"]) for device in rdma["devices"]}
    assert found["rdmap0s6"][0] == "efa"
    assert re.search("no reliable connections.*EFA.*TCP", found["rdmap0s6"][1])
    assert "modprobe ib_uverbs" in found["mlx5_0"][1]
    assert "/dev/infiniband/uverbs251 is missing; give a container" in found["mlx5_1"][1]
    assert not rdma["available"]
    text = info()
    assert "rdmap0s6: it has no reliable" in text and "\\x1b[2Jodd" in text and "\x1b" not in text


def test_a_device_that_no_provider_serves_is_reported(info, sysfs):
    add_device(sysfs, "novel_0", "novel", uverbs="uverbs0")
    script = (
        'mount -t tmpfs none /dev && mkdir /dev/infiniband && : >/dev/infiniband/uverbs0 && "$@"'
    )
    wrapper = ["unshare", "-m" if os.geteuid() == 0 else "-rm", "sh", "-c", script, "sh"]
    try:
        subprocess.run([*wrapper, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("namespaces cannot be made here")
    (device,) = info("--json", wrapper=wrapper)["rdma"]["devices"]
    version = dict(devices.linked())["rdma-core"]
    (problem,) = device["problems"]
    assert "no linked provider serves it (its kernel driver is novel)" in problem
    assert f"newer than {version}" in problem


def test_a_transfer_passes_over_efa_with_one_warning(sysfs):
    add_device(sysfs, "rdmap0s6", "efa", "7: unspecified")
    program = """
import warnings
from ferrule.buffer import RDMABuffer, _adapters, is_rdma_available
del _adapters.automatic[0]  # As between two hosts.
warnings.simplefilter("always")
with RDMABuffer(b"abc") as handle:
    for _ in range(2):
        handle.read_into(copy := bytearray(3)).get()
    print(is_rdma_available(), copy.decode(), handle.explain())
"""
    env = {**os.environ, "SYSFS_PATH": str(sysfs)}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert re.match("False abc tcp: .*\nnot rdma: .*rdmap0s6: it has no reliable", done.stdout)
    assert done.stderr.count("FallbackWarning") == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rdma_devices", "mlx5_0:first"),
        ("rdma_devices", "mlx5_0,,mlx5_1"),
        ("rdma_gid_index", 256),
        ("rdma_traffic_class", -1),
        ("rdma_service_level", 16),
    ],
)
def test_a_bad_override_is_named(name, value):
    with pytest.raises(ValueError, match=f"FERRULE_{name.upper()}.* cannot be"):
        ferrule.configure(**{name: value})
