"""What rdma_port_checks.py has its peers do. Each function runs in a peer, and gets its `Agent`."""

import ctypes
import os
import resource
import socket
import subprocess
import tempfile
import time
import warnings
import zlib
from pathlib import Path

from buffer_peers import pattern, wait_until

from ferrule._native import devices
from ferrule.buffer import GpuMemory, RDMABuffer, rdma_overrides, traffic_with

REAL = Path("/sys/class/infiniband")


def shell(agent, command):
    subprocess.run(command, shell=True, check=True)


def set_environ(agent, **variables):
    for name, value in variables.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: str(value)})


def _mirror(real, made_up, but):
    made_up.mkdir(parents=True)
    for entry in real.iterdir():
        if entry.name not in but:
            (made_up / entry.name).symlink_to(entry)


def use_board(agent, nics, gpus=(), peermem=True):
    """Describes a board in a made-up sysfs, whose NICs are the guest's own devices.

    `nics` gives each device's rate and PCI switch, and `gpus` each simulated GPU's switch.
    """
    root = Path(tempfile.mkdtemp())

    def plug(link, switch, address, **files):
        folder = root / f"devices/pci0000:00/0000:00:0{switch}.0/0000:1{switch}:00.0/{address}"
        folder.mkdir(parents=True)
        for name, text in files.items():
            (folder / name).write_text(f"{text}\n")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(folder)

    for number, (name, (rate, switch)) in enumerate(nics.items()):
        device = root / "class/infiniband" / name
        _mirror(REAL / name, device, but=("device", "ports"))
        _mirror(REAL / name / "ports/1", device / "ports/1", but=("rate",))
        (device / "ports/1/rate").write_text(f"{rate} Gb/sec (4X NDR)\n")
        plug(device / "device", switch, f"0000:b{number}:00.0")
    (root / "class/infiniband_verbs").symlink_to("/sys/class/infiniband_verbs")
    for number, switch in enumerate(gpus):
        address = f"0000:a{number}:00.0"
        kind = {"vendor": "0x10de", "class": "0x030200"}
        plug(root / "bus/pci/devices" / address, switch, address, **kind)
    if peermem:
        (root / "module/nvidia_peermem").mkdir(parents=True)
        (root / "module/nvidia_peermem/version").write_text("580\n")
    os.environ.update(SYSFS_PATH=str(root), SIMULATED_GPU=tempfile.mkdtemp())
    if gpus:
        ctypes.CDLL("/run/lab/libcuda.so.1")


def become_nobody_with_a_low_soft_memlock(agent):
    # This imports a codec, which nobody might not be allowed to read.
    socket.getaddrinfo("127.0.0.1", None)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 << 10, 8 << 20))
    os.setuid(65534)


def survey(agent):
    return {device["name"]: device for device in devices.rdma_survey(rdma_overrides())[0]}


def counters(agent):
    return devices.rdma_counters()


def begin(agent, handle, write=False):
    agent.memory = bytearray(pattern(handle.size(), 1))
    agent.future = (handle.write_from if write else handle.read_into)(agent.memory, timeout=600)


def end(agent):
    """The checksum of the local memory, and the warnings."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        agent.future.get()
    return zlib.crc32(agent.memory), [str(warning.message) for warning in seen]


def routes(agent, handle):
    return {route.port: route for route in traffic_with(handle).routes}


def read_while_arp_is_ignored_at_first(agent, handle):
    """The owner's kernel cannot find this port until one connection has timed out."""
    ignore = Path("/proc/sys/net/ipv4/conf/eth1/arp_ignore")
    ignore.write_text("8")
    try:
        begin(agent, handle)
        wait_until(lambda: any(route.problem for route in routes(agent, handle).values()))
        (route,) = routes(agent, handle).values()
    finally:
        ignore.write_text("0")
    return route.problem, end(agent)


def read_until(agent, handle, backend):
    while handle.backend != backend:
        time.sleep(0.2)
    return agent.read(handle)


def measure(agent, handle, backend):
    """`pattern` and the probe's are the same."""
    from ferrule._check import _probe

    return _probe.measure(handle, backend, None, 0, 600)


def offer_gpu(agent, size):
    agent.gpu = GpuMemory(0, size)
    agent.gpu.store(pattern(size))
    return RDMABuffer(agent.gpu)


def allocate(agent, size):
    """In place of the last GPU memory, and likely at its address."""
    agent.gpu = None
    agent.gpu = GpuMemory(0, size)


def read_to_gpu(agent, handle):
    """The checksum, and how much each counter rose."""
    before = counters(agent)
    handle.read_into(agent.gpu).get()
    rise = {name: value - before[name] for name, value in counters(agent).items()}
    return zlib.crc32(agent.gpu.load()), rise


def free_gpu(agent):
    agent.gpu = None
    wait_until(lambda: counters(agent)["registrations"] == 0)


def read_into_own_buffer(agent, handle, own):
    """How many registrations that makes."""
    before = counters(agent)["pins"]
    handle.read_into(agent.memories[own]).get()
    return counters(agent)["pins"] - before
