"""Settings that fit buffers to a site: its firewall, and the variables that it has set for NCCL."""

import contextlib
import os
import socket

import pytest
from buffer_peers import pattern

from ferrule.buffer import UnavailableError, _rdma_settings, rdma_overrides


@contextlib.contextmanager
def three_ports():
    """Listeners on three ports in a row."""
    while True:
        with contextlib.ExitStack() as stack:
            listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0)))]
            first = listeners[0].getsockname()[1]
            try:
                for port in (first + 1, first + 2):
                    listeners.append(stack.enter_context(socket.create_server(("127.0.0.1", port))))
            except (OSError, OverflowError):
                continue
            yield first, listeners
            return


def test_buffers_are_served_on_the_free_port_of_a_range(launch):
    owner = launch("tcp")
    with three_ports() as (first, listeners):
        owner.configure(buffer_ports=f"{first}-{first + 2}")
        with pytest.raises(UnavailableError, match=rf"{first} to {first + 2} is in use.*widen"):
            owner.offer(10)
        listeners[1].close()
        with owner.offer(10) as handle:
            assert repr(handle).endswith(f" at 127.0.0.1:{first + 1}>")
            handle.read_into(copy := bytearray(10)).get()
    assert copy == pattern(10)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("buffer_ports", text) for text in ("0", "9-8", "1-65536", "1-", "1,2")),
        ("rdma_gpudirect", "yes"),
        ("rdma_timeout", 0),
        ("rdma_max_ports", 0),
    ],
)
def test_a_bad_value_is_named(configure, name, value):
    with pytest.raises(ValueError, match=f"FERRULE_{name.upper()}.* cannot be"):
        configure(**{name: value})


@pytest.fixture
def with_nccl(monkeypatch, tmp_path):
    """Gives the settings in force under these of NCCL's variables."""

    def forget():
        _rdma_settings.nccl_variables.cache_clear()
        _rdma_settings._defaults.cache_clear()

    def overrides(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"NCCL_{name}", str(value))
        forget()
        return rdma_overrides()

    if os.path.exists("/etc/nccl.conf") or any("NCCL_IB" in name for name in os.environ):
        pytest.skip("needs a machine that does not configure NCCL")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    yield overrides
    forget()


def test_nccls_variables_are_the_defaults_and_ferrules_own_win(with_nccl, configure):
    nccls = {"IB_TC": 106, "IB_SL": 3, "IB_GID_INDEX": 3, "IB_PKEY": 1, "IB_TIMEOUT": 22}
    found = with_nccl(**nccls, IB_HCA="mlx5", IB_PCI_RELAXED_ORDERING=0, NET_GDR_LEVEL="PHB")
    assert (found.traffic_class, found.service_level, found.roce_gid_index) == (106, 3, 3)
    assert (found.pkey_index, round(found.timeout)) == (1, 120)
    assert (found.relaxed_ordering, found.gpudirect) == (False, "always")
    configure(rdma_traffic_class=0, rdma_devices="rxe0", rdma_relaxed_ordering=True)
    found = rdma_overrides()
    assert (found.traffic_class, found.service_level, found.relaxed_ordering) == (0, 3, True)
    assert found.ports == ((("rxe0", None),), False, False, "FERRULE_RDMA_DEVICES")


@pytest.mark.parametrize(
    ("text", "entries", "by_prefix", "excludes"),
    [
        ("mlx5", [("mlx5", None)], True, False),
        ("=mlx5_0:1,mlx5_1:1,", [("mlx5_0", 1), ("mlx5_1", 1)], False, False),
        ("^=mlx5_1,mlx5_4", [("mlx5_1", None), ("mlx5_4", None)], False, True),
        ("mlx5_0:1:0,mlx5_1::1", [("mlx5_0", 1), ("mlx5_1", None)], True, False),
    ],
)
def test_nccl_ib_hca_is_read_as_nccl_reads_it(with_nccl, text, entries, by_prefix, excludes):
    assert with_nccl(IB_HCA=text).ports == (tuple(entries), by_prefix, excludes, "NCCL_IB_HCA")


def test_nccls_file_yields_to_its_variables_and_odd_values_are_passed_over(with_nccl, tmp_path):
    (tmp_path / "nccl.conf").write_bytes(b"# site\r\nNCCL_IB_SL=5\r\nNCCL_IB_TC=41\r\n\xff")
    found = with_nccl(IB_TC=106, IB_GID_INDEX=-1, IB_HCA="", NET_GDR_LEVEL="P2C")
    assert found == _rdma_settings.Overrides(traffic_class=106, service_level=5)
