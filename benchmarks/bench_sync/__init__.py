"""Weight sync.

Readers pull what changed in a trainer's weights. The hosts are network namespaces of one machine,
and bytes are counted at their interfaces. "AdamW" is three steps of SmolLM2-135M-Instruct at a
learning rate of 1e-6, published in bf16 from fp32 weights that were given random low bits, as they
have during training. The other rows use random 16-bit weights, of which a share moves by one.
Finding and applying include the checksum and use every core, and memcpy uses one. It needs root.
"""

import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.bench_sync import kernels, training
from benchmarks.harness import Row
from ci.labs import readers as on_host
from ci.labs.client import Client
from ci.labs.network import Host, Network
from ci.labs.readers import limit_rate, on_each, traffic
from ci.labs.workers import make_key

MEBIBYTES, MANY, STEPS = 256, 32, 3


@contextmanager
def _jobs(count: int) -> Iterator[tuple[Network, Client, list[Client]]]:
    with Network([f"r{n}" for n in range(count)]) as network, ExitStack() as stack:
        environ = make_key(network) | {"OPENBLAS_NUM_THREADS": "1"}
        hosts = network.client, *network.hosts
        trainer, *readers = (stack.enter_context(Client(host, env=environ)) for host in hosts)
        yield network, trainer, readers


def _received(host: Host, reader: Client, call: str) -> tuple[float, int]:
    """The seconds of `pull` or `get`, and the bytes that reached the host meanwhile."""
    before = traffic(host)[0]
    seconds = reader.call(on_host.pull)[0] if call == "pull" else reader.call(on_host.get)
    return seconds, traffic(host)[0] - before


def _adamw() -> Iterator[Row]:
    folder = training.download()
    with _jobs(1) as (network, trainer, [reader]):
        address = trainer.call(on_host.serve)
        elements = trainer.call(training.load, folder)
        reader.call(on_host.subscribe, address)
        reader.call(on_host.pull)
        changed = ours = theirs = 0
        for _ in range(STEPS):
            step = trainer.call(training.step)
            ours += _received(network.hosts[0], reader, "pull")[1]
            assert reader.call(on_host.held_digest) == step.digest
            changed, theirs = changed + step.changed, theirs + step.xor_under_zstd
    yield Row("AdamW: elements that change in a step", "%", 100 * changed / STEPS / elements)
    others = {"XOR under zstd -3": theirs / changed, "an index and a value": 6.0}
    each = ours / changed
    yield Row("AdamW: bytes for each changed element", "B", each, others, "at most 2", each <= 2)


def _compare(
    host: Host, trainer: Client, reader: Client, share: float, repeat: int
) -> tuple[float, float, float, float]:
    """The median seconds and bytes of a pull, and of a whole get of the same versions."""
    rounds = []
    for _ in range(repeat):
        digest = trainer.call(on_host.step, share)
        pulled = _received(host, reader, "pull")
        assert reader.call(on_host.held_digest) == digest
        rounds.append((*pulled, *_received(host, reader, "get")))
    pull, pull_bytes, get, get_bytes = map(statistics.median, zip(*rounds, strict=True))
    return pull, pull_bytes, get, get_bytes


def _peak_memory(host: Host) -> int:
    """Of its Python processes together, in bytes."""
    pids = [pid for pid, argv in host.processes().items() if argv[0] == sys.executable]
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in pids]
    return sum(int(status.partition("VmHWM:")[2].split()[0]) << 10 for status in statuses)


def _links() -> Iterator[Row]:
    with _jobs(1) as (network, trainer, [reader]):
        [host], address = network.hosts, trainer.call(on_host.serve)
        trainer.call(on_host.make_weights, MEBIBYTES)
        trainer.call(on_host.step, 0)
        reader.call(on_host.subscribe, address)
        before = _peak_memory(host)
        reader.call(on_host.pull)
        for share in 0.02, 1:
            trainer.call(on_host.step, share)
            reader.call(on_host.pull)
        # The shared copy is resident in both the relay and the reader.
        extra = (_peak_memory(host) - before >> 20) - 2 * MEBIBYTES
        case = f"Peak memory of a reader and its relay, beyond the shared copy of {MEBIBYTES} MiB"
        yield Row(case, "MiB", extra, {}, "under 256", extra < 256)
        for link, rate, repeat in ("1 Gb/s", "1gbit", 3), ("unlimited link", None, 7):
            limit_rate(network.client, rate)
            pull, _, get, _ = _compare(host, trainer, reader, 0.02, repeat)
            case, whole = f"Pull {MEBIBYTES} MiB, {link}, 2% changed", {"whole get": 1e3 * get}
            goal = ("10 times faster", pull * 10 <= get) if rate else ("", None)
            yield Row(case, "ms", 1e3 * pull, whole, *goal)
            pull, pull_bytes, get, get_bytes = _compare(host, trainer, reader, 1, repeat)
            case, whole = f"Pull {MEBIBYTES} MiB, {link}, all changed", {"whole get": 1e3 * get}
            yield Row(case, "ms", 1e3 * pull, whole, "within 15%", pull <= 1.15 * get)
        whole, met = {"whole get": get_bytes / 1e6}, pull_bytes <= 1.02 * get_bytes
        yield Row(
            f"{case}, in bytes", "MB", pull_bytes / 1e6, whole, "within 2%", met, on_page=False
        )


def _many() -> Iterator[Row]:
    with _jobs(MANY) as (network, trainer, readers):
        address, hosts = trainer.call(on_host.serve), (network.client, *network.hosts)
        trainer.call(on_host.make_weights, 32)
        trainer.call(on_host.step, 0)
        on_each(readers, on_host.subscribe, address)
        for what, share in ("32 MiB whole", 0), ("32 MiB, 2% changed", 0.02):
            digest = trainer.call(on_host.step, share)
            before = [traffic(host)[1] for host in hosts]
            copy = max(moved for _, moved in on_each(readers, on_host.pull))
            sent = [traffic(host)[1] - old for host, old in zip(hosts, before, strict=True)]
            assert set(on_each(readers, on_host.held_digest)) == {digest}
            source, most = sent[0] / copy, max(sent[1:]) / copy
            case = f"{MANY} reader hosts, {what}"
            yield Row(f"{case}: the source sends", "copies", source, {}, "at most 2", source <= 2)
            yield Row(f"{case}: the busiest host", "copies", most, {}, "at most 3", most <= 3)


def run() -> Iterator[Row]:
    yield from _adamw()
    yield from kernels.rows(MEBIBYTES)
    yield from _links()
    yield from _many()
