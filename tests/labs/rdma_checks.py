"""What only a real verbs device shows. test_rdma_lab.py runs these in the first guest.

Both guests are told to use rxe0, and `far` starts a process in the second.
"""

import ctypes
import json
import mmap
import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from buffer_peers import Peer, address_of, pattern

from ferrule._native import devices
from ferrule.buffer import (
    FallbackWarning,
    RawMemory,
    RDMABuffer,
    TCPBuffer,
    UnavailableError,
    rdma_overrides,
)

MIB = 1 << 20
PACKET = 4096
# The one privilege lets this user read a Python that is installed in someone's home.
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
NOBODY += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


@pytest.fixture
def near():
    started = []

    def start(*wrapper, **options):
        started.append(Peer(wrapper=wrapper, **options))
        return started[-1]

    yield start
    for peer in started:
        peer.close()


@pytest.fixture(scope="module")
def far():
    peer = Peer(elsewhere=os.environ["FERRULE_TEST_PEER"])
    yield peer
    peer.close()


def packets(counter):
    return int(Path("/sys/class/infiniband/rxe0/ports/1/hw_counters", counter).read_text())


def kernels_regions():
    """The sizes of the guest's registrations, as the kernel has them."""
    listing = subprocess.check_output(["rdma", "-j", "resource", "show", "mr"])
    return [region["mrlen"] for region in json.loads(listing)]


def falls_back_once(reader, handle, size):
    """Reads twice, and gives the one warning."""
    data, ((category, message),) = reader.read_with_warnings(handle, 2)
    assert (data, category) == ([pattern(size)] * 2, FallbackWarning)
    assert reader.explain(handle).startswith("tcp:")
    return message


def test_info_lists_the_port_and_the_device_that_is_passed_over():
    done = subprocess.run([sys.executable, "-m", "ferrule", "info", "--json"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    rdma = json.loads(done.stdout)["rdma"]
    used, other, _ = rdma["devices"]
    (port,) = used["ports"]
    assert rdma["available"]
    assert (used["name"], port["link_layer"], port["mtu"]) == ("rxe0", "RoCE v2", PACKET)
    assert (port["gid_index"], port["address"]) == (1, "192.0.2.1")
    assert other["problems"] == ["it is not named in FERRULE_RDMA_DEVICES"]


def test_two_hosts_choose_rdma_and_the_device_counts_its_packets(far):
    with far.offer(MIB) as handle:
        assert handle.backend == "rdma"
        assert "not local: the owner is on another host" in handle.explain()
        memory, before = bytearray(MIB), packets("rcvd_pkts")
        handle.read_into(memory).get()
        assert memory == pattern(MIB)
        assert packets("rcvd_pkts") - before >= MIB // PACKET
        before = packets("sent_pkts")
        handle.write_from(pattern(MIB, 1)).get()
        assert packets("sent_pkts") - before >= MIB // PACKET
        assert far.checksum(handle) == zlib.crc32(pattern(MIB, 1))


def test_the_counters_do_tell_tcp_from_rdma(far):
    with TCPBuffer(pattern(MIB)) as handle:
        before = packets("sent_pkts")
        assert far.read(handle) == pattern(MIB)
        assert packets("sent_pkts") - before < 10


def test_requests_are_split_at_the_largest_message_and_pipelined():
    """This kernel does not enforce the limit that it states, so success alone shows nothing."""
    (port,) = devices.rdma_survey(rdma_overrides())[0][0]["ports"]
    largest = min(port["largest_message"], 32 * MIB)
    size = 2 * largest + MIB
    memory = bytearray(size)
    with RDMABuffer(pattern(size), "rdma") as handle:
        handle.read_into(bytearray(1)).get()
        before = devices.rdma_counters()
        handle.read_into(memory).get()
    after = devices.rdma_counters()
    assert zlib.crc32(memory) == zlib.crc32(pattern(size))
    assert (after["requests"] - before["requests"], after["largest_request"]) == (3, largest)
    assert after["most_in_flight"] >= 2
    assert after["bytes_direct"] - before["bytes_direct"] == size


def test_offsets_over_4_gib_reach_the_right_bytes(tmp_path):
    """The buffer maps one file many times over, and ends with pages of its own."""
    piece, whole = 16 * MIB, mmap.mmap(-1, (4 << 30) + MIB, mmap.MAP_PRIVATE | 0x4000)
    libc, word, file = (
        ctypes.CDLL(None),
        ctypes.c_size_t,
        os.open(tmp_path / "piece", os.O_RDWR | os.O_CREAT),
    )
    os.truncate(file, piece)
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | 0x10  # MAP_FIXED; 0x4000 is MAP_NORESERVE.
    for at in range(0, 4 << 30, piece):
        assert libc.mmap(word(address_of(whole) + at), word(piece), 3, flags, file, word(0)) != -1
    whole[-MIB:] = pattern(MIB)
    with RDMABuffer(RawMemory(address_of(whole), len(whole), keep=whole), "rdma") as handle:
        memory = bytearray(1000)
        handle.read_into(memory, (4 << 30) + 5, timeout=None).get()
        handle.write_from(b"past 4 GiB", 4 << 30).get()
        assert len(whole) in kernels_regions()
    assert memory == pattern(MIB)[5:1005]
    assert (whole[4 << 30 : (4 << 30) + 10], whole[:10]) == (b"past 4 GiB", bytes(10))


def test_memory_is_registered_on_first_need_and_released_by_drop(far):
    handle = RDMABuffer(bytearray(pattern(54321)))
    assert 54321 not in kernels_regions()
    assert far.read(handle) == far.read(handle) == pattern(54321)
    assert kernels_regions().count(54321) == 1
    handle.drop().get()
    assert 54321 not in kernels_regions()


def test_a_user_with_a_low_memlock_still_reads_much_but_serves_only_little(near, far):
    user = near("prlimit", f"--memlock={2 * MIB}", *NOBODY)
    with far.offer(3 * MIB) as theirs:
        before = packets("rcvd_pkts")
        assert user.read_with_warnings(theirs, 1) == ([pattern(3 * MIB)], [])
        assert packets("rcvd_pkts") - before >= 3 * MIB // PACKET
    small = user.offer(1000)
    assert far.read(small) == pattern(1000)
    assert far.explain(small).startswith("rdma:")
    message = falls_back_once(far, user.offer(3 * MIB), 3 * MIB)
    assert "the memlock limit is 2048 KiB: raise it with `ulimit -l unlimited`" in message
    assert far.explain(small).startswith("rdma:")
    assert far.explain(user.offer(1000)).startswith("rdma:")
    user.use("rdma")
    with pytest.raises(UnavailableError, match=r"forced.*memlock limit is 2048 KiB"):
        far.read(user.offer(3 * MIB))


def test_a_file_mapping_that_the_kernel_will_not_pin_is_explained(near, tmp_path):
    """Linux pins a read-only shared mapping only from 6.2 on."""
    (tmp_path / "file").write_bytes(pattern(1000))
    reader = near()
    with open(tmp_path / "file", "rb") as file:
        with RDMABuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), "rdma") as handle:
            assert reader.read(handle) == pattern(1000)
        with RDMABuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), "rdma") as handle:
            if tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 2):
                assert reader.read(handle) == pattern(1000)
            else:
                with pytest.raises(UnavailableError, match=r"map the file privately"):
                    reader.read(handle)


