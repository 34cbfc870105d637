"""Several ports, made-up boards and failing links. test_rdma_lab.py runs these in the first guest.

rxe0 and second0 each have a cable to the other guest, and rxe1 leads nowhere. Requests to an owner
use the first cable, so the faults are on the second.
"""

import os
import subprocess
import time
import zlib
from pathlib import Path

import pytest
import rdma_steps as steps
from buffer_peers import Peer, pattern, wait_until

from ferrule._check._report import Pair, pair_lines

MIB = 1 << 20
PACKET = 4096
#: The least that is shared between two ports.
LARGE = 8 * MIB
CABLED = ("rxe0", "second0")
LOSE_PACKETS = "ip neigh replace 203.0.113.2 lladdr 52:54:00:00:00:ff dev eth1"
MEND = "ip link set eth1 up; ip neigh flush dev eth1 nud all"


@pytest.fixture(scope="module")
def peers():
    started = Peer(), Peer(elsewhere=os.environ["FERRULE_TEST_PEER"])
    yield started
    for peer in started:
        peer.close()


@pytest.fixture
def ends(peers):
    """A reader here and an owner there, as new processes that may use every device."""
    for peer in peers:
        peer.continue_in_child()
        peer.call(steps.set_environ, FERRULE_RDMA_DEVICES=None)
    yield peers
    for peer in peers:
        peer.return_to_parent()


@pytest.fixture
def faults(ends):
    """Mends the second cable afterwards."""
    yield
    for peer in ends:
        peer.call(steps.shell, MEND)


def on_both(ends, *step, **options):
    for peer in ends:
        peer.call(*step, **options)


def shell(command):
    subprocess.run(command, shell=True, check=True)


class Packets:
    """Counts from now on, in this guest's kernel."""

    def __init__(self, counter="rcvd_pkts"):
        self.counter, self.before = counter, dict.fromkeys(CABLED, 0)
        self.before = {device: self.on(device) for device in CABLED}

    def on(self, device):
        file = steps.REAL / device / "ports/1/hw_counters" / self.counter
        return int(file.read_text()) - self.before[device]

    def shares(self, size):
        """Each cabled device's part of a transfer of `size` bytes."""
        return [self.on(device) * PACKET / size for device in CABLED]


def checksum(size, seed=0):
    return zlib.crc32(pattern(size, seed))


def move(reader, handle, write=False):
    reader.call(steps.begin, handle, write)
    return reader.call(steps.end)


def share_of_each_cable(reader, handle, size, write=False):
    """The smaller, in the best of a few transfers: a route that is still connecting gets none."""
    best = 0
    for _ in range(5):
        packets = Packets("sent_pkts" if write else "rcvd_pkts")
        assert move(reader, handle, write) == (checksum(size, write), [])
        if (best := max(best, min(packets.shares(size)))) > 0.15:
            break
    return best


def test_a_device_that_matches_its_provider_only_by_driver_id_is_served(ends):
    """Like ionic and mana, soft-RoCE under a name of its own has no PCI id or name to match."""
    device = ends[0].call(steps.survey)["second0"]
    assert (device["problems"], device["ports"][0]["address"]) == ([], "203.0.113.1")


def test_a_large_transfer_uses_both_cables_and_does_without_the_port_that_leads_nowhere(ends):
    reader, owner = ends
    size = 3 * LARGE // 2
    handle = owner.offer(size)
    assert share_of_each_cable(reader, handle, size) > 0.15
    assert "cannot reach 198.51.100.2" in reader.call(steps.routes, handle)["rxe1:1"].problem
    assert share_of_each_cable(reader, handle, size, write=True) > 0.15
    assert owner.checksum(handle) == checksum(size, 1)


@pytest.mark.usefixtures("faults")
@pytest.mark.parametrize("fault", ["own port", "owner's port", "silence"])
def test_a_transfer_carries_on_when_a_port_fails(ends, fault):
    reader, owner = ends
    timeout = 2 if fault == "silence" else 120
    on_both(
        ends,
        steps.set_environ,
        FERRULE_RDMA_DEVICES=",".join(CABLED),
        FERRULE_RDMA_TIMEOUT=timeout,
        FERRULE_RDMA_RETRY_AFTER=0.01,
    )
    write = fault == "owner's port"
    handle = owner.offer(LARGE)
    assert share_of_each_cable(reader, handle, LARGE) > 0.1
    # The port stays silent from here on, so that it surely fails with its shares in flight.
    shell(LOSE_PACKETS)
    packets = Packets("sent_pkts" if write else "rcvd_pkts")
    reader.call(steps.begin, handle, write)
    wait_until(lambda: packets.on("rxe0") > 20)
    if fault != "silence":
        (owner if write else reader).call(steps.shell, "ip link set eth1 down")
    assert reader.call(steps.end) == (checksum(LARGE, write), [])
    assert owner.checksum(handle) == checksum(LARGE, write)
    # A port that is down is noticed without waiting for the NIC to give up.
    cause = "retry counter exceeded" if fault == "silence" else "port is down"
    assert cause in reader.call(steps.routes, handle)["second0:1"].problem
    assert packets.shares(LARGE)[0] >= 1
    assert reader.explain(handle).startswith("rdma:")
    if fault == "own port":
        shell(MEND)
        again = Packets()
        wait_until(lambda: move(reader, handle) and again.on("second0") > 200)


