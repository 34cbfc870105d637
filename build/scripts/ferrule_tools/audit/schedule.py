"""Shares a wheel's members among the cores.

A deflate stream cannot be split, and one library is often most of a wheel. So one thread does
nothing but inflate the largest member. The caller's thread digests those chunks, and between them
works on the other members. There is no more than one thread for each core, or the others would
take turns with the one that everything waits for.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from zipfile import ZipInfo

from ferrule_tools.audit.archive import CHUNK, Archive

# Digests a member's chunks, and pauses after each.
Reader = Callable[[ZipInfo, Iterator[bytes]], Iterator[None]]

_MOST_THREADS = 4
_CHUNKS_AHEAD = 8
# Below this, Python outweighs inflating and hashing, which release the GIL.
_WORTH_A_THREAD = CHUNK // 4


def read_all(archive: Archive, read: Reader) -> None:
    """Runs `read` on every member, the large ones in threads. It raises what `read` raises."""
    members = sorted(archive.members, key=lambda member: -member.file_size)
    cores = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    shared = cores > 1 and bool(members) and members[0].file_size > 4 * CHUNK
    large = deque(m for m in members if shared and m.file_size > _WORTH_A_THREAD)
    small, stopped = deque(members[len(large) :]), threading.Event()

    def steps(*queues: deque[ZipInfo]) -> Generator[bool, None, None]:
        for queue in queues:
            for member in _taken(queue):
                for _ in read(member, archive.chunks(member)):
                    yield True

    def help_out() -> None:
        for _ in steps(large):
            if stopped.is_set():
                return

    with closing(steps(small, large)) as own, ExitStack() as stack:
        helping = []
        if shared:
            largest = large.popleft()
            inflater = stack.enter_context(ThreadPoolExecutor(1))
            others = stack.enter_context(ThreadPoolExecutor(_MOST_THREADS))
            stack.callback(stopped.set)
            helping = [others.submit(help_out) for _ in range(cores - 2)]

            def chunks() -> Iterator[bytes]:
                yield from _ahead(archive.chunks(largest), inflater, meanwhile=own)
                helping.append(inflater.submit(help_out))

            for _ in read(largest, chunks()):
                pass
        for _ in own:
            pass
        for helper in helping:
            helper.result()


def _taken(queue: deque[ZipInfo]) -> Iterator[ZipInfo]:
    """Several threads may take from one queue."""
    with suppress(IndexError):
        while True:
            yield queue.popleft()


def _ahead(chunks: Iterator[bytes], thread: Executor, meanwhile: Iterator[bool]) -> Iterator[bytes]:
    """The same chunks, made on `thread`. While the next is not ready, `meanwhile` takes steps."""
    # glibc gives freed memory back to the kernel once it exceeds twice the largest block freed so
    # far (mallopt(3)). Without this one, the pages of most chunks are faulted in anew.
    bytes(_CHUNKS_AHEAD * CHUNK)
    make = partial(next, chunks, None)
    coming = deque(thread.submit(make) for _ in range(_CHUNKS_AHEAD))
    while True:
        while not coming[0].done() and next(meanwhile, False):
            pass
        if (chunk := coming.popleft().result()) is None:
            return
        coming.append(thread.submit(make))
        yield chunk