def test_a_reader_with_the_old_default_memlock_falls_back(near, far):
    with far.offer(1000) as handle:
        message = falls_back_once(near("prlimit", "--memlock=65536", *NOBODY), handle, 1000)
    assert "memlock limit is 64 KiB" in message


def test_a_device_that_refuses_a_queue_pair_is_passed_over_unless_forced(near, far):
    limited = """set -e; cd /sys/fs; mount -t cgroup2 none cgroup; cd /sys/fs/cgroup
        echo +rdma >cgroup.subtree_control; mkdir few; echo rxe0 hca_object=2 >few/rdma.max
        echo $$ >few/cgroup.procs; exec "$@" """
    reader = near("sh", "-c", limited, "sh")
    with far.offer(1000) as handle:
        assert "refuses a queue pair" in falls_back_once(reader, handle, 1000)
        reader.configure(buffer_backend="rdma")
        with pytest.raises(UnavailableError, match=r"forced.*refuses a queue pair.*rdma\.max"):
            reader.read(handle)


def test_a_port_on_another_network_is_explained(near, far):
    with far.offer(1000) as handle:
        message = falls_back_once(near("env", "FERRULE_RDMA_DEVICES=rxe1"), handle, 1000)
    assert "rxe0 port 1 (GID 1, 192.0.2.2) cannot reach 198.51.100.1" in message
    assert "choose ports on one network" in message


def test_the_gid_can_be_chosen():
    def survey(index):
        return devices.rdma_survey(rdma_overrides()._replace(gid_index=index))[0][0]

    assert survey(0)["ports"][0]["address"].startswith("fe80::")
    assert "has no GID 200; correct FERRULE_RDMA_GID_INDEX" in survey(200)["problems"][0]


def test_one_host_prefers_local_and_then_rdma(near):
    reader = near()
    with RDMABuffer(pattern(1000)) as handle:
        assert handle.backend == "local"
        reader.refuse_process_vm("readv", "writev")
        assert reader.read_with_warnings(handle, 1)[0] == [pattern(1000)]
        assert reader.explain(handle).startswith("rdma:")