def test_ports_are_ranked_by_rate_and_the_reader_asks_for_another_if_the_best_leads_nowhere(ends):
    """rxe1 is as an HGX board's ports to its NVSwitches would be, if they were the fastest."""
    reader, owner = ends
    on_both(ends, steps.use_board, {"rxe0": (25, 1), "rxe1": (400, 2), "second0": (100, 3)})
    handle, received = owner.offer(MIB), Packets()
    assert move(reader, handle) == (checksum(MIB), [])
    slow, fast = received.shares(MIB)
    assert (slow < 0.1, fast >= 1) == (True, True)
    assert reader.call(steps.routes, handle)["rxe1:1"].problem


def test_a_reader_finds_the_one_port_that_reaches_the_owner(ends):
    reader, owner = ends
    reader.call(steps.use_board, {"rxe0": (25, 1), "rxe1": (400, 2)})
    owner.call(steps.set_environ, FERRULE_RDMA_DEVICES="rxe0")
    assert move(reader, owner.offer(1000)) == (checksum(1000), [])


@pytest.mark.usefixtures("faults")
def test_the_only_port_rides_out_a_silence_of_several_seconds(ends):
    reader, owner = ends
    on_both(ends, steps.set_environ, FERRULE_RDMA_DEVICES="second0", FERRULE_RDMA_TIMEOUT=None)
    handle = owner.offer(1000)
    assert move(reader, handle) == (checksum(1000), [])
    connections = owner.call(steps.counters)["queue_pairs"], reader.call(steps.counters)["requests"]
    shell(LOSE_PACKETS)
    reader.call(steps.begin, handle)
    time.sleep(3)
    shell(MEND)
    assert reader.call(steps.end) == (checksum(1000), [])
    # The one request was repeated by the device, and not on a new connection.
    after = owner.call(steps.counters)["queue_pairs"], reader.call(steps.counters)["requests"] - 1
    assert after == connections


@pytest.mark.usefixtures("faults")
def test_a_connection_that_times_out_is_tried_again(ends):
    reader, owner = ends
    on_both(ends, steps.set_environ, FERRULE_RDMA_DEVICES="second0")
    on_both(ends, steps.shell, MEND)
    problem, outcome = reader.call(steps.read_while_arp_is_ignored_at_first, owner.offer(1000))
    assert "timed out" in problem
    assert outcome == (checksum(1000), [])


@pytest.mark.usefixtures("faults")
def test_after_a_fallback_to_tcp_rdma_is_tried_again(ends):
    reader, owner = ends
    on_both(ends, steps.set_environ, FERRULE_RDMA_DEVICES="second0", FERRULE_RDMA_RETRY_AFTER=0.1)
    handle = owner.offer(1000)
    owner.call(steps.shell, "ip link set eth1 down")
    found, (warning,) = move(reader, handle)
    assert found == checksum(1000) and "second0 port 1 is down" in warning
    owner.call(steps.shell, MEND)
    assert reader.call(steps.read_until, handle, "rdma") == pattern(1000)


def test_check_names_both_ports_and_their_rate(ends):
    """Starting the command's hosts would take the emulator minutes, so this is only its probe."""
    reader, owner = ends
    on_both(ends, steps.set_environ, FERRULE_RDMA_DEVICES=",".join(CABLED))
    pair = Pair("a", "host", "b", "host", "rdma")
    for backend, size in (("local", 1), ("rdma", LARGE), ("tcp", MIB)):
        owner.use(backend)
        pair.trials.append(reader.call(steps.measure, owner.offer(size), backend))
    assert pair.trials[1].link == 2 * 2 / 8
    Path("check.txt").write_text("\n".join(pair_lines(pair)))


def test_a_soft_memlock_limit_is_raised_to_the_hard_one(ends):
    reader, owner = ends
    owner.call(steps.become_nobody_with_a_low_soft_memlock)
    on_both(ends, steps.set_environ, FERRULE_RDMA_DEVICES="rxe0")
    assert move(reader, owner.offer(MIB)) == (checksum(MIB), [])


def test_nccls_variables_choose_the_ports_and_their_gid(ends):
    reader, _ = ends
    reader.call(steps.set_environ, NCCL_IB_HCA="^rxe", NCCL_IB_GID_INDEX=0)
    found = reader.call(steps.survey)
    assert found["rxe0"]["problems"] == ["it is excluded by NCCL_IB_HCA"]
    assert found["second0"]["ports"][0]["address"].startswith("fe80::")


@pytest.fixture(scope="module")
def tracing():
    """A probe in the kernel, which records the access flags of each registration."""
    folder = Path("/sys/kernel/tracing")
    shell(f"mount -t tracefs none {folder}")
    (folder / "kprobe_events").write_text("p:register rxe_reg_user_mr access=$arg5:u32\n")
    (folder / "events/kprobes/register/enable").write_text("1")
    yield folder / "trace"
    (folder / "events/kprobes/register/enable").write_text("0")


@pytest.mark.parametrize("setting", [None, 0], ids=["default", "off"])
def test_the_kernel_is_asked_for_relaxed_ordering(ends, tracing, setting):
    reader, owner = ends
    on_both(ends, steps.set_environ, FERRULE_RDMA_DEVICES="rxe0")
    reader.call(steps.set_environ, FERRULE_RDMA_RELAXED_ORDERING=setting)
    tracing.write_text("")
    move(reader, owner.offer(MIB))
    owner.read(reader.offer(100))
    flags = [int(part.split()[0]) for part in tracing.read_text().split("access=")[1:]]
    # The ring, the window and the buffer.
    assert [bool(access >> 20 & 1) for access in flags] == [setting is None] * 3


def test_a_read_into_a_buffer_uses_that_buffers_registration(ends):
    reader, owner = ends
    on_both(ends, steps.set_environ, FERRULE_RDMA_DEVICES="rxe0")
    own, theirs = reader.offer(MIB), owner.offer(MIB, 1)
    assert reader.call(steps.read_into_own_buffer, theirs, own) == 1
    assert owner.checksum(theirs) == zlib.crc32(owner.read(own))
    assert reader.call(steps.read_into_own_buffer, owner.offer(MIB, 2), own) == 0
    assert reader.checksum(own) == checksum(MIB, 2)
    reader.drop(own)
    assert reader.call(steps.counters)["registrations"] == 0


# Soft-RoCE can register the simulated GPUs' memory by its address, as nvidia-peermem has a NIC do.
BOARD = {"rxe0": (400, 1), "second0": (400, 2)}


def test_gpu_memory_goes_through_the_nic_of_its_own_switch_and_is_pinned_once(ends):
    reader, owner = ends
    on_both(ends, steps.use_board, BOARD, gpus=[2])
    handle, received = owner.call(steps.offer_gpu, MIB), Packets()
    for pins in ([1, 0], [1]):
        reader.call(steps.allocate, MIB)
        for expected in pins:
            found, rise = reader.call(steps.read_to_gpu, handle)
            assert (found, rise["pins"], rise["bytes_direct"]) == (checksum(MIB), expected, MIB)
    far, near = received.shares(MIB)
    assert (far < 0.1, near >= 3) == (True, True)
    reader.call(steps.free_gpu)


@pytest.mark.parametrize(("gpu", "shares"), [(0, [1, 0]), (1, [0, 1])])
def test_procs_that_each_see_one_gpu_take_different_nics(ends, gpu, shares):
    reader, owner = ends
    on_both(ends, steps.use_board, {"rxe0": (400, 1), "second0": (400, 1)}, gpus=[1, 1])
    owner.call(steps.set_environ, CUDA_VISIBLE_DEVICES=gpu)
    handle, received = owner.call(steps.offer_gpu, MIB // 4), Packets()
    assert move(reader, handle) == (checksum(MIB // 4), [])
    assert [round(share) for share in received.shares(MIB // 4)] == shares


@pytest.mark.parametrize(
    ("switch", "peermem", "variables", "advice"),
    [
        (3, True, {}, "FERRULE_RDMA_GPUDIRECT=always"),
        (3, True, {"NCCL_NET_GDR_LEVEL": "SYS"}, None),
        (1, False, {}, "modprobe nvidia-peermem"),
    ],
    ids=["far", "allowed", "unable"],
)
def test_gpudirect_needs_one_switch_and_a_kernel_module(ends, switch, peermem, variables, advice):
    reader, owner = ends
    on_both(ends, steps.use_board, BOARD, gpus=[switch], peermem=peermem)
    on_both(ends, steps.set_environ, **variables)
    size = MIB // 2
    found, warnings = move(reader, owner.call(steps.offer_gpu, size))
    assert found == checksum(size)
    assert [advice in warning for warning in warnings] == ([True] if advice else [])
    reader.call(steps.allocate, size)
    found, rise = reader.call(steps.read_to_gpu, owner.offer(size))
    assert (found, rise["bytes_staged"]) == (checksum(size), size if advice else 0)
